"""Refuses DTensors whose local tensor is not one box of the whole, since DCP stores only boxes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from dcpfast import _compat
from dcpfast._compat.dtensor import split_factor
from dcpfast.errors import NotSupported


def check_layout(key: str, tensor: _compat.DTensor) -> None:
    problem = _problem(tuple(tensor.placements), tuple(tensor.device_mesh.shape))
    if problem is not None:
        raise NotSupported(
            f"key {key!r}: {problem}. Redistribute it to Shard or Replicate first", key=key
        )


@functools.cache
def _problem(placements: tuple[Any, ...], mesh_shape: tuple[int, ...]) -> str | None:
    splits: dict[int, list[tuple[int, int]]] = {}
    for placement, ranks in zip(placements, mesh_shape, strict=True):
        if placement.is_partial() and ranks > 1:
            return "it is Partial, so no rank holds its values"
        if hasattr(placement, "dim") and ranks > 1:
            splits.setdefault(placement.dim, []).append((split_factor(placement), ranks))
    if not all(map(_leaves_one_run, splits.values())):
        return f"its placements {list(placements)} interleave rows, so a shard is not one box"
    return None


def _leaves_one_run(splits: list[tuple[int, int]]) -> bool:
    """Returns whether these splits of one dimension leave the first rank a contiguous range.

    It follows that rank's indices through a dimension that every split divides evenly. A strided
    split cuts the indices into groups, and takes a share of each.
    """
    runs = [range(math.prod(groups * ranks for groups, ranks in splits))]
    for groups, ranks in splits:
        group = sum(map(len, runs)) // groups
        starts = range(0, group * groups, group)
        runs = [run for start in starts for run in _between(runs, start, start + group // ranks)]
    return runs[-1].stop - runs[0].start == sum(map(len, runs))


def _between(runs: list[range], start: int, stop: int) -> Iterator[range]:
    """The slice `start:stop` of the runs laid end to end."""
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            yield part
        start, stop = start - len(run), stop - len(run)
