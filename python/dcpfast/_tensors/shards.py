"""Finds the parts that this rank has of a tensor, and where each lies in the whole."""

from typing import Any, NamedTuple, Protocol

import torch

from dcpfast import _compat
from dcpfast._compat.dcp import checkpointed_parts
from dcpfast._compat.dtensor import layout_of, local_tensor
from dcpfast._tensors.kinds import PLAIN_TYPES, is_wrapper
from dcpfast._tensors.layouts import check_layout, is_interleaved, runs_of

_SHARD_ATTRIBUTES = frozenset(
    {"global_offsets", "__get_tensor_shard__", "__create_write_items__", "__create_chunk_list__"}
)


class AnyBox(Protocol):
    """A `Box`, or torch's `ChunkStorageMetadata`."""

    @property
    def offsets(self) -> torch.Size: ...
    @property
    def sizes(self) -> torch.Size: ...


class Box(NamedTuple):
    """A rectangular part of a tensor. It cannot change, so tensors can share one."""

    offsets: torch.Size
    sizes: torch.Size


class Shard(NamedTuple):
    box: Box
    tensor: torch.Tensor


def sole_shard(value: Any) -> torch.Tensor | None:
    """Returns this rank's one plain tensor or wrapper of a value, if that is all there is to it."""
    local: Any = value
    if type(local) in PLAIN_TYPES and not local.__dict__:
        return local  # type: ignore[no-any-return]
    if type(local) is _compat.DTensor and _SHARD_ATTRIBUTES.isdisjoint(local.__dict__):
        if is_interleaved(local):
            return None
        local = local_tensor(local)
    # Attributes can make a plain tensor stand for shards of a larger one.
    is_single = type(local) in PLAIN_TYPES or is_wrapper(local)
    return local if is_single and _SHARD_ATTRIBUTES.isdisjoint(local.__dict__) else None


class ShardFinder:
    """torch takes long over a DTensor, and a model has few layouts, so each is worked out once.

    The tensors that it is asked about must outlive it.
    """

    def __init__(self) -> None:
        self._known: dict[Any, list[Box]] = {}

    def boxes(self, key: str, tensor: Any) -> list[Box]:
        """Returns the box of a tensor with a `sole_shard`, or none on a rank outside its mesh."""
        layout = layout_of(tensor) if type(tensor) is _compat.DTensor else tensor.shape
        boxes = self._known.get(layout)
        if boxes is None:
            boxes = self._known[layout] = _boxes(key, tensor)
        return boxes

    def shards(self, key: str, tensor: torch.Tensor) -> tuple[torch.Size, list[Shard]]:
        """Returns the whole shape of any kind of tensor, and this rank's shards of it."""
        if (local := sole_shard(tensor)) is not None:
            return tensor.shape, [Shard(box, local) for box in self.boxes(key, tensor)]
        if isinstance(tensor, _compat.Boxed):
            return tensor.shape, [
                Shard(Box(at, part.shape), part) for at, part in tensor.boxes.items()
            ]
        if isinstance(tensor, _compat.DTensor) and is_interleaved(tensor):
            return tensor.shape, _interleaved_shards(key, tensor)
        if isinstance(tensor, _compat.DTensor) and not _is_here(key, tensor):
            return tensor.shape, []
        shape, parts = checkpointed_parts(key, tensor)
        return shape, [Shard(Box(chunk.offsets, chunk.sizes), part) for chunk, part in parts]


def as_boxed(key: str, tensor: _compat.DTensor) -> _compat.Boxed:
    """Returns an interleaved DTensor as views of this rank's boxes."""
    boxes = {box.offsets: part for box, part in _interleaved_shards(key, tensor)}
    return _compat.Boxed(tensor.shape, tensor.dtype, boxes)


def _interleaved_shards(key: str, tensor: _compat.DTensor) -> list[Shard]:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local, runs = local_tensor(tensor).detach(), runs_of(key, tensor)
    if type(local) not in PLAIN_TYPES or [*local.shape] != [sum(map(len, own)) for own in runs]:
        check_layout(key, tensor)
    parts: list[tuple[list[int], torch.Tensor]] = [([], local)]
    for dim, own in enumerate(runs):
        sizes = [*map(len, own)]
        parts = [
            ([*offsets, run.start], piece)
            for offsets, part in parts
            for run, piece in zip(own, part.split_with_sizes(sizes, dim), strict=True)
        ]
    return [
        Shard(Box(torch.Size(offsets), part.shape), part) for offsets, part in parts if part.numel()
    ]


def _is_here(key: str, tensor: _compat.DTensor) -> bool:
    check_layout(key, tensor)
    return tensor.device_mesh.get_coordinate() is not None


def _boxes(key: str, tensor: Any) -> list[Box]:
    if type(tensor) is not _compat.DTensor:
        return [Box(torch.Size((0,) * tensor.dim()), tensor.shape)]
    chunks = tensor.__create_chunk_list__() if _is_here(key, tensor) else []
    return [Box(chunk.offsets, chunk.sizes) for chunk in chunks]
