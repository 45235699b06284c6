"""Saves in the background: when they start, and what they report."""

import asyncio
import gc
import logging
import signal
import threading
import time
from datetime import timedelta

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import (
    Checkpointer,
    CheckpointError,
    ResumeWarning,
)
from support.checkpoints import assert_same
from support.jobs import (
    Job,
    before_each_write,
    data_files,
    steps_in,
    trained,
    wait_until,
)
from support.ranks import DEADLINE, run_ranks
from support.runs import STEPS, Case
from support.training import FAMILIES, weights


def test_training_goes_on_while_a_step_is_written(tmp_path):
    def saving(rank):
        trained_on = threading.Event()
        before_each_write(lambda *_: trained_on.wait(DEADLINE))
        results = {}
        for kind in FAMILIES:
            trained_on.clear()
            run = Case(kind)
            with run.call(Checkpointer, tmp_path / kind, every=3) as checkpointer:
                assert (checkpointer.resume(), checkpointer.report) == (0, None)
                run.run(STEPS, checkpointer.step)
                assert not (tmp_path / kind / "step-000003/.metadata").exists()
                trained_on.set()
            results[kind] = weights(run.model)
        return results

    def resuming(rank):
        results = {}
        for kind in FAMILIES:
            run = Case(kind, seed=1)
            checkpointer = run.call(Checkpointer, tmp_path / kind)
            assert checkpointer.resume(at=3) == checkpointer.report.step == 3
            results[kind] = weights(run.run(STEPS).model)
        return results

    expected = run_ranks(2, saving)
    for rank, found in enumerate(run_ranks(2, resuming)):
        assert_same(found, expected[rank])


def test_the_host_buffers_are_used_again(tmp_path):
    def job(rank):
        addresses = []

        def note_addresses(_, writes):
            addresses.append({one.tensor.data_ptr() for one in writes if one.tensor is not None})

        before_each_write(note_addresses)
        for kind in ("fsdp1-flat", "fsdp2"):
            addresses.clear()
            gc.disable()
            trained(tmp_path / kind, 3, kind, every=1)
            assert addresses[0] == addresses[1] == addresses[2]

    run_ranks(2, job)


def test_a_background_failure_is_raised_at_one_step_on_every_rank(tmp_path):
    def job(rank):
        def fill_the_disk(writer, _):
            if rank == 1 and writer.path.name != "step-000001":
                raise OSError(28, "No space left on device")

        before_each_write(fill_the_disk)
        run = trained(tmp_path, 1, "ddp", every=1, keep=1)
        checkpointer = run.call(Checkpointer, tmp_path, keep=1, rescue=False)
        checkpointer.resume()
        failure = "background save of step 2 failed: on rank 1.*No space left"
        run.run(2, checkpointer.step)
        for call in (checkpointer.wait, checkpointer.save):
            checkpointer.save()
            with pytest.raises(CheckpointError, match=failure):
                call()
        with pytest.raises(CheckpointError, match=failure), checkpointer:
            checkpointer.save()
        checkpointer.save()
        with pytest.raises(CheckpointError, match=failure):
            run.run(10**6, checkpointer.step)

        with pytest.warns(ResumeWarning, match="step-000002: its save never finished"):
            assert checkpointer.resume() == 1
        for _ in range(rank):
            checkpointer.step()
        with pytest.raises(CheckpointError, match="step count differs between ranks"):
            checkpointer.save()
        return run.state["step"]

    assert len(set(run_ranks(2, job))) == 1


def test_the_first_ranks_clock_decides_when_all_save(tmp_path):
    def job(rank):
        skipped, real = [0], time.monotonic
        time.monotonic = lambda: real() + skipped[0]
        job = Job(tmp_path, every=timedelta(minutes=30))
        with job.checkpointer:
            for step in range(1, 11):
                skipped[0] += 60 * (11, 45, 0)[rank]
                job.train(1)
                if step == 7:
                    job.checkpointer.save()

    run_ranks(3, job)
    assert steps_in(tmp_path) == [3, 6, 7, 10]


