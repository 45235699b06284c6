"""A save that was started is finished or reported, and nothing outlives its Checkpointer."""

import atexit
import gc
import logging
import multiprocessing
import multiprocessing.util
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import (
    Checkpointer,
    CheckpointError,
)
from dcpfast.training.checkpointer.states import State
from dcpfast.training.hooks import listeners
from dcpfast.training.save import agreement
from support.checkpoints import listing
from support.jobs import (
    Crash,
    Job,
    before_each_write,
    wait_for,
    wait_until,
)
from support.ranks import DEADLINE, run_ranks
from support.runs import Case


def test_a_save_that_nobody_waits_for_ends_before_the_program(tmp_path):
    def job(rank):
        at_exit = []
        atexit.register = at_exit.append
        is_exiting = threading.Event()
        before_each_write(lambda *_: is_exiting.wait(DEADLINE))
        Case("plain").call(Checkpointer, tmp_path).save()
        # A forked rank runs no exit handlers, and its threads die with it.
        is_exiting.set()
        for handler in at_exit:
            handler()
        assert (tmp_path / "step-000000/.metadata").exists()

    run_ranks(1, job)


def test_a_save_before_the_step_is_marked_is_refused(tmp_path):
    run = Case("plain")
    with run.call(Checkpointer, tmp_path) as checkpointer:
        run.run(1)
        with pytest.raises(CheckpointError, match="middle of a training step"):
            checkpointer.save()
        with pytest.raises(CheckpointError, match="entered already"), checkpointer:
            pass
    with pytest.raises(CheckpointError, match="middle of a training step"):
        checkpointer.save()
    assert listing(tmp_path) == []


def test_ctrl_c_in_wait_does_not_lose_the_save(tmp_path):
    def job(rank):
        def interrupt(*_):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        before_each_write(interrupt)
        checkpointer = Job(tmp_path).checkpointer
        with pytest.raises(KeyboardInterrupt):
            checkpointer.save()
            checkpointer.wait()
        checkpointer.wait()
        assert dcpfast.verify(tmp_path / "step-000000")["ok"]

    run_ranks(1, job)


def forked(world_size, main):
    """As `ddp_fork` starts its ranks. Their exit runs no handlers."""
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=[rank]) for rank in range(world_size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(DEADLINE)
        process.kill()
    return [process.exitcode for process in processes]


def join(folder, rank, world_size, timeout=DEADLINE):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": world_size, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", f"file://{folder}/store", **options)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_a_save_outlives_the_process_group_and_a_forked_ranks_function(tmp_path, kind):
    def main(rank):
        join(tmp_path, rank, 2)
        is_destroyed, compare = threading.Event(), agreement.Comparison
        agreement.Comparison = lambda *given: is_destroyed.wait() and compare(*given)
        run = Case(kind)
        run.run(2, run.call(Checkpointer, tmp_path / "run", every=2).step)
        dist.destroy_process_group()
        is_destroyed.set()

    assert forked(2, main) == [0, 0]
    assert dcpfast.verify(tmp_path / "run/step-000002")["ok"]


def test_a_step_is_rescued_after_the_process_group_was_destroyed(tmp_path):
    def main(rank):
        join(tmp_path, rank, 2)
        run = Case("fsdp2")
        with pytest.raises(Crash), run.call(Checkpointer, tmp_path / "run") as checkpointer:
            run.run(2, checkpointer.step)
            dist.destroy_process_group()
            raise Crash

    assert forked(2, main) == [0, 0]
    assert run_ranks(2, lambda _: Case("fsdp2").call(Checkpointer, tmp_path / "run").resume()) == [
        2,
        2,
    ]


def test_a_failure_that_nobody_waited_for_is_reported_at_the_end(tmp_path):
    def main(rank):
        logging.basicConfig(filename=tmp_path / "log", force=True)
        before_each_write(lambda *_: 1 / 0)
        multiprocessing.util.Finalize(None, (tmp_path / "finalized").touch, exitpriority=-5)
        threading.Timer(0.5, (tmp_path / "joined").touch).start()
        Job(tmp_path / "run").checkpointer.save()

    assert forked(1, main) == [1]
    assert (
        "the background save of step 0 failed: ZeroDivisionError" in (tmp_path / "log").read_text()
    )
    assert {"finalized", "joined"} <= set(listing(tmp_path))


