"""Cuts a sequence into batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def batches(
    items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int
) -> Iterator[list[_Item]]:
    """An item over the limit is a batch by itself. No items make one empty batch."""
    batch, size = list[_Item](), 0
    for item in items:
        own = size_of(item)
        if batch and size + own > limit:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += own
    yield batch
