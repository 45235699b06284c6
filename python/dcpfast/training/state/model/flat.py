"""Cuts a range of a flattened tensor's elements into boxes, since a checkpoint stores boxes."""

import math
from collections.abc import Iterator, Sequence

import torch

from dcpfast._compat import Boxed
from dcpfast._compat.fsdp import Member

_Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """Yields the offsets and sizes of the boxes that cover the flat range `start:stop`.

    They come in row-major order, and there are at most two for each dimension.
    """
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    inner = tuple(shape[1:])
    row = math.prod(inner)
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            count = min(row - within, stop - start)
            for offsets, sizes in boxes(inner, within, within + count):
                yield (index, *offsets), (1, *sizes)
        else:
            rows = (stop - start) // row
            count = rows * row
            yield (index, *[0] * len(inner)), (rows, *inner)
        start += count


def boxed(member: Member, memory: torch.Tensor, position: int) -> Boxed:
    """Views the member's local elements as boxes. They start at `position` in the flat `memory`."""
    shape, order = member.shape, member.order
    if not shape.numel():
        return Boxed(shape, memory.dtype, {torch.Size([0] * len(shape)): memory.new_empty(shape)})
    back = [order.index(dim) for dim in range(len(shape))]
    views = {}
    for offsets, sizes in boxes(
        [shape[d] for d in order], member.elements.start, member.elements.stop
    ):
        count = math.prod(sizes)
        view = memory.narrow(0, position, count).view(sizes).permute(back)
        views[torch.Size(offsets[d] for d in back)] = view
        position += count
    return Boxed(shape, memory.dtype, views)