def test_a_failure_that_nobody_waited_for_fails_the_program_after_its_other_handlers(tmp_path):
    program = """
import atexit
atexit.register(print, "the first handler ran")
import dcpfast, os, pathlib, sys, torch
os.chdir(sys.argv[1])
unclosed = open("unclosed", "w")
unclosed.write("flushed")
checkpointer = dcpfast.Checkpointer("run", torch.nn.Linear(1, 1))
pathlib.Path("run").touch()
checkpointer.save()
"""
    command = [sys.executable, "-c", program, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout) == (1, "the first handler ran\n")
    assert "the background save of step 0 failed" in ran.stderr
    assert (tmp_path / "unclosed").read_text() == "flushed"


def test_a_save_that_outlasts_the_deadline_is_named_in_the_error(tmp_path):
    def job(rank):
        before_each_write(lambda *_: time.sleep(DEADLINE))
        job = Job(tmp_path, every=1, deadline=0.3)
        assert "the save of step 1 has not finished" in job.notes_after(1)
        job.checkpointer.close()
        # The deadline of an exception ends no process.
        time.sleep(0.6)

    run_ranks(1, job)


@pytest.mark.parametrize("waiting", [0, 1])
def test_one_rank_may_wait_alone(tmp_path, waiting):
    def job(rank):
        job = Job(tmp_path, every=2)
        with job.checkpointer:
            for step in range(1, 7):
                job.train(1)
                if rank == waiting:
                    job.checkpointer.wait()
                    assert step % 2 or (tmp_path / f"step-{step:06}/.metadata").exists()

    run_ranks(2, job)


def test_a_frozen_rank_is_noticed_within_the_jobs_timeout(tmp_path):
    def main(rank):
        join(tmp_path, rank, 2, timeout=3)
        checkpointer = Job(tmp_path / "run", every=1).checkpointer
        if rank:
            wait_for(tmp_path / "raised")
        else:
            with pytest.raises(CheckpointError, match="Timed out waiting 3000ms"):
                checkpointer.step()
            (tmp_path / "raised").touch()

    assert forked(2, main) == [0, 0]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it needs Linux")
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_no_thread_descriptor_or_hook_is_left(tmp_path, closes):
    def usage():
        hooks = [*sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks, *listeners]
        counts = [len(listing(Path("/proc/self", name))) for name in ("fd", "task")]
        return [*counts, len(hooks), signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGTERM)]

    def trial(number):
        job = Job(tmp_path / str(number), every=2, on_commit=lambda *_: None)
        with job.checkpointer:
            job.train(2)
        job.notes_after(1, dist.barrier)
        if closes:
            job.checkpointer.close()
        return job if closes else None

    def job(rank):
        gc.collect()
        (first := Job(tmp_path)).update()
        del first
        gc.collect()
        gc.disable()
        before = usage()
        kept = [trial(number) for number in range(5)]
        if not closes:
            gc.collect()
        wait_until(lambda: usage() == before)
        return len(kept)

    run_ranks(2, job)


def test_a_forked_worker_frees_none_of_its_parents_groups(tmp_path):
    def job(rank):
        jobs = [Job(tmp_path, every=1)]
        if not (worker := os.fork()):
            signal.alarm(10)
            jobs.clear()
            gc.collect()
            os._exit(0)
        assert os.waitpid(worker, 0)[1] == 0
        jobs[0].train(1).checkpointer.wait()

    run_ranks(2, job)


def test_close_waits_and_is_final(tmp_path):
    job = Job(tmp_path, every=1)
    with job.checkpointer, pytest.raises(CheckpointError, match="inside its `with` block"):
        job.checkpointer.close()
    checkpointer = job.train(1).checkpointer
    for call in (checkpointer.close, checkpointer.close, checkpointer.wait):
        call()
        assert dcpfast.verify(checkpointer.stats.path)["ok"]
    for call in (checkpointer.step, checkpointer.save, checkpointer.resume, checkpointer.__enter__):
        with pytest.raises(CheckpointError, match="has been closed"):
            call()


def test_the_manual_has_every_state():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert set(re.findall(r"^\| `([A-Z]+)` \|", manual, re.M)) == set(State.__members__)


def test_an_upload_may_outlast_the_jobs_timeout(tmp_path):
    def main(rank):
        join(tmp_path, rank, 2, timeout=2)
        job = Job(tmp_path / "run", every=1, on_commit=lambda *_: time.sleep(2.5))
        with job.checkpointer:
            job.train(2)

    assert forked(2, main) == [0, 0]
