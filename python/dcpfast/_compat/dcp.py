"""The private parts of `torch.distributed.checkpoint`."""

import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import _version, filesystem
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import _create_write_items
from torch.distributed.checkpoint.utils import find_tensor_shard

from dcpfast._compat.interpreter import calls_of

_DCP = "torch.distributed.checkpoint"


def storage_info(file: str, offset: int, length: int, compressed: bool) -> Any:
    info = filesystem._StorageInfo(file, offset, length)
    if compressed:
        info.transform_descriptors = ["stream.zstd/1"]
    return info


def rank_prefix(rank: int, token: str | None) -> Any:
    """Makes a plan's `storage_data`, of stock's class since a stock writer may reuse the plan."""
    prefix = filesystem._StoragePrefix(f"__{rank}_")
    vars(prefix)["dcpfast_token"] = token
    return prefix


def take_prefix(storage_data: object) -> tuple[int | None, str | None]:
    """Returns the rank and the token. Removes the token, so that a cached plan cannot reuse it."""
    if not isinstance(storage_data, filesystem._StoragePrefix):
        return None, None
    digits, token = storage_data.prefix.strip("_"), vars(storage_data).pop("dcpfast_token", None)
    return int(digits) if digits.isdecimal() else None, token


def stock_attributes(side: str) -> dict[str, Any]:
    """Returns the attributes of a stock "Writer" or "Reader" that ours has only to match it."""
    attributes: dict[str, Any] = {
        "fs": FileSystem(),
        "rank": None,
        "use_collectives": True,
    }
    if transforms := getattr(filesystem, f"_Storage{side}Transforms", None):
        attributes["transforms"] = transforms(None)
    if side == "Writer":
        formats = getattr(filesystem, "SerializationFormat", None)
        attributes["serialization_format"] = formats.TORCH_SAVE if formats else "torch_save"
        attributes |= {"type_check": False, "state_dict_cache": None}
    return attributes


def checkpointed_parts(
    key: str, tensor: torch.Tensor
) -> tuple[torch.Size, list[tuple[ChunkStorageMetadata, torch.Tensor]]]:
    """Returns the whole shape and the local parts that DCP would save of a tensor."""
    planned = _create_write_items(key, tensor)
    items = [(item.index, item.tensor_data) for item in planned if item.tensor_data]
    parts = [(data.chunk, find_tensor_shard(tensor, index)) for index, data in items]
    return items[0][1].size if items else tensor.size(), parts


def flattens_as_torch_2_3() -> bool:
    return _version._derived_version is not None


class Caller(NamedTuple):
    """The ranks that take part in a `dcp.save` or a `dcp.load`."""

    rank: int
    world_size: int
    group: dist.ProcessGroup | None
    planner: object = None
    call: object = None
    """Identifies the call of DCP: callers that were found within one call have equal values."""


def dcp_caller() -> Caller | None:
    """Finds the `dcp.save` or `dcp.load` that is setting up the calling writer or reader, if any.

    DCP tells them neither its process group nor its world size nor its planner, so this reads its
    stack frame.
    """
    for frame in calls_of(_DCP, "local_step"):
        if (world := frame.f_locals.get("distW")) is not None:
            planner, call = frame.f_locals.get("planner"), weakref.ref(world)
            return Caller(world.rank, world.get_world_size(), world.group, planner, call)
    return None


def state_being_loaded() -> dict[str, Any]:
    """Returns the flattened state of the `dcp.load` that is running. It is empty under no load."""
    for frame in calls_of(_DCP, "_load_state_dict"):
        return flatten_state_dict(frame.f_locals["state_dict"])[0]
    return {}


def stages_for_its_own_thread(writer: object, frame: FrameType | None) -> bool:
    """Whether `frame` is `dcp.async_save`, about to save through `writer` on a thread.

    Nothing then looks at the snapshot before that thread calls the writer's `storage_meta`.
    """
    while frame is not None and frame.f_globals["__name__"].startswith(_DCP):
        if frame.f_code.co_name == "async_save":
            given = frame.f_locals
            executor = getattr(given.get("async_checkpointer_type"), "name", "THREAD")
            return given.get("storage_writer") is writer and executor == "THREAD"
        frame = frame.f_back
    return False
