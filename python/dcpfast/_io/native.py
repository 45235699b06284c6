"""What Python hands to the Rust core.

It reads a `Piece` and a `Request` by position, so a plain tuple from `zip` will do for either.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch

from dcpfast import _inert, _native
from dcpfast._tensors.arrays import Dims, short_name
from dcpfast._tensors.kinds import PLAIN_TYPES
from dcpfast._tensors.shards import AnyBox

_Record = TypeVar("_Record", bound=tuple[Any, ...])


def from_rows(kind: type[_Record], rows: Iterable[tuple[Any, ...]]) -> list[_Record]:
    """Makes named tuples with no Python call for any. It needs a value for every field."""
    return [*map(tuple.__new__, itertools.repeat(kind), rows)]


def from_columns(kind: type[_Record], *columns: Iterable[Any]) -> list[_Record]:
    return from_rows(kind, zip(*columns, strict=False))


class Entry(NamedTuple):
    """A key that is to be saved. A value has no properties, no shape and no boxes."""

    key: str
    properties: _native.Properties | None = None
    shape: Dims = ()
    boxes: list[Any] | tuple[_native.Table, int] = []  # noqa: RUF012
    """A table and the number of an entry there stand for boxes that are left in the core."""


class Subclass(NamedTuple):
    """What the core needs to make a record around a wrapper's inner tensors."""

    pickle: bytes
    storage_lengths: list[int]


class Piece(NamedTuple):
    """Bytes to write."""

    key: str | None
    """None if the piece continues the record of the piece before it on its lane."""
    dtype: str | None
    """None for a value, as is `box`."""
    box: AnyBox | None
    owner: torch.UntypedStorage | bytes
    """Holds the bytes. The core keeps it alive for as long as it needs them."""
    address: int | None
    """Of a chunk's row-major elements. None if `owner` is the `bytes` of a whole record."""
    length: int
    array: int | None = None
    """The number of the state's array that the bytes are from."""
    is_weight: bool = False
    """Whether the core looks for NaNs and infinities in that array, as elements of `dtype`."""
    subclass: Subclass | None = None
    """If it is set, this piece and those that continue it are the bytes of its storages."""
    lane: int = 0
    """Pieces of records on different lanes may alternate."""
    is_copy: bool = False
    """Whether all pieces of its array are in a buffer of ours, which training cannot change."""


class Request(NamedTuple):
    """A box of a stored row, and the host memory to read it into."""

    row: int
    offsets: Dims
    """Where the box starts in the row's chunk."""
    address: int
    """The caller keeps the storage alive, through a tensor that nobody else can point elsewhere."""
    sizes: Dims
    strides: Dims
    """In elements."""
    itemsize: int


@functools.cache
def properties(
    dtype: object, layout: object, requires_grad: bool, pin_memory: bool, memory_format: int = 0
) -> _native.Properties:
    return _native.Properties(
        dtype=short_name(dtype),
        layout=short_name(layout),
        requires_grad=requires_grad,
        memory_format=memory_format,
        pin_memory=pin_memory,
    )


def properties_of_shard(shard: torch.Tensor, requires_grad: bool) -> _native.Properties:
    """Like DCP, this calls every tensor contiguous, whatever its strides."""
    is_pinned = type(shard) in PLAIN_TYPES and shard.is_pinned()
    return properties(shard.dtype, shard.layout, requires_grad, is_pinned)


@functools.cache
def torch_constant(name: str, kind: type) -> Any:
    """Looks up a dtype or a layout. One that this torch lacks gets an inert stand-in."""
    found = vars(torch).get(name)
    return found if isinstance(found, kind) else _inert.inert_class("torch", name)
