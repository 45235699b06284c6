"""What watches over training inside a Checkpointer's `with` block."""
