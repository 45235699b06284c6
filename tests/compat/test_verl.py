"""What verl's own checkpoint manager wrote on two ranks is verified, and loads onto others."""

import shutil
from pathlib import Path

import dcpfast
import pytest
import torch
from support.checkpoints import assert_same, flip_bit
from support.ranks import run_ranks
from support.training import optimizer_state, weights, wrap
from support.warned import warns_only
from torch import nn

RUNS = Path(__file__).parents[1] / "corpus/verl-0.9"
EXPECTED = torch.load(RUNS / "expected.pt")


def blank_job():
    """The parameters are in the model's order, since the optimizer's state goes by number."""
    model = nn.Module()
    for name in EXPECTED["fsdp2"]:
        module = model
        for part in name.split(".")[:-1]:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.weight = nn.Parameter(torch.zeros_like(EXPECTED["fsdp2"][name]))
    return wrap(model, "fsdp2"), torch.optim.AdamW(model.parameters())


def test_a_run_under_fsdp2_resumes_with_its_optimizer():
    def job(rank):
        dcpfast.load(RUNS / "fsdp2", *(own := blank_job()))
        assert_same(weights(own[0]), EXPECTED["fsdp2"])
        assert_same(optimizer_state(*own), EXPECTED["optim"])

    run_ranks(3, job)


def test_under_fsdp1_the_weights_load_and_the_flat_optimizer_state_is_refused():
    def job(rank):
        model, optimizer = blank_job()
        with pytest.raises(dcpfast.CheckpointError, match=r"state is flat.*pass none to load"):
            dcpfast.load(RUNS / "fsdp1", model, optimizer)
        dcpfast.load(RUNS / "fsdp1", model)
        assert_same(weights(model), EXPECTED["fsdp1"])

    run_ranks(3, job)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("subject", ["model", "optim", "extra_state"])
def test_damage_to_any_ranks_file_is_found(tmp_path, wrapper, subject):
    root = shutil.copytree(RUNS / wrapper, tmp_path / "run")
    assert dcpfast.latest(root) == str(root / "global_step_1")
    file = root / f"global_step_1/actor/{subject}_world_size_2_rank_1.pt"
    flip_bit(file, 200)
    with warns_only(file.name):
        assert dcpfast.latest(root) is None
