"""The Checkpointer's parts: background saves, the rescue, and pre-emption."""
