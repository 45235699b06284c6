"""Matches optimizers with the saved ones, and loads them."""
