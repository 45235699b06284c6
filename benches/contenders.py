"""Ways to save and load the same bytes. Each save is synced before it returns."""

import contextlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import FastLoadPlanner, FastReader, FastSavePlanner, FastWriter
from measure import barrier, world_size
from torch.distributed.tensor import DTensor

PAGE = 4096
# Far more than any cache of the CPU. Past it, raw I/O goes round its buffer again.
RAW_BUFFER_LIMIT = 1 << 30


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_bytes(state):
    return sum(local(tensor).nbytes for tensor in state.values())


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def sync_all(folder):
    """For a peer that does not sync its own files. The ranks share them out."""
    barrier()
    for path in [*sorted(folder.rglob("*")), folder][rank() :: world_size()]:
        sync(path)


class Dcp:
    def __init__(self, writer, reader, planners=(lambda: None, lambda: None), **options):
        self._writer, self._reader, self._options = writer, reader, options
        self._save_planner, self._load_planner = planners

    def save(self, state, folder):
        writer = self._writer(folder, **self._options)
        dcp.save({"model": state}, storage_writer=writer, planner=self._save_planner())

    def load(self, state, folder):
        dcp.load(
            {"model": state}, storage_reader=self._reader(folder), planner=self._load_planner()
        )


def stock(threads, **options):
    return Dcp(dcp.FileSystemWriter, dcp.FileSystemReader, thread_count=threads, **options)


def fast():
    return Dcp(FastWriter, FastReader)


def fast_with_planners():
    return Dcp(FastWriter, FastReader, (FastSavePlanner, FastLoadPlanner))


class Safetensors:
    """One file for each rank's shards, with no checksums and no resharding."""

    def save(self, state, folder):
        file = folder / f"{rank()}.safetensors"
        safetensors.torch.save_file({k: local(t).contiguous() for k, t in state.items()}, file)
        sync(file)
        sync(folder)

    def load(self, state, folder):
        for key, tensor in safetensors.torch.load_file(folder / f"{rank()}.safetensors").items():
            local(state[key]).copy_(tensor)


class TorchCheckpointing:
    """Meta's library: a `torch.save` for each rank, whose checksums a load does not check."""

    def __init__(self, is_blocking=True):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        kinds = CheckpointManager.Config
        config = kinds.with_sync_save() if is_blocking else kinds.with_async_save()
        # Its direct writes are not aligned, which a file system may refuse.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = config.build()

    def start(self, state, folder):
        return self.manager.save(str(folder / "step"), {"model": state})

    def save(self, state, folder):
        self.start(state, folder)
        sync_all(folder)

    def load(self, state, folder):
        self.manager.load(folder / "step", into={"model": state})


class Raw:
    """The limit: as many bytes, from and to one buffer of huge pages, a file for each thread."""

    def __init__(self, buffer, threads, request, direct):
        self._buffer, self._threads, self._request = memoryview(buffer), threads, request
        self._flags = os.O_DIRECT if direct else 0

    @staticmethod
    def buffer_for(state):
        size = min(local_bytes(state), RAW_BUFFER_LIMIT)
        buffer = mmap.mmap(-1, size - size % (16 * PAGE), flags=mmap.MAP_PRIVATE)
        # Not every kernel has huge pages.
        with contextlib.suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(buffer, dtype=torch.int64).random_()
        return buffer

    def save(self, state, folder):
        self._each_file(state, folder, os.O_WRONLY | os.O_CREAT, os.pwritev, os.fsync)
        sync(folder)

    def load(self, state, folder):
        self._each_file(state, folder, os.O_RDONLY, os.preadv, lambda descriptor: None)

    def _each_file(self, state, folder, flags, transfer, finish):
        sizes = len(self._buffer), local_bytes(state)
        share, file_size = (size // PAGE // self._threads * PAGE for size in sizes)

        def run(n):
            part = self._buffer[n * share : (n + 1) * share]
            descriptor = os.open(folder / f"{rank()}-{n}.raw", flags | self._flags)
            done = 0
            while done < file_size:
                request = part[done % share :][: min(self._request, file_size - done)]
                done += transfer(descriptor, [request], done)
            finish(descriptor)
            os.close(descriptor)

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(run, range(self._threads)))
