"""Starts the ranks of a job, and measures the time, CPU time and peak memory of their calls."""

import contextlib
import gc
import mmap
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Summed over the ranks."""
    extra_mib: float
    """The peak of resident memory above its level before the call, on the worst rank."""


def status_mib(field, process="self"):
    """It is 0 for a process that has ended."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def available_memory():
    """In bytes. A container's limit counts, since /proc/meminfo is the whole machine's."""
    free = int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", file).read_text()))
    return free


def fits(work, size):
    """Whether there is that much memory. If not, it says that the work is left out."""
    if size > (free := available_memory()):
        print(f"left out: {work} needs {size / 1e9:,.0f} GB, and {free / 1e9:,.0f} are free")
    return size <= free


def measure(call, allocates=0):
    gc.collect()
    if allocates:
        warm_free_memory(allocates)
    Path("/proc/self/clear_refs").write_text("5")
    resident = status_mib("VmRSS")
    barrier()
    started, cpu_started = time.perf_counter(), time.process_time()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    costs = [Cost(seconds, cpu_seconds, status_mib("VmHWM") - resident)]
    if dist.is_initialized():
        own, costs = costs[0], [None] * dist.get_world_size()
        dist.all_gather_object(costs, own)
    seconds, cpu_seconds, extra_mib = zip(*costs, strict=True)
    return Cost(max(seconds), sum(cpu_seconds), max(extra_mib))


def typical(costs):
    """Median times, and the highest peak."""
    seconds, cpu_seconds, extra_mib = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(cpu_seconds), max(extra_mib))


def take_turns(contenders, turn, rounds):
    """The typical costs, by work and then by name. `turn(name, contender)` gives costs by work.

    No round is spent on warming up, since the median of three leaves out a slow first one.
    """
    # All ranks shuffle alike.
    order, costs = random.Random(0), {}
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            for work, cost in turn(name, contenders[name]).items():
                costs.setdefault(work, {}).setdefault(name, []).append(cost)
    return {work: {name: typical(own[name]) for name in own} for work, own in costs.items()}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier():
    if dist.is_initialized():
        dist.barrier()


def warm_free_memory(size):
    """A virtual machine hands idle pages back to its host, and whoever touches them next pays.

    The kernel takes huge pages from other free memory than small ones, so both kinds are warmed.
    """
    size = min(size + size // 4, available_memory() * 3 // 8 // world_size())
    barrier()
    with (
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE),
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as huge,
    ):
        with contextlib.suppress(OSError):
            huge.madvise(mmap.MADV_HUGEPAGE)
        huge[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))
        barrier()


def bytes_from_storage():
    """What this process has read past the page cache; 0 where the kernel does not count it."""
    with contextlib.suppress(OSError):
        return int(re.search(r"read_bytes:\s+(\d+)", Path("/proc/self/io").read_text())[1])
    return 0


def evict(folder):
    """Drop a folder's synced files from the page cache."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_ranks(size, function, *args):
    """What `function(*args)` returns on rank 0, in fresh processes. One rank gets no group."""
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, f"{folder}/store", results, function, args)
        ranks = [fork.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        running = {process.sentinel: process for process in ranks}
        while running:
            (ended := running.pop(wait(list(running))[0])).join()
            if ended.exitcode:
                # The others would wait for it.
                for process in running.values():
                    process.kill()
                raise SystemExit(f"a rank failed with status {ended.exitcode}")
    return results.get()


def _rank(rank, size, store, results, function, args):
    warnings.filterwarnings("ignore", "torch.distributed is")
    # As torchrun sets them.
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)), NODE_RANK="0")
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    if size > 1:
        torch.set_num_threads(1)
        store = dist.FileStore(store, size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    result = function(*args)
    barrier()
    if rank == 0:
        results.put(result)
