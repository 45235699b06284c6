"""A stop signal ends in a recent checkpoint and status 143."""

import asyncio
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import threading
import time

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import (
    Checkpointer,
)
from dcpfast.training.rescue.supervisor import Supervisor
from support.checkpoints import assert_same, listing
from support.jobs import (
    Job,
    before_each_write,
    exiting,
    statuses,
    wait_for,
    wait_until,
    weights_after,
)
from support.ranks import DEADLINE, run_ranks, start_ranks
from support.runs import STEPS, Case
from support.training import weights
from support.warned import warns_only
from torch.utils.data import DataLoader


@pytest.mark.parametrize("told", [{0, 1}, {1}], ids=["all ranks", "one rank"])
def test_sigterm_ends_in_a_checkpoint(tmp_path, told):
    def preempted(rank):
        run = Case("fsdp1")
        checkpointer = run.call(Checkpointer, tmp_path)
        with pytest.raises(SystemExit) as stop, checkpointer:
            run.run(1, checkpointer.step)
            if rank in told:
                os.kill(os.getpid(), signal.SIGTERM)
            run.run(10**6, checkpointer.step)
        assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (143, signal.SIG_DFL)
        return run.state["step"]

    def resuming(rank):
        expected = weights(Case("fsdp1").run(last + 1).model)
        run = Case("fsdp1", seed=1)
        assert run.call(Checkpointer, tmp_path).resume() == last
        assert_same(weights(run.run(last + 1).model), expected)

    (last,) = set(run_ranks(2, preempted))
    assert listing(tmp_path) == [f"step-{last:06}"]
    run_ranks(2, resuming)


def test_sigterm_in_a_step_that_does_not_end_leaves_a_rescue(tmp_path):
    def stuck(rank):
        run = Case("fsdp2")
        with run.call(Checkpointer, tmp_path / "run", deadline=3) as checkpointer:
            run.run(3, checkpointer.step)
            (tmp_path / str(rank)).touch()
            if rank == 1:
                run.model.last.register_full_backward_hook(lambda *_: time.sleep(DEADLINE))
            run.run(STEPS, checkpointer.step)

    def resuming(rank):
        expected, run = weights(Case("fsdp2").run(STEPS).model), Case("fsdp2", seed=1)
        with warns_only():
            assert run.call(Checkpointer, tmp_path / "run").resume() == 3
        assert_same(weights(run.run(STEPS).model), expected)

    with start_ranks(2, exiting(stuck)) as job:
        wait_for(tmp_path / "0", tmp_path / "1")
        job.processes[0].terminate()
        for process in job.processes:
            process.join(DEADLINE)
        assert [process.exitcode for process in job.processes] == [143, 143]
    run_ranks(2, resuming)


