"""Saves and resumes a whole training run: weights, optimizers, and whatever else it depends on."""
