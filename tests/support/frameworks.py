"""What every framework is put through: save, resume, resume on more ranks, and damage."""

import copy
import logging
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import dcpfast
import dcpfast.integrations.patching
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from .checkpoints import assert_same, damage, stock_metadata
from .ranks import run_ranks

SAVED_AT, LAST = 2, 4
MANUAL = Path(__file__).parents[2] / "docs" / "frameworks.md"


class Run(NamedTuple):
    """One rank's account of a run."""

    states: dict
    """The whole state, by the number of steps done."""
    saves: list
    loads: list
    failures: list


def sample(heading):
    """The code that the manual gives under a heading."""
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]


def network():
    return nn.Sequential(nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 40), nn.Linear(40, 2))


def examples():
    return torch.randn(48, 32, generator=torch.Generator().manual_seed(7))


def whole_state(model, optimizer):
    """Unsharded. Not of a fresh optimizer, which torch would step."""
    if not optimizer.state:
        return None
    options = StateDictOptions(full_state_dict=True)
    weights, moments = get_state_dict(model, optimizer, options=options)
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    return copy.deepcopy({"weights": dict(weights), "moments": moments["state"], "rates": rates})


def launch(world_size, train, *args, patched=True):
    """Run `train(states, *args)` on each rank, as a launcher would."""
    return run_ranks(world_size, _rank, world_size, train, args, patched)


def _rank(rank, world_size, train, args, patched):
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)))
    os.environ.update(NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    run = Run({}, [], [], [])

    def note(record):
        if record.msg.startswith("saved to"):
            run.saves.append(Path(record.args[0]))
        elif record.msg.startswith("loaded from"):
            run.loads.append((Path(record.args[0]), record.args[1].verified))
        return True

    logging.getLogger("dcpfast").setLevel(logging.INFO)
    logging.getLogger("dcpfast").addFilter(note)
    if patched:
        exec(sample("The patch"), {})
    try:
        train(run.states, *args)
    except dcp.CheckpointException as wrapper:
        run.failures.extend(error for error, _ in wrapper.failures.values())
    return run


def is_ours(checkpoint):
    return (checkpoint / ".metadata").read_bytes()[-12:-4] == b"DCPFAST\0"


def dcp_folders(root):
    return sorted(file.parent for file in root.rglob(".metadata"))


def assert_resumed(runs, original, steps, verified="checkpoint"):
    for run in runs:
        assert not run.failures
        assert {level for _, level in run.loads} == {verified}
        assert sorted(run.states) == list(range(SAVED_AT, LAST + 1))
        for step in steps:
            assert original[step]["moments"]
            assert_same(run.states[step], original[step], f"step {step}")


class Resumes:
    """A subclass gives a fixture `train`, and the name of the `checkpoint` of step `SAVED_AT`.

    `train(states, folder, resume)` trains to step `LAST`, from other weights if it is to resume. It
    notes the whole state after the load and after each step.
    """

    patched = True
    logs_saves = True

    @pytest.fixture(scope="class")
    @classmethod
    def original(cls, train, tmp_path_factory):
        folder = tmp_path_factory.mktemp("original")
        return folder, launch(2, train, folder, None, patched=cls.patched)

    @pytest.fixture
    def saved(self, original, tmp_path):
        return shutil.copytree(original[0], tmp_path / "saved", symlinks=True) / self.checkpoint

    def resume(self, world_size, train, saved):
        return launch(
            world_size, train, saved.parent.with_name("next"), saved, patched=self.patched
        )

    def test_it_saves_through_our_writer(self, original):
        folder, runs = original
        checkpoints = dcp_folders(folder)
        assert dcp_folders(folder / self.checkpoint)
        assert all(map(is_ours, checkpoints))
        for run in runs:
            assert not run.failures
            assert sorted(set(run.saves)) == checkpoints or not self.logs_saves

    def test_it_resumes_exactly(self, train, original, saved):
        runs = self.resume(2, train, saved)
        assert_resumed(runs, original[1][0].states, range(SAVED_AT, LAST + 1))
        assert all(sorted({path for path, _ in run.loads}) == dcp_folders(saved) for run in runs)

    def test_it_resumes_on_three_ranks(self, train, original, saved):
        assert_resumed(self.resume(3, train, saved), original[1][0].states, [SAVED_AT])

    @pytest.mark.parametrize("ending", ["weight", "exp_avg"])
    def test_a_flipped_bit_is_reported(self, train, saved, ending):
        _, key, checkpoint = max(
            (entry.size.numel(), key, checkpoint)
            for checkpoint in dcp_folders(saved)
            for key, entry in stock_metadata(checkpoint).state_dict_metadata.items()
            if key.endswith(ending)
        )
        damage(checkpoint, key)
        for run in self.resume(2, train, saved):
            assert {(type(e), e.key) for e in run.failures} == {(dcpfast.CorruptCheckpoint, key)}
            assert not run.states
