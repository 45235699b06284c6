"""Runs a function on several real processes, joined by gloo."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

# Imported here, once, and not in every forked rank.
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.tensor

with contextlib.suppress(ImportError):  # torch 2.6 lacks it
    import torch.utils.serialization
from dcpfast import *  # noqa: F403

DEADLINE = 120


def run_ranks(world_size, function, *args, backend="gloo"):
    """Return what `function(rank, *args)` returned on each rank. Fail if any raised or hung."""
    with start_ranks(world_size, function, *args, backend=backend) as job:
        return job.results()


@contextlib.contextmanager
def start_ranks(world_size, function, *args, backend="gloo"):
    """The running job. Ranks that are still alive at the end are killed."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), world_size, function, args, backend)
        try:
            yield job
        finally:
            for process in job.processes:
                process.kill()
                process.join()


class Job:
    def __init__(self, folder, world_size, function, args, backend):
        self._folder = folder
        fork = multiprocessing.get_context("fork")
        self.processes = [
            fork.Process(target=_main, args=(folder, rank, world_size, function, args, backend))
            for rank in range(world_size)
        ]
        for process in self.processes:
            process.start()

    def results(self):
        give_up = time.monotonic() + DEADLINE
        while any(process.is_alive() for process in self.processes) and not self._failures():
            assert time.monotonic() < give_up, "the ranks hang"
            time.sleep(0.01)
        assert not self._failures(), "\n".join(self._failures())
        assert [process.exitcode for process in self.processes] == [0] * len(self.processes)
        files = (self._folder / f"{rank}.result" for rank in range(len(self.processes)))
        return [pickle.loads(file.read_bytes()) for file in files]

    def require_running(self):
        statuses = [process.exitcode for process in self.processes]
        assert not self._failures(), "\n".join(self._failures())
        assert set(statuses) == {None}, f"the ranks' exit statuses are {statuses}"

    def _failures(self):
        return [file.read_text() for file in sorted(self._folder.glob("*.failure"))]


class Pool:
    """Ranks that run one function after another, for jobs that cost less than starting ranks does.

    The functions must be importable. After a failure the pool can only be closed.
    """

    def __init__(self, world_size):
        _use_huge_pages()
        self._ends, theirs = zip(*(multiprocessing.Pipe() for _ in range(world_size)), strict=True)
        self._stack = contextlib.ExitStack()
        self._job = self._stack.enter_context(start_ranks(world_size, _serve, theirs, os.getpid()))

    def run(self, function, *args):
        """As `run_ranks`."""
        for end in self._ends:
            end.send((function, args))
        give_up, results = time.monotonic() + DEADLINE, {}
        while waiting := [end for end in self._ends if end not in results]:
            self._job.require_running()
            assert time.monotonic() < give_up, "the ranks hang"
            for end in multiprocessing.connection.wait(waiting, 0.1):
                results[end] = pickle.loads(end.recv_bytes())
        return [results[end] for end in self._ends]

    def close(self):
        self._stack.close()


def _serve(rank, ends, parent):
    while os.getppid() == parent:
        if ends[rank].poll(1):
            function, args = ends[rank].recv()
            with warnings.catch_warnings():
                result = pickle.dumps(function(rank, *args))
            gc.collect()
            ends[rank].send_bytes(result)


@functools.cache
def _use_huge_pages():
    """Forks, as of loader workers, then copy fewer page tables. Linux before 6.1 refuses."""
    size, madv_collapse, madvise = 2 << 20, 25, ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if rights == "rw-p" and inode == "0":
            for page in range(start + -start % size, end - size + 1, size):
                madvise(ctypes.c_void_p(page), ctypes.c_size_t(size), madv_collapse)


def _main(folder, rank, world_size, function, args, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # A collection would walk all of torch's objects, and so copy the pages that they are in.
    gc.freeze()
    # After a fork torch makes its thread pool anew, and autograd's threads would race to do that.
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), world_size)
        patience = timedelta(seconds=DEADLINE)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=patience
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args)))
        # A rank that left early would break the connections of those still working.
        store.set(f"done/{rank}", "")
        store.wait([f"done/{other}" for other in range(world_size)], patience)
    except BaseException:
        (folder / f"{rank}.tmp").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.failure")
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


def in_a_fork(job):
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join(DEADLINE)
    child.kill()
    assert child.exitcode == 0, "its traceback is on standard error"
