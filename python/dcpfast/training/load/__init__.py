"""Matches a checkpoint with a run, and loads it."""
