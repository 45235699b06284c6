"""Adapts to Megatron-Core, which caches metadata in one subclass and saves behind in another.

Both come from nvidia-resiliency-ext (NVRx). Its queue, its copies and its worker process stay as
they are. Only the writing and the commit become ours.
"""

import functools
import io
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from dcpfast._compat import patching as points
from dcpfast._compat.megatron import STRATEGIES
from dcpfast._io.options import WriterOptions, locate, options_of
from dcpfast._io.save import Save
from dcpfast._io.writing import Write
from dcpfast.errors import NotSupported
from dcpfast.integrations._routed import RoutedReader, RoutedWriter
from dcpfast.plugin.results import Report, Results
from dcpfast.plugin.writer import FastWriter

_NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt"
_WRITER_MODULE, _WRITER = f"{_NVRX}.filesystem_async", "FileSystemWriterAsync"
# Older versions of Megatron have the reader themselves.
_READERS = {
    (f"{package}.cached_metadata_filesystem_reader", "CachedMetadataFileSystemReader")
    for package in (_NVRX, STRATEGIES)
}
# Megatron's trainer allows a blocking save one thread, whatever it is asked for.
DEFAULTS: dict[str, Any] = {"thread_count": None}


def writer_for(caller: FrameType) -> tuple[type[RoutedWriter], dict[str, Any]] | None:
    is_megatron = caller.f_globals.get("__name__") == f"{STRATEGIES}.torch"
    return (RoutedWriter, DEFAULTS) if is_megatron else None


@functools.cache
def reader_for(subclass: type) -> type[RoutedReader] | None:
    """Ours comes first, and skips a cache that would outlive a save to the same folder."""
    if (subclass.__module__, subclass.__qualname__) not in _READERS:
        return None
    for name in ("reset", "set_up_storage_reader", "prepare_local_plan", "read_data"):
        if name in vars(subclass):
            raise points.gone(f"{subclass.__module__}.{subclass.__name__} has its own {name}")
    return type(subclass.__name__, (UncachedReader, subclass), {})


class UncachedReader(RoutedReader):
    def read_metadata(self) -> Metadata:
        metadata = super().read_metadata()
        # Older versions would reuse these plans in their next save, but here they are stand-ins.
        vars(metadata).pop("all_local_plans", None)
        return metadata


def is_background_writer(subclass: type) -> bool:
    return (subclass.__module__, subclass.__qualname__) == (_WRITER_MODULE, _WRITER)


def take_over(writer: Any, caller: FrameType, options: dict[str, Any]) -> None:
    """Changes NVRx's writer, whose constructor is `caller`. Raises if it must stay stock."""
    given = caller.f_locals
    if given["separation_hint"] is not None:
        raise NotSupported("separation_hint needs files that are named by their keys")
    if given["use_msc"] or writer.open_file is not open:
        raise NotSupported("it opens its files in a way of its own")
    # NVRx's ranks plan and commit outside `dcp.save`, where a writer would learn who they are.
    options = {"process_group": dist.group.WORLD} | options
    built: type = type(writer)
    writer.fast_writer, writer.__class__ = FastWriter(**options), _derived(built)


def check_background_writer() -> None:
    """A version that writes or commits in another way would go around `BackgroundWriter`."""
    for name, *parameters in (
        ("__init__", "separation_hint", "use_msc"),
        ("get_save_function_and_args",),
        ("write_preloaded_data_multithread", "rank", "write_buckets", "global_results_queue"),
        ("retrieve_write_results",),
        ("finish", "metadata", "results"),
    ):
        points.patch_point(_WRITER_MODULE, f"{_WRITER}.{name}", *parameters)


@functools.cache
def _derived(subclass: type) -> type:
    return type(subclass.__name__, (BackgroundWriter, subclass), {})


class BackgroundWriter(FileSystemWriter):
    """NVRx leaves the commit to a subclass that has its own `finish`."""

    fast_writer: FastWriter

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.fast_writer.set_up_storage_writer(is_coordinator, *args, **kwargs)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return self.fast_writer.prepare_local_plan(plan)

    def get_save_function_and_args(self) -> tuple[Any, Any, Any]:
        write, copy_to_host, args = super().get_save_function_and_args()  # type: ignore[misc]
        if write is None:
            return write, copy_to_host, args
        ours = self.fast_writer
        start = functools.partial(
            Save,
            # The worker may have another working directory.
            locate(ours.path, ours.storage_options).absolute(),
            options_of(WriterOptions, ours),
            save_id=ours.save_id,
            world_size=dist.get_world_size(),
            is_beside_training=True,
        )
        return functools.partial(_write, start, os.getpid()), copy_to_host, args

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        self.fast_writer.finish(metadata, results)


def _write(start: Callable[[], Save], trainer: int, rank: int, files: Any, outcomes: Any) -> None:
    """Runs in NVRx's worker. An error travels as the outcome, and is raised on every rank."""
    try:
        if os.getpid() != trainer:
            # In a forked worker torch's thread pool would hang.
            torch.set_num_threads(1)
        writes: list[Write] = []
        for _, _, (values, tensors) in files:
            writes += (Write(item.index.fqn, None, None, None, data) for item, data in values)
            writes += (
                Write(item.index.fqn, item.tensor_data.chunk, data, data) for item, data in tensors
            )
        save = start()
        report = Report(save.write(rank, None, writes, _value_of), len(writes), b"")
        save.log()
        outcomes.put({0: list(Results.of(report))})
    except Exception as error:
        outcomes.put(error)


def _value_of(write: Write) -> io.BytesIO:
    value: io.BytesIO = write.source
    return value
