"""`dcpfast.load` of a run's root takes its newest checkpoint."""

import dcpfast
import pytest
import torch
from dcpfast import Checkpointer, IncompleteCheckpoint, ResumeWarning
from support.checkpoints import damage
from support.commands import snapshot
from support.ranks import run_ranks
from torch import nn


def run_to(root, steps):
    model = nn.ModuleDict({"old": nn.Linear(40, 40)})
    with Checkpointer(root, model, every=1) as checkpointer:
        for step in range(1, steps + 1):
            nn.init.constant_(model.old.weight, step)
            checkpointer.step()


def loaded(root):
    with torch.device("meta"):
        model = nn.ModuleDict({"new": nn.Linear(40, 40)})
    report = dcpfast.load(root, model, rename={"model.old.": "model.new."})
    return report.step, model.new.weight[0, 0].item()


def test_every_rank_gets_the_newest_and_the_root_is_not_changed(path):
    run_to(path, 3)
    before = snapshot(path)
    assert run_ranks(2, lambda rank: loaded(path)) == [(3, 3.0)] * 2
    assert snapshot(path) == before


def test_a_damaged_one_is_passed_over_with_a_warning(path):
    run_to(path, 3)
    damage(path / "step-000003", "model.old.weight")
    with pytest.warns(ResumeWarning, match="skipped .*step-000003"):
        assert loaded(path) == (2, 2.0)


def test_a_root_may_be_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_to("run", 2)
    assert loaded("run") == (2, 2.0)


def test_a_checkpoint_that_lacks_a_file_is_not_taken_for_a_root(path):
    run_to(path, 1)
    dcpfast.save(path, nn.ModuleDict({"old": nn.Linear(40, 40)}))
    next(path.glob("*.distcp")).unlink()
    with pytest.raises(IncompleteCheckpoint, match="missing"):
        loaded(path)
