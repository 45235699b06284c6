"""The optimizers of heavyball and pytorch_optimizer go on bit for bit."""

import dcpfast
import heavyball
import pytest
import pytorch_optimizer
import torch
from support.checkpoints import assert_same
from support.warned import warns_only
from torch import nn

heavyball.utils.compile_mode = None
OF_HEAVYBALL = ["AdamW", "Muon", "SOAP", "PSGDKron", "LaProp", "SFAdamW"]
# The first five keep column-major matrices, and the rest state that is no parameter's.
OF_PYTORCH_OPTIMIZER = ["soap", "splus", "klshampoo", "klsoap", "lorarite", "madgrad", "prodigy"]
MAKERS = {f"heavyball.{name}": getattr(heavyball, name) for name in OF_HEAVYBALL}
MAKERS |= {name: pytorch_optimizer.load_optimizer(name) for name in OF_PYTORCH_OPTIMIZER}


def run_of(make, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, make(model.parameters())


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_each_resumes_exactly(path, name, has_stepped):
    resumed = run_of(MAKERS[name], 1)
    train(*resumed, int(has_stepped))
    train(*(run := run_of(MAKERS[name], 0)), 4)
    dcpfast.save(path, *run)
    train(*run, 12)
    with warns_only():
        dcpfast.load(path, *resumed)
    train(*resumed, 12)
    assert_same(resumed[0].state_dict(), run[0].state_dict())


def test_heavyballs_own_state_dict_loads_from_a_file(tmp_path):
    train(*(run := run_of(heavyball.AdamW, 0)), 4)
    torch.save({"model": run[0].state_dict(), "optim": run[1].state_dict()}, tmp_path / "run.pt")
    dcpfast.load(tmp_path / "run.pt", *(resumed := run_of(heavyball.AdamW, 1)))
    for model, optimizer in (run, resumed):
        torch.manual_seed(2)
        train(model, optimizer, 4)
    assert_same(resumed[0].state_dict(), run[0].state_dict())
