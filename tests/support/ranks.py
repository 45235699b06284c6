"""Runs a function on several real processes, joined by gloo."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import dcpfast.plugin.reader
import dcpfast.plugin.writer  # noqa: F401

# Imported here, once, and not in every forked rank.
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.tensor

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

    def _failures(self):
        return [file.read_text() for file in sorted(self._folder.glob("*.failure"))]


def _main(folder, rank, world_size, function, args, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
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