def test_stats_and_one_line_say_the_same(tmp_path, caplog):
    def job(rank):
        before_each_write(lambda *_: time.sleep(0.2))
        checkpointer = Job(tmp_path, width=512, every=2).checkpointer
        assert checkpointer.stats is None
        with caplog.at_level(logging.INFO, "dcpfast"), checkpointer:
            checkpointer.step()
            checkpointer.step()
            checkpointer.save()
        stats, (line,) = checkpointer.stats, caplog.messages
        assert (stats.step, stats.path) == (2, tmp_path / "step-000002")
        assert stats.stall > 0 and stats.time_to_commit > stats.stall + 0.2
        assert line.startswith(f"saved to {stats.path}: step 2, 1.1 MB, stall {stats.stall:.3f} s")
        return stats.bytes

    (size,) = set(run_ranks(2, job))
    assert 4 * 512 * 513 < size < sum(file.stat().st_size for file in data_files(tmp_path))


def test_on_commit_sees_each_checkpoint_whole_and_its_failure_loses_nothing(tmp_path, caplog):
    def job(rank):
        def upload(step, path):
            time.sleep(0.05)
            job.checkpointer.wait()
            seen.append((step, dcpfast.verify(path)["ok"]))
            raise SystemExit("the bucket is gone")

        seen, job = [], Job(tmp_path, every=1, keep=1, on_commit=upload)
        with job.checkpointer:
            job.train(3)
        return seen, caplog.text.count("SystemExit: the bucket is gone")

    assert run_ranks(2, job) == [([(1, True), (2, True), (3, True)], 3), ([], 0)]
    assert steps_in(tmp_path) == [3]


def test_training_does_not_wait_for_on_commit_until_the_next_save(tmp_path):
    def job(rank):
        has_trained = threading.Event()
        job = Job(tmp_path, on_commit=lambda *_: waits.append(has_trained.wait(DEADLINE)))
        with job.checkpointer:
            job.checkpointer.save()
            wait_until(lambda: job.checkpointer.stats)
            job.train(20)
            has_trained.set()
        return waits

    waits = []
    assert run_ranks(2, job) == [[True], []]


def test_two_groups_of_ranks_keep_a_run_each(tmp_path):
    def job(rank):
        groups = [dist.new_group(ranks) for ranks in ([0], [1, 2])]
        own, root = groups[bool(rank)], tmp_path / str(bool(rank))
        with pytest.raises(CheckpointError, match="not in process_group"):
            Job(root, process_group=groups[not rank])
        job = Job(root, seed=bool(rank), every=2, process_group=own)
        assert "was rescued" in job.notes_after(5 if rank else 3, lambda: dist.barrier(own))
        again = Job(root, seed=7, process_group=own)
        assert again.checkpointer.resume() == (5 if rank else 3)
        assert again.weights() == job.weights()
        # The job's own groups are numbered as if ours did not exist.
        dist.barrier(dist.new_group())
        return again.checkpointer.report.saved_world_size

    assert run_ranks(3, job) == [1, 2, 2]


@pytest.mark.parametrize(
    "option",
    [
        {"every": 0},
        {"every": timedelta()},
        {"every": "30m"},
        {"keep": 0},
        {"keep_every": 1.5},
        {"deadline": 0},
        {"deadline": float("nan")},
        {"signals": [signal.SIGKILL]},
        {"signals": "SIGUSR1"},
        {"signals": None},
        {"signals": [1000]},
        {"on_commit": "upload"},
        {"on_commit": asyncio.sleep},
        {"process_group": [0, 1]},
    ],
)
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises(CheckpointError, match=f"^{next(iter(option))} must be a "):
        Checkpointer(tmp_path, torch.nn.Linear(1, 1), **option)


def test_ctrl_c_as_a_saves_thread_starts_leaves_its_snapshot_alone(tmp_path):
    def start_and_be_interrupted(thread):
        start(thread)
        threading.Thread.start = start
        raise KeyboardInterrupt

    def job(_):
        run = Job(tmp_path).train(1)
        expected = run.weights()
        before_each_write(lambda *_: time.sleep(0.3))
        threading.Thread.start = start_and_be_interrupted
        with pytest.raises(KeyboardInterrupt):
            run.checkpointer.save()
        run.train(1).checkpointer.save()
        run.checkpointer.wait()
        assert run.checkpointer.resume(at=1) == 1 and run.weights() == expected

    start = threading.Thread.start
    run_ranks(1, job)
