"""`dcpfast.save` stores the gradients that no update has used, and no others."""

import gc
import subprocess
import sys

import dcpfast
import pytest
import torch
from dcpfast.training import hooks
from support.checkpoints import assert_same, stock_metadata
from support.optimizers import Combined, Lookahead, OverMasters, zero
from support.ranks import run_ranks
from support.training import FAMILIES, adamw, assert_same_weights, build, loss_of, weights
from support.warned import warns_only
from torch import nn


def train(model, optimizer, steps, period=1, save=lambda step: None, update=None):
    for step in steps:
        loss_of(model, step).backward()
        if is_due := (step + 1) % period == 0:
            (update or optimizer.step)()
        save(step + 1)
        if is_due:
            optimizer.zero_grad()


def check_each_resume(folder, kind, make, period, compiled=lambda step: step):
    model = build(kind)
    optimizer = make(model.parameters())

    def save(step):
        dcpfast.save(folder / str(step), model, optimizer)

    train(model, optimizer, range(4), period, save, compiled(optimizer.step))
    for step in (1, 2, 3):
        resumed = build(kind, seed=1)
        dcpfast.load(folder / str(step), resumed, again := make(resumed.parameters()))
        train(resumed, again, range(step, 4), period, update=compiled(again.step))
        assert_same_weights(resumed, weights(model), step)


def saved_gradients(path):
    return [key for key in stock_metadata(path).state_dict_metadata if ".gradients." in key]


@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.parametrize("make", [adamw, Combined, Lookahead])
def test_a_loop_may_save_before_zero_grad_and_while_it_accumulates(tmp_path, make, period):
    check_each_resume(tmp_path, "plain", make, period)
    assert not saved_gradients(tmp_path / "2")
    assert bool(saved_gradients(tmp_path / "3")) == (period == 2)


@pytest.mark.parametrize(("kind", "make"), [*((kind, adamw) for kind in FAMILIES), ("ddp", zero)])
def test_so_may_a_loop_under_a_wrapper(tmp_path, kind, make):
    run_ranks(2, lambda rank: check_each_resume(tmp_path, kind, make, period=2))


def test_a_compiled_update_is_seen(tmp_path):
    check_each_resume(
        tmp_path, "plain", adamw, 2, lambda step: torch.compile(step, backend="eager")
    )


def test_a_gradient_that_was_loaded_into_a_used_one_is_saved_again(tmp_path):
    optimizer = adamw((model := nn.Linear(2, 2)).parameters())
    model(torch.ones(2)).sum().backward()
    dcpfast.save(tmp_path / "first", model, optimizer)
    optimizer.step()
    dcpfast.load(tmp_path / "first", model, optimizer)
    dcpfast.save(tmp_path / "second", model, optimizer)
    assert len(saved_gradients(tmp_path / "second")) == 2


@pytest.fixture(autouse=True)
def no_checkpointer():
    """One that another test has dropped would still be listening."""
    if hooks.listeners:
        gc.collect()


class Plain(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad)


@pytest.mark.parametrize("is_in_a_graph", [True, False], ids=["one graph", "masters"])
def test_a_save_that_cannot_tell_is_refused(tmp_path, is_in_a_graph):
    def run_of():
        model = nn.Linear(2, 2).bfloat16()
        return model, (Plain if is_in_a_graph else OverMasters)(model.parameters())

    def backward():
        model(torch.ones(2).bfloat16()).sum().backward()

    model, optimizer = run_of()
    backward()
    if is_in_a_graph:
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    else:
        optimizer.step()
    with pytest.raises(dcpfast.CheckpointError, match="not known whether an update has used it"):
        dcpfast.save(tmp_path / "saved", model, optimizer)
    optimizer.zero_grad()
    dcpfast.save(tmp_path / "saved", model, optimizer)
    dcpfast.load(tmp_path / "saved", *(resumed := run_of()))
    assert_same([resumed[0].weight, resumed[0].bias.grad], [model.weight, None])

    with dcpfast.Checkpointer(tmp_path / "run", model, optimizer, every=1) as checkpointer:
        backward()
        optimizer.step()
        checkpointer.step()
        optimizer.zero_grad()
        backward()
        checkpointer.step()
    checkpointer.close()
    for step, gradient in ((1, None), (2, model.bias.grad)):
        dcpfast.load(tmp_path / "run" / f"step-00000{step}", *resumed)
        assert_same(resumed[0].bias.grad, gradient)


def muon(params):
    """It is torch's, and does not end the graph."""
    return torch.optim.Muon([next(params)]) if hasattr(torch.optim, "Muon") else pytest.skip()


@pytest.mark.parametrize("make", [Plain, adamw, muon])
def test_the_hooks_change_no_compiled_graph(monkeypatch, make):
    def graph_sizes():
        sizes, optimizer = [], make((model := nn.Linear(2, 2)).parameters())
        model(torch.ones(2)).sum().backward()

        def backend(graph, _):
            sizes.append(len(graph.graph.nodes))
            return graph.forward

        torch.compiler.reset()
        torch.compile(lambda: optimizer.step(), backend=backend)()
        return sizes

    with_hooks, module = graph_sizes(), sys.modules["torch.optim.optimizer"]
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(module, name, {})
    assert with_hooks == graph_sizes() != []


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_compiled_step_that_ends_its_graph_is_seen_to_use_the_gradients(kind, path):
    optimizer = kind((model := nn.Linear(2, 2)).parameters())
    model(torch.ones(2)).sum().backward()
    torch.compiler.reset()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    dcpfast.save(path, model, optimizer)
    dcpfast.load(path, model, optimizer)
    assert model.weight.grad is None or not model.weight.grad.any()


FIRST_SAVE = """
import sys
{}
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
import dcpfast
try:
    dcpfast.save(sys.argv[1], model, optimizer)
except dcpfast.CheckpointError as error:
    assert "before dcpfast was imported" in str(error)
    print("refused")
    optimizer.step()
    dcpfast.save(sys.argv[1], model, optimizer)
"""


@pytest.mark.parametrize(("first", "output"), [("import dcpfast", ""), ("", "refused\n")])
def test_the_first_save_of_a_program(path, first, output):
    command = [sys.executable, "-c", FIRST_SAVE.format(first), path]
    assert subprocess.check_output(command, text=True) == output
    assert not saved_gradients(path)


def test_a_parameter_that_has_been_frozen_since_gets_no_gradient(path):
    saved, resumed = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    saved(torch.ones(2)).sum().backward()
    saved.bias.requires_grad_(False)
    dcpfast.save(path, saved, adamw(saved.parameters()))
    with warns_only(r"gradients\.weight' was left unread.* frozen now"):
        dcpfast.load(path, resumed, adamw(resumed.parameters()))
    assert_same([resumed.weight.grad, resumed.bias.grad], [None, saved.bias.grad])
