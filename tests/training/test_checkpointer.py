"""Background saves, choosing what to resume, and retention."""

import atexit
import gc
import os
import shutil
import threading

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import (
    Checkpointer,
    CheckpointError,
    CorruptCheckpoint,
    IncompleteCheckpoint,
    ResumeWarning,
)
from dcpfast._io.save import Save
from dcpfast._tensors.kinds import local_tensors
from dcpfast.training._save import writing
from dcpfast.training._save.contents import FlatState
from support import checkpoints
from support.checkpoints import assert_same, listing
from support.ranks import DEADLINE, run_ranks, start_ranks
from support.runs import STEPS, Case
from support.training import FAMILIES, Net, weights


def trained(root, until, kind="plain", **options):
    run = Case(kind)
    with run.call(Checkpointer, root, **options) as checkpointer:
        checkpointer.resume()
        run.run(until, checkpointer.step)
    return run


def steps_in(root):
    return [int(name.split("-")[1]) for name in listing(root) if name.startswith("step-")]


def before_each_write(action):
    """For a forked rank, since it is not undone."""
    write = Save.write

    def patched(save, rank, token, writes, fetch):
        action(save, writes)
        return write(save, rank, token, writes, fetch)

    Save.write = patched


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
            assert checkpointer.resume() == checkpointer.report.step == 3
            results[kind] = weights(run.run(STEPS).model)
        return results

    expected = run_ranks(2, saving)
    for rank, found in enumerate(run_ranks(2, resuming)):
        assert_same(found, expected[rank])


def test_the_host_buffers_are_used_again(tmp_path):
    def job(rank):
        addresses = []

        def note_addresses(*arguments):
            state = FlatState(*arguments)
            tensors = filter(torch.is_tensor, state.values.values())
            addresses.append({t.data_ptr() for v in tensors for t in local_tensors(v)})
            return state

        writing.FlatState = note_addresses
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
        checkpointer.save()
        with pytest.raises(CheckpointError, match="step count differs between ranks"):
            checkpointer.wait()
        return run.state["step"]

    assert len(set(run_ranks(2, job))) == 1


def test_ranks_agree_to_skip_what_only_one_finds_damaged(tmp_path):
    def job(rank):
        expected = weights(trained(tmp_path, 4, "fsdp2", every=1).model)
        if rank == 0:
            (tmp_path / "step-000004/.metadata").unlink()
            checkpoints.damage(tmp_path / "step-000003", "dcpfast.ranks.1.rng")
            next(tmp_path.glob("step-000002/__1_*.distcp")).unlink()
        dist.barrier()
        run = Case("fsdp2", seed=1)
        checkpointer = run.call(Checkpointer, tmp_path, every=1, keep=2)
        with pytest.warns(ResumeWarning, match="skipped") as caught:
            assert checkpointer.resume() == 1
        assert sum(w.category is ResumeWarning for w in caught) == 3
        assert "step-000003: on rank 1" in str(checkpointer.report)
        assert_same(weights(run.run(4).model), expected)

    run_ranks(2, job)


def test_no_checkpoint_that_loads_is_never_a_fresh_start(tmp_path):
    trained(tmp_path, 2, every=1)
    with pytest.raises(CheckpointError, match=r"Call resume\(\) first"):
        Case("plain").call(Checkpointer, tmp_path).step()
    with pytest.raises(CheckpointError, match=r"step-000002: the checkpoint does not fit"):
        Checkpointer(tmp_path, Net(expert=True)).resume()

    checkpoints.flip_bit(tmp_path / "step-000002/.metadata", 100)
    (tmp_path / "step-000001/.metadata").unlink()
    checkpointer = Case("plain").call(Checkpointer, tmp_path)
    with pytest.warns(ResumeWarning), pytest.raises(CorruptCheckpoint, match="none of its"):
        checkpointer.resume()
    shutil.rmtree(tmp_path / "step-000002")
    with pytest.warns(ResumeWarning), pytest.raises(IncompleteCheckpoint, match="none of its"):
        checkpointer.resume()


def test_what_cannot_be_reached_is_never_a_fresh_start(tmp_path):
    (tmp_path / "root").mkdir()
    for link in ("root/step-000001", "linked root"):
        (tmp_path / link).symlink_to(tmp_path / "not mounted")
        with pytest.raises(CheckpointError, match="FileNotFoundError"):
            trained(tmp_path / link.partition("/")[0], 1)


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


def test_a_first_save_that_was_killed_is_no_checkpoint(tmp_path):
    def killed(rank):
        Save.commit = lambda *_: os._exit(1)
        trained(tmp_path, 2, every=2)

    with start_ranks(1, killed) as job:
        job.processes[0].join(DEADLINE)
    assert list(tmp_path.glob("step-000002/*.distcp"))
    with pytest.warns(ResumeWarning, match="never finished"):
        trained(tmp_path, 3, every=3, keep=1)
    assert listing(tmp_path) == ["step-000003"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 2}, [6, 7]),
        ({"keep": 2, "keep_every": 2}, [2, 4, 6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
    ],
)
def test_retention(tmp_path, options, kept):
    trained(tmp_path, 3, every=1, **options)
    trained(tmp_path, 7, every=1, **options)
    assert steps_in(tmp_path) == kept


def test_retention_deletes_only_what_is_ours(tmp_path):
    root, run = tmp_path / "root", trained(tmp_path / "root", 4, every=1)
    (root / "step-000001").rename(tmp_path / "archive")
    (root / "step-000001").symlink_to(tmp_path / "archive")
    run.call(dcpfast.save, root / "step-000002")
    (root / "step-000003/notes.txt").write_text("mine")
    shutil.copytree(root / "step-000004", root / "best")
    trained(root, 5, every=1, keep=1)
    assert steps_in(root) == [1, 2, 3, 5]
    assert listing(root / "step-000003") == ["notes.txt"]
    for name in ("step-000001", "step-000002", "best"):
        run.call(dcpfast.load, root / name)


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    trained(tmp_path, 2, every=1)
    checkpoints.damage(tmp_path / "step-000002", "dcpfast.ranks.0.rng")
    with pytest.warns(ResumeWarning):
        trained(tmp_path, 3, every=3, keep=2)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_rescue_goes_once_enough_checkpoints_are_newer(tmp_path):
    run = Case("plain")
    with pytest.raises(MemoryError), run.call(Checkpointer, tmp_path) as checkpointer:
        run.run(1, checkpointer.step)
        raise MemoryError
    trained(tmp_path, 2, every=1, keep=2)
    assert [name[:13] for name in listing(tmp_path)] == ["rescue-000001", "step-000002"]
    trained(tmp_path, 3, every=1, keep=2)
    assert listing(tmp_path) == ["step-000002", "step-000003"]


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


@pytest.mark.parametrize(
    "option", [{"every": 0}, {"keep": 0}, {"keep_every": 1.5}, {"deadline": 0}]
)
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises(CheckpointError, match=f"{next(iter(option))} must be a positive"):
        Checkpointer(tmp_path, torch.nn.Linear(1, 1), **option)
