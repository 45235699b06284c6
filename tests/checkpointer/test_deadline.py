"""After a stop signal the process exits, whatever hangs, but not while it makes progress."""

import contextlib
import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from dcpfast._io.save import Save
from support.checkpoints import listing
from support.jobs import (
    Job,
    data_files,
    exiting,
    statuses,
    wait_for,
)
from support.ranks import DEADLINE, run_ranks, start_ranks

PATIENCE = 1.2


def hang_in_the_kernel(folder):
    """Opening a named pipe blocks as a hard mount does whose server has gone."""
    os.mkfifo(folder / "dcpfast-run.json")


def hold_the_gil(_):
    # Unlike a sleep, `system` is not cut short by the signal.
    ctypes.PyDLL(None).system(f"exec sleep {4 * PATIENCE}".encode())
    os._exit(0)


def hang_in_the_log(_):
    """A full pipe on standard error, with logging's lock taken as well."""
    logging.basicConfig(stream=open(2, "w"), force=True)  # noqa: SIM115
    os.dup2(os.pipe()[1], 2)
    logging.error("x" * (1 << 20))


@pytest.mark.parametrize(
    ("hang", "goes_on"),
    [
        (hang_in_the_kernel, True),
        (hang_in_the_kernel, False),
        (hold_the_gil, False),
        (hang_in_the_log, False),
    ],
)
def test_the_process_exits_whatever_hangs(tmp_path, hang, goes_on):
    def stuck(rank):
        job = Job(tmp_path, deadline=PATIENCE)
        with job.checkpointer:
            job.train(1)
            (tmp_path / "ready").touch()
            hang(tmp_path)
            job.train(10**9) if goes_on else time.sleep(2 * DEADLINE)

    with start_ranks(1, exiting(stuck)) as started:
        wait_for(tmp_path / "ready")
        time.sleep(0.1)
        started.processes[0].terminate()
        assert statuses(started) == [143]


@pytest.mark.parametrize("frozen", ["a peer", "the store"])
def test_the_others_exit_when_a_host_freezes(tmp_path, frozen):
    def host():
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        ports.put(store.port)
        time.sleep(DEADLINE)

    def training(rank):
        # The other rank may still be connecting to the group that is about to go.
        dist.barrier()
        dist.destroy_process_group()
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        job = Job(tmp_path / "run", deadline=3 * PATIENCE)
        with job.checkpointer:
            while True:
                dist.barrier()
                job.train(1)
                (tmp_path / str(rank)).touch()

    fork = multiprocessing.get_context("fork")
    ports, store_host = fork.SimpleQueue(), fork.Process(target=host)
    store_host.start()
    port = ports.get()
    try:
        with start_ranks(2, exiting(training)) as started:
            wait_for(tmp_path / "0", tmp_path / "1")
            alive = [0] if frozen == "a peer" else [0, 1]
            os.kill(
                (started.processes[1] if frozen == "a peer" else store_host).pid, signal.SIGSTOP
            )
            time.sleep(0.3)
            for rank in alive:
                started.processes[rank].terminate()
            assert statuses(started, alive) == [143] * len(alive)
    finally:
        store_host.kill()
        store_host.join()
    assert list(tmp_path.glob("run/rescue-*/__0.metadata")) or frozen == "a peer"


@pytest.mark.parametrize("step_hangs", [False, True], ids=["save", "rescue"])
def test_no_rank_exits_while_one_is_still_writing(tmp_path, step_hangs):
    def slowly(save, *arguments):
        for _ in range(12):
            time.sleep(PATIENCE / 5)
            write(save, *arguments)
            for file in data_files(save.path):
                file.name.startswith("__1_") and file.unlink()
        return write(save, *arguments)

    def preempted(rank):
        Save.write = slowly if rank else write
        job = Job(tmp_path, deadline=PATIENCE)
        with job.checkpointer:
            job.train(1)
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            time.sleep(DEADLINE * step_hangs)
            job.train(1)

    write = Save.write
    with start_ranks(2, exiting(preempted)) as started:
        assert statuses(started) == [143, 143]
    assert Job(tmp_path).checkpointer.resume() == 2 - step_hangs


ENDINGS = {
    "finally: time.sleep(100)": 143,
    "finally: threading.Thread(target=time.sleep, args=[100]).start()": 143,
    "except SystemExit: pass\ntime.sleep(3)": 0,
}


@pytest.mark.parametrize("ending", ENDINGS, ids=["unwinding", "shutdown", "caught"])
def test_the_deadline_lasts_until_the_exit_unless_the_program_goes_on(tmp_path, ending):
    def main():
        names = {"job": Job(tmp_path, deadline=PATIENCE), "threading": threading, **globals()}
        block = "with job.checkpointer: signal.raise_signal(signal.SIGTERM); job.train(1)"
        exec(f"try:\n  {block}\n{ending}", names)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join(50)
    process.kill()
    assert (process.exitcode, listing(tmp_path)) == (ENDINGS[ending], ["step-000001"])


def test_no_thread_of_ours_keeps_the_programs_objects_through_its_exit(tmp_path):
    def train():
        job, batch = Job(tmp_path), torch.ones(1)
        weakref.finalize(batch, lambda: freed_on.append(threading.current_thread().name))
        with job.checkpointer:
            signal.raise_signal(signal.SIGTERM)
            job.train(1)

    def main(rank):
        with contextlib.suppress(SystemExit):
            train()
        gc.collect()
        return freed_on

    freed_on = []
    assert run_ranks(1, main) == [["MainThread"]]
