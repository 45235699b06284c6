"""A Checkpointer's own gloo groups come up on a store that was used before, beside any backend."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from support.jobs import Job, wait_until
from support.ranks import DEADLINE


class Bare(dist.ProcessGroup):
    """A backend written in Python, with no options, no devices and no collectives."""


def start(folder, rank, backend, delay=0.0):
    def main():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.Backend.register_backend("bare", lambda _, *place: Bare(*place[:2]), devices=["cpu"])
        store = dist.FileStore(str(folder / "store"))
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        time.sleep(delay)
        job = Job(folder / "run")
        job.checkpointer.resume()
        job.train(1).checkpointer.save()
        job.checkpointer.wait()
        # As a rank that is killed, it leaves its keys in the store.
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
    process.start()
    return process


@pytest.mark.parametrize("backend", ["fake", "bare"])
def test_ranks_are_restarted_on_the_same_store(tmp_path, backend):
    for late_rank in (None, 0, 1):
        ranks = [start(tmp_path, rank, backend, 0.5 * (rank == late_rank)) for rank in range(2)]
        for process in ranks:
            process.join(DEADLINE)
            process.kill()
        assert [process.exitcode for process in ranks] == [0, 0]
        # This rank dies while it waits for the first.
        size, alone = (tmp_path / "store").stat().st_size, start(tmp_path, 1, backend)
        wait_until(lambda: b"tickets" in (tmp_path / "store").read_bytes()[size:])  # noqa: B023
        time.sleep(0.05)
        alone.kill()
        alone.join()
    assert Job(tmp_path / "run").checkpointer.resume() == 3
