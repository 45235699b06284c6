"""A tensor of which this rank holds some boxes, in the form that DCP's planners know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Boxed(torch.Tensor):
    """A tensor with the global shape, whose only memory is `boxes`, keyed by their offsets."""

    boxes: Mapping[torch.Size, torch.Tensor]

    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, boxes: Mapping[torch.Size, torch.Tensor]
    ) -> "Boxed":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.boxes = boxes
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"a Boxed tensor can only be saved and loaded, not passed to {operator}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Boxed({list(self.shape)}, {self.dtype}, {len(self.boxes)} boxes)"

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in self.boxes.items()]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(key, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.boxes[index.offset or torch.Size()]
