"""Where this rank's shard of a tensor lies in the whole."""

from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from .. import _compat
from .._compat.dtensor import layout_of
from .._layouts import check_layout


class Shards:
    """torch takes long over a DTensor, and a model has few layouts, so each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[Any, list[tuple[torch.Size, torch.Size]]] = {}

    def of(self, key: str, tensor: Any) -> list[ChunkStorageMetadata]:
        """The chunk of a plain tensor or a DTensor; none on a rank outside its mesh."""
        if not isinstance(tensor, _compat.DTensor):
            return [ChunkStorageMetadata(torch.Size((0,) * tensor.dim()), tensor.shape)]
        layout = layout_of(tensor)
        if layout not in self._known:
            check_layout(key, tensor)
            on_mesh = tensor.device_mesh.get_coordinate() is not None
            chunks = tensor.__create_chunk_list__() if on_mesh else []
            self._known[layout] = [(chunk.offsets, chunk.sizes) for chunk in chunks]
        return [ChunkStorageMetadata(*box) for box in self._known[layout]]
