"""Choosing what to resume, which is never step 0 by mistake."""

import errno
import itertools
import multiprocessing
import os
import shutil
import time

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
from dcpfast._io.load import Load
from dcpfast._io.save import Save
from support import checkpoints
from support.checkpoints import assert_same, listing
from support.jobs import (
    Job,
    trained,
    wait_until,
)
from support.kernel import fail_calls, needs_linux
from support.ranks import DEADLINE, run_ranks, start_ranks
from support.runs import Case
from support.training import Net, weights
from support.warned import warns_only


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


@needs_linux
def test_an_io_error_never_leads_to_an_older_step(tmp_path):
    def job(rank):
        def failing(*arguments, **keywords):
            fail_calls(pread=errno.EIO)
            return read(*arguments, **keywords)

        read, Load.read = Load.read, failing
        with pytest.raises(CheckpointError, match=r"Input/output error.*step-000002") as raised:
            Job(tmp_path).checkpointer.resume()
        assert type(raised.value) is CheckpointError

    trained(tmp_path, 2, every=1)
    run_ranks(1, job)
    assert dcpfast.ls(tmp_path)["resume"] == "step-000002"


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


@pytest.mark.parametrize("name", ["step-1000", "step_1000", "STEP1000"])
def test_a_misspelled_step_is_never_a_fresh_start(tmp_path, name):
    job = Job(tmp_path / "unused").train(1)
    dcpfast.save(tmp_path / "run" / name, job.model, job.optimizer)
    with pytest.raises(CheckpointError, match=f"{name}.*rename it to step-001000"):
        Job(tmp_path / "run").checkpointer.resume()

    Job(tmp_path / "run", every=1).train(1).checkpointer.wait()
    with warns_only(f"{name}.*is not named as"):
        assert Job(tmp_path / "run").checkpointer.resume() == 1
    (tmp_path / "run" / name).rename(tmp_path / "run/step-001000")
    assert Job(tmp_path / "run").checkpointer.resume() == 1000


def test_a_root_that_is_a_checkpoint_is_never_a_fresh_start(tmp_path):
    Job(tmp_path, every=2).notes_after(3)
    assert len(listing(tmp_path)) == 2
    for name in listing(tmp_path):
        with pytest.raises(CheckpointError, match="is itself a checkpoint"):
            Job(tmp_path / name).checkpointer.resume()
    (tmp_path / "step-000002/.metadata").unlink()
    with pytest.raises(CheckpointError, match="is itself a checkpoint"):
        Job(tmp_path / "step-000002").checkpointer.resume()


def test_a_fresh_start_names_what_else_is_in_the_root(tmp_path):
    dcpfast.save(tmp_path / "pretrained", torch.nn.Linear(1, 1))
    (tmp_path / "logs").mkdir()
    (tmp_path / "step-000007").mkdir()
    (tmp_path / "step-000007/model.pt").touch()
    with warns_only('no Checkpointer named: "pretrained"$', 'only other files: "step-000007"'):
        assert Job(tmp_path).checkpointer.resume() == 0


@pytest.mark.filterwarnings("ignore:skipped.*never finished")
def test_resuming_beside_a_live_trainer_gives_a_recent_step_whole(tmp_path):
    def trainer(rank):
        model = torch.nn.Linear(256, 256)
        checkpointer = Checkpointer(tmp_path, model, every=1, keep=1, keep_every=10**6)
        checkpointer.save()
        for step in range(1, 10**6):
            model.weight.data.fill_(step)
            checkpointer.step()
            checkpointer.wait()
            committed.value = step
            time.sleep(0.01)

    committed, steps = multiprocessing.get_context("fork").RawValue("i"), set()
    with start_ranks(1, trainer):
        wait_until(lambda: committed.value)
        while len(steps) < 8:
            model, least = torch.nn.Linear(256, 256), committed.value
            steps.add(step := Checkpointer(tmp_path, model).resume())
            assert step >= least and (model.weight == step).all()


def test_a_checkpoint_that_is_deleted_during_its_load_is_no_damage(tmp_path, monkeypatch):
    trainer = Job(tmp_path, every=1, keep=1).train(1)
    trainer.checkpointer.wait()
    read, races = Load.read, iter(range(1))

    @torch.enable_grad()
    def racing(*arguments):
        if next(races, None) is not None:
            trainer.train(1).checkpointer.wait()
        return read(*arguments)

    monkeypatch.setattr(Load, "read", racing)
    evaluator = Job(tmp_path, seed=1)
    with warns_only():
        assert evaluator.checkpointer.resume() == 2
    assert evaluator.weights() == trainer.weights()
    races = itertools.count()
    monkeypatch.setattr("dcpfast.training.checkpointer.resuming._MAX_RACES", 0)
    with pytest.raises(CheckpointError, match="faster than they load"):
        evaluator.checkpointer.resume()