def test_sigterm_after_the_last_step_is_not_lost_and_a_workers_is_not_ours(tmp_path):
    def job(rank):
        run = Case("plain")
        with run.call(Checkpointer, tmp_path) as checkpointer:
            if not (worker := os.fork()):
                time.sleep(DEADLINE)
                os._exit(0)
            os.kill(worker, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
            run.run(2, checkpointer.step)
        assert listing(tmp_path) == []
        with pytest.raises(SystemExit), checkpointer:
            signal.raise_signal(signal.SIGTERM)
        assert listing(tmp_path) == ["step-000002"]

    run_ranks(1, job)


def signal_the_group(number=signal.SIGTERM):
    """Returns once the loader's workers have died, and their SIGCHLD has been handled."""
    workers = multiprocessing.active_children()
    os.killpg(0, number)
    for worker in workers:
        multiprocessing.connection.wait([worker.sentinel])
    time.sleep(0.02)


def batches():
    """Each is shared through its worker, so the loader fails as soon as that has died."""
    return iter(DataLoader(torch.ones(1000, 4), num_workers=2, generator=torch.Generator()))


def assert_resumes(root, *steps):
    job = Job(root, seed=1)
    assert (step := job.checkpointer.resume()) in steps
    assert job.weights() == weights_after(step, root)


def test_the_whole_group_is_signalled_at_any_line(tmp_path):
    """The lines are ours and the optimizer's, in a step that saves and in the fetch before it."""

    def preempted(rank, root, line):
        def trace(frame, event, _):
            if not re.search("dcpfast|optim/adam", frame.f_code.co_filename):
                return None
            if event == "line" and next(lines) == line:
                signal_the_group()
            return trace

        os.setsid()
        job, loader, lines = Job(root, every=3), batches(), itertools.count()
        with job.checkpointer:
            for step, _ in enumerate(loader, 1):
                sys.settrace(trace if step == 3 else None)
                job.train(1)
                if step == 3 and line is None:
                    count = next(lines)
                    break
        return count

    # Ranks are forked from here, and must all find the same caches filled to run the same lines.
    Job(tmp_path / "warm", every=1).notes_after(1)
    assert_resumes(tmp_path / "warm", 1)
    (count,) = run_ranks(1, preempted, tmp_path / "calm", None)
    for line in sorted({*range(0, count, count // 24), count - 2}):
        with start_ranks(1, exiting(preempted), tmp_path / str(line), line) as started:
            assert statuses(started) == [143], (line, started._failures())
        assert_resumes(tmp_path / str(line), 3, 4)


@pytest.mark.parametrize("steps_in_it", [0, 1])
def test_a_later_block_keeps_the_steps_of_the_first(tmp_path, steps_in_it):
    def preempted(rank):
        os.setsid()
        job = Job(tmp_path)
        with job.checkpointer:
            loader = batches()
            job.train(2)
        with job.checkpointer:
            job.train(steps_in_it)
            dist.barrier()
            signal_the_group()
            for _ in loader:
                job.train(1)

    with start_ranks(2, exiting(preempted)) as started:
        assert statuses(started) == [143, 143]
    assert_resumes(tmp_path, 2 + steps_in_it)


@pytest.mark.parametrize("is_signalled", [True, False])
def test_a_workers_death_is_an_error_unless_our_signal_follows(tmp_path, is_signalled):
    def job(rank):
        job = Job(tmp_path)
        with pytest.raises(SystemExit if is_signalled else RuntimeError), job.checkpointer:
            loader = batches()
            next(loader), next(loader)
            job.train(1)
            if is_signalled:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
            multiprocessing.active_children()[0].kill()
            time.sleep(1)
            job.train(1)

    run_ranks(1, job)
    assert_resumes(tmp_path, 1 + is_signalled)


def test_only_the_chosen_signals_stop_the_job(tmp_path):
    def job(rank):
        signal.signal(signal.SIGTERM, lambda *_: heard.append("ours"))
        job = Job(tmp_path, signals=[signal.SIGUSR1])
        with pytest.raises(SystemExit, match="143"), job.checkpointer:
            signal.raise_signal(signal.SIGTERM)
            job.train(2)
            signal.raise_signal(signal.SIGUSR1)
            job.train(5)
        return heard, signal.getsignal(signal.SIGUSR1)

    heard = []
    assert run_ranks(1, job) == [(["ours"], signal.SIG_DFL)]
    assert listing(tmp_path) == ["step-000003"]


def test_an_event_loop_still_gets_its_signals(tmp_path):
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.set)
        with Job(tmp_path).checkpointer:
            signal.raise_signal(signal.SIGUSR2)
            await asyncio.wait_for(heard.wait(), DEADLINE)

    run_ranks(1, lambda rank: asyncio.run(main()))


def test_the_last_save_does_not_wait_for_an_upload_or_delete_what_it_reads(tmp_path):
    def job(rank):
        def upload(step, path):
            wait_until(lambda: job.checkpointer.stats.step == 3)
            time.sleep(0.1)
            seen.append((step, dcpfast.verify(path)["ok"]))

        seen, job = [], Job(tmp_path, every=2, keep=1, on_commit=upload)
        with pytest.raises(SystemExit), job.checkpointer:
            job.train(2)
            signal.raise_signal(signal.SIGTERM)
            job.train(1)
        return seen

    assert run_ranks(1, job) == [[(2, True), (3, True)]]


def test_a_step_that_does_not_end_cuts_no_save_short(tmp_path):
    def stuck(rank):
        before_each_write(lambda save, _: time.sleep(1.5 * save.path.name.startswith("step")))
        job = Job(tmp_path, deadline=3, on_commit=lambda *_: (tmp_path / "uploaded").touch())
        with job.checkpointer:
            job.train(1).checkpointer.save(tag="best")
            job.train(1)
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            time.sleep(DEADLINE)

    with start_ranks(2, exiting(stuck)) as started:
        assert statuses(started) == [143, 143]
    assert Job(tmp_path).checkpointer.resume(at="best") == 1 and (tmp_path / "uploaded").exists()
    assert_resumes(tmp_path, 2)


@pytest.mark.parametrize("moment", ["during on_commit", "after the vote"])
def test_a_signal_while_the_block_ends(tmp_path, moment):
    def job(rank):
        def send(*_):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGUSR1)

        def upload(step, _):
            if step == 2 and moment == "during on_commit":
                send()
                time.sleep(0.1)

        if moment == "after the vote":
            close = Supervisor.close
            Supervisor.close = lambda self: close(self) or send()
        job = Job(tmp_path, every=2, signals=signal.SIGUSR1, on_commit=upload)
        with pytest.raises(SystemExit, match="143"), job.checkpointer:
            job.train(3)

    run_ranks(1 if moment == "after the vote" else 2, job)
    assert_resumes(tmp_path, 3)


def test_a_stop_saves_its_step_though_the_save_in_flight_has_failed(tmp_path):
    def fail_the_first(save, _):
        if "000001" in str(save.path):
            time.sleep(0.5)
            raise OSError("no space")

    def job(_):
        before_each_write(fail_the_first)
        run = Job(tmp_path, rescue=False)
        with run.checkpointer:
            run.train(1).checkpointer.save()
            os.kill(os.getpid(), signal.SIGTERM)
            run.train(9)

    with start_ranks(1, exiting(job)) as started:
        assert statuses(started) == [143]
    assert Job(tmp_path).checkpointer.resume() >= 2


def test_a_slow_step_that_one_rank_cannot_rescue_is_waited_for(tmp_path):
    def slow(rank):
        job = Job(tmp_path, deadline=6)
        with job.checkpointer:
            job.train(1)
            if rank:
                job.update()
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: len([*tmp_path.glob("rescue-*/__?.[mr]*")]) == 2)
            time.sleep(1.5)
            if not rank:
                job.update()
            job.checkpointer.step()

    with start_ranks(2, exiting(slow)) as started:
        assert statuses(started) == [143, 143]
    assert_resumes(tmp_path, 2)


def test_a_rank_that_never_answers_is_not_waited_for_until_the_deadline(tmp_path):
    def stuck(rank):
        logging.basicConfig(filename=tmp_path / "log", force=True)
        job = Job(tmp_path / "run", deadline=6)
        with job.checkpointer:
            job.train(1)
            dist.barrier()
            signal.raise_signal(signal.SIGKILL if rank else signal.SIGTERM)
            time.sleep(DEADLINE)

    with start_ranks(2, exiting(stuck)) as started:
        assert statuses(started, [0]) == [143]
    assert re.search("does not answer.*only 1 of 2 parts", (tmp_path / "log").read_text())
