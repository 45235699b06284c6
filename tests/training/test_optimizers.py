"""Parameter groups that have changed, and optimizers that are out of the ordinary."""

import copy

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError, ResumeWarning
from support import checkpoints
from support.checkpoints import assert_same
from support.training import (
    adamw,
    assert_same_weights,
    build,
    recipe_state,
    sgd,
    started,
    train,
    weights,
)
from torch.optim import lr_scheduler

SAVED = [(["first"], 0.01), (["blocks", "last"], 0.02), (["head"], 0.02)]


def grouped(groups, seed):
    model = build("plain", seed)
    optimizer = torch.optim.AdamW(
        {"params": [p for part in parts for p in getattr(model, part).parameters()], "lr": lr}
        for parts, lr in groups
    )
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


@pytest.mark.parametrize(
    "groups",
    [
        [["head"], ["first"], ["last", "blocks"]],
        [["head", "blocks", "last"], ["first"]],
        [["last"], ["first"], ["blocks"], ["head"]],
    ],
    ids=["reordered", "merged", "split"],
)
def test_groups_are_matched_by_their_parameters(path, groups):
    model, optimizer, scheduler = grouped(SAVED, 0)
    train(model, optimizer, range(2), scheduler.step)
    dcpfast.save(path, model, optimizer, state={"scheduler": scheduler})
    train(model, optimizer, range(2, 5), scheduler.step)

    resumed, optimizer, scheduler = grouped([(parts, 9.0) for parts in groups], 1)
    dcpfast.load(path, resumed, optimizer, state={"scheduler": scheduler})
    train(resumed, optimizer, range(2, 5), scheduler.step)
    assert_same_weights(resumed, weights(model))


def test_conflicting_settings_are_listed(path):
    dcpfast.save(path, *grouped(SAVED, 0)[:2])
    with pytest.raises(CheckpointError, match="group 0") as error:
        dcpfast.load(path, *started("plain"))
    assert "\n  lr: 0.01 for 'first.weight', 0.02 for 'blocks.0.up.weight'" in str(error.value)
    assert "\n  initial_lr: " in str(error.value)
    assert "betas" not in str(error.value)


def test_flattened_groups_have_no_order_for_a_scheduler_to_follow(path):
    model, optimizer, scheduler = grouped(SAVED, 0)
    checkpoints.save(recipe_state(model, optimizer, flat=True) | {"s": scheduler}, path)
    model, optimizer, scheduler = grouped(SAVED[::-1], 1)
    with pytest.warns(ResumeWarning, match=r"base_lrs.*reordered"):
        dcpfast.load(path, model, optimizer, state={"s": scheduler})


def test_initial_lr_reaches_a_scheduler_that_is_built_after_the_load(path):
    model, optimizer, scheduler = grouped(SAVED, 0)
    train(model, optimizer, range(2), scheduler.step)
    dcpfast.save(path, model, optimizer)
    model, resumed, _ = grouped(SAVED, 1)
    for group in resumed.param_groups:
        del group["initial_lr"]
    dcpfast.load(path, model, resumed)
    late = lr_scheduler.LambdaLR(resumed, lambda step: 0.9**step, last_epoch=1)
    assert late.get_last_lr() == scheduler.get_last_lr()


def test_a_parameter_that_the_saved_optimizer_lacked_starts_fresh(path):
    model = build("plain", frozen=True)
    optimizer = adamw(p for p in model.parameters() if p.requires_grad)
    train(model, optimizer, range(2))
    dcpfast.save(path, model, optimizer)
    optimizer.add_param_group({"params": model.blocks[0].requires_grad_().parameters()})
    train(model, optimizer, range(2, 4))

    resumed, optimizer = started("plain", seed=1, steps=1)
    report = dcpfast.load(path, resumed, optimizer)
    assert report.fresh == [f"blocks.0.{name}" for name, _ in model.blocks[0].named_parameters()]
    train(resumed, optimizer, range(2, 4))
    assert_same_weights(resumed, weights(model))


def test_state_that_no_optimizer_can_take_gives_a_warning(path):
    dcpfast.save(path, *started("plain", steps=1))
    model = build("plain")
    with pytest.warns(ResumeWarning, match=r"first\.weight.*left unread"):
        dcpfast.load(path, model, adamw(model.head.parameters()))


