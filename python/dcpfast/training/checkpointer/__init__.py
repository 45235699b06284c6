"""The Checkpointer's parts: its states, its folder, background saves, and the `with` block."""
