"""Takes a snapshot of a run, checks that the ranks agree, and writes it."""