def test_state_whose_group_was_lost_is_still_loaded(path):
    model, optimizer = started("plain", steps=1)
    state = recipe_state(model, optimizer)
    state["optim"]["param_groups"][0]["params"].remove("head.bias")
    checkpoints.save(state, path)
    resumed = adamw(model.parameters())
    with pytest.warns(ResumeWarning, match=r"'head\.bias' has optimizer state but is in no"):
        dcpfast.load(path, model, resumed)
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_several_optimizers_of_different_kinds(path):
    def pair(seed):
        model = build("plain", seed)
        rest = [p for name, p in model.named_parameters() if "blocks" not in name]
        return model, [sgd(model.blocks.parameters()), adamw(rest)]

    model, (first, second) = pair(0)
    train(model, first, range(2), lambda: (second.step(), second.zero_grad()))
    dcpfast.save(path, model, [first, second])
    resumed, optimizers = pair(1)
    dcpfast.load(path, resumed, optimizers[::-1])
    for found, expected in zip(optimizers, (first, second), strict=True):
        assert_same(found.state_dict(), expected.state_dict())

    with pytest.raises(CheckpointError, match="two optimizers train 'blocks"):
        dcpfast.save(path, model, [first, adamw(model.parameters())])
    with pytest.raises(CheckpointError, match=r"another kind of optimizer than AdamW.*betas"):
        dcpfast.load(path, model, adamw(model.blocks.parameters()))
    train(model, other := adamw(model.blocks.parameters()), [2])
    before = copy.deepcopy(other.state_dict())
    with pytest.warns(ResumeWarning, match="left unread"):
        assert dcpfast.load(path, model, other, strict=False).mismatched
    assert_same(other.state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
def test_sparse_state(path):
    def run(seed):
        torch.manual_seed(seed)
        model = torch.nn.Embedding(5, 2, sparse=True)
        return model, sgd(model.parameters())

    def step(model, optimizer, row):
        model(torch.tensor([row, 1])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    saved, resumed, state = run(0), run(1), {"graph": torch.zeros(2, 2)}
    step(*saved, 0)
    dcpfast.save(path, *saved, state={"graph": torch.eye(2).to_sparse()})
    dcpfast.load(path, *resumed, state=state)
    step(*saved, 3), step(*resumed, 3)
    assert_same(resumed[0].weight, saved[0].weight)
    assert state["graph"].is_sparse and state["graph"].to_dense().equal(torch.eye(2))


class Tallying(torch.optim.SGD):
    tally = 0

    def state_dict(self):
        return super().state_dict() | {"tally": self.tally}

    def load_state_dict(self, state):
        self.tally = state.pop("tally")
        super().load_state_dict(state)


def test_an_optimizer_with_a_state_dict_of_its_own(path, tmp_path):
    def make(parameters):
        return Tallying(parameters, lr=torch.tensor(0.01), momentum=0.5)

    model, optimizer = started("plain", make, steps=2)
    optimizer.tally = 7
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "f.pt")
    run = started("plain", make, seed=1)
    dcpfast.load(tmp_path / "f.pt", *run)
    assert_same(run[1].state_dict(), optimizer.state_dict())

    optimizer.state["global"] = {"norm": torch.ones(2)}
    dcpfast.save(path, model, optimizer)
    run = started("plain", make, seed=1)
    dcpfast.load(path, *run)
    assert_same(run[1].state_dict(), optimizer.state_dict())


def test_state_follows_the_dtype_of_its_parameter(path):
    model, optimizer = started("plain", steps=1)
    dcpfast.save(path, model, optimizer)
    wider = build("plain").double()
    resumed = adamw(wider.parameters())
    dcpfast.load(path, wider, resumed)
    saved = optimizer.state[model.head.bias]
    expected = {name: t if name == "step" else t.double() for name, t in saved.items()}
    assert_same(resumed.state[wider.head.bias], expected)


def test_an_optimizer_keyed_by_index_must_line_up(tmp_path):
    model, optimizer = started("plain", steps=1)
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "f.pt")
    with pytest.raises(CheckpointError, match=r"no parameter names.*\[14\].*\[2\]"):
        dcpfast.load(tmp_path / "f.pt", model, adamw(model.head.parameters()))
    backwards = [*model.parameters()][::-1]
    with pytest.raises(CheckpointError, match=r"by its position it is the state of 'head\.bias'"):
        dcpfast.load(tmp_path / "f.pt", model, adamw(backwards))

    named = adamw(model.named_parameters())
    train(model, named, [1])
    torch.save({"model": model.state_dict(), "optim": named.state_dict()}, tmp_path / "f.pt")
    resumed = adamw(backwards)
    dcpfast.load(tmp_path / "f.pt", model, resumed)
    for parameter in backwards:
        assert_same(resumed.state[parameter], named.state[parameter])
