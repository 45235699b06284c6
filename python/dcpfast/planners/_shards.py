"""Where this rank's shard of a tensor lies in the whole."""

from typing import Any, NamedTuple

import torch

from .. import _compat
from .._compat.dtensor import layout_of
from .._layouts import check_layout


class Box(NamedTuple):
    """A `ChunkStorageMetadata` that cannot change, so that tensors can share one."""

    offsets: torch.Size
    sizes: torch.Size


class Shards:
    """torch takes long over a DTensor, and a model has few layouts, so each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[Any, list[Box]] = {}

    def of(self, key: str, tensor: Any) -> list[Box]:
        """The chunk of a plain tensor or a DTensor; none on a rank outside its mesh."""
        layout = layout_of(tensor) if type(tensor) is _compat.DTensor else tensor.shape
        boxes = self._known.get(layout)
        if boxes is None:
            boxes = self._known[layout] = _boxes(key, tensor)
        return boxes


def _boxes(key: str, tensor: Any) -> list[Box]:
    if type(tensor) is not _compat.DTensor:
        return [Box(torch.Size((0,) * tensor.dim()), tensor.shape)]
    check_layout(key, tensor)
    on_mesh = tensor.device_mesh.get_coordinate() is not None
    chunks = tensor.__create_chunk_list__() if on_mesh else []
    return [Box(chunk.offsets, chunk.sizes) for chunk in chunks]
