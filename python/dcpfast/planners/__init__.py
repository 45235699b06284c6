"""Planners that do what torch's default ones do, with tables in place of an object per chunk."""

from dcpfast.planners.load import FastLoadPlanner
from dcpfast.planners.save import FastSavePlanner

__all__ = ["FastLoadPlanner", "FastSavePlanner"]
