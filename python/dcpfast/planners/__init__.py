"""Planners that do what torch's default ones do, with tables in place of an object per chunk."""

from .load import FastLoadPlanner
from .save import FastSavePlanner

__all__ = ["FastLoadPlanner", "FastSavePlanner"]
