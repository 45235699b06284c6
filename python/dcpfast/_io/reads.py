"""What one rank is to read, and the records that only torch can decode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dcpfast import _native
from dcpfast._pickles import unpickled_chunk
from dcpfast._tensors import arrays, kinds


class Read(NamedTuple):
    """A box of one stored chunk, or one value."""

    key: str
    row: _native.Row
    offsets: arrays.Dims = ()
    """Where the box starts in the stored chunk."""
    sizes: arrays.Dims = ()
    target: torch.Tensor | None = None
    """The state's own memory for the box. If it is None, the `Hooks` give one when it is needed."""
    source: Any = None
    """What the caller needs in its hooks."""
    place: arrays.Dims = ()
    """Where the box starts in the target, if that is a wrapper. Any other is cut to the box."""


def into_wrappers(reads: list[Read]) -> list[Read]:
    return [
        read
        for read in reads
        if type(read.target) not in kinds.PLAIN_TYPES and kinds.is_wrapper(read.target)
    ]


class Hooks(NamedTuple):
    """For targets that may be temporaries, each of which must be done with before the next."""

    target_of: Callable[[Read], torch.Tensor]
    filled: Callable[[Read, torch.Tensor], None] | None


class Records(NamedTuple):
    """Has torch decode the records that the core cannot."""

    checkpoint: _native.Checkpoint
    read: Callable[[int], bytes]
    """Returns the verified record of a row."""
    path: object
    weights_only: bool

    def unpickled(self, record: bytes, key: str) -> Any:
        return unpickled_chunk(record, self.weights_only, self.path, key)

    def chunk_of(self, read: Read) -> torch.Tensor:
        """Returns the whole chunk that a read takes its box from."""
        chunk = self.unpickled(self.read(read.row.number), read.key)
        ends = added(read.offsets, read.sizes)
        fits = isinstance(chunk, torch.Tensor) and chunk.dim() == len(ends)
        if not fits or any(end > size for end, size in zip(ends, chunk.shape, strict=True)):
            problem = "its record is not the chunk that is listed"
            raise self.checkpoint.damage(read.row.number, problem)
        return chunk  # type: ignore[no-any-return]


def checked_target(read: Read, given: torch.Tensor) -> torch.Tensor:
    target = kinds.unwrapped(given)
    arrays.check_shape(target, read.sizes, read.key, "reads")
    if target.is_meta or kinds.is_array(target):
        arrays.checked_storage(target, read.key)
    return target


def added(first: arrays.Dims, second: arrays.Dims) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]
