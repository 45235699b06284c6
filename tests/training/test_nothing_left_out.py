"""Each saved key ends up in the live object, in a warning or in an error."""

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import CheckpointError
from support import checkpoints
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.runs import Loader
from support.training import adamw, build, mesh, started, train
from support.warned import warns_only
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard


def test_entries_that_the_run_added_come_back(path):
    saved = {"step": 3, "best": {"loss": 0.5, "at": torch.ones(2)}, "sampler": Loader(7)}
    dcpfast.save(path, nn.Identity(), state=saved, per_rank={"seen": [1, 2]})
    state, per_rank = {"step": 0}, {}
    with warns_only("saved, but not asked for: 'sampler'"):
        dcpfast.load(path, nn.Identity(), state=state, per_rank=per_rank)
    assert_same(state, {"step": 3, "best": saved["best"]})
    assert per_rank == {"seen": [1, 2]}


def test_a_part_that_was_not_passed_needs_no_warning(path):
    dcpfast.save(path, *started("plain", steps=1), state={"step": 1}, per_rank={"seen": 2})
    with warns_only():
        dcpfast.load(path, build("plain"))


def lazy_mean(value):
    model = nn.Linear(2, 2)
    model.register_buffer("mean", value)
    return model


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_is_none_until_the_first_batch(path, strict):
    dcpfast.save(path, lazy_mean(torch.arange(3.0)))
    with warns_only():
        dcpfast.load(path, model := lazy_mean(None), strict=strict)
    assert_same(model.mean, torch.arange(3.0))
    dcpfast.save(path, lazy_mean(None))
    dcpfast.load(path, model, strict=strict)
    assert model.mean is None


class Stamped(nn.Linear):
    """Its state dict has a key that nothing loads."""

    def __init__(self, stamp):
        super().__init__(2, 2)
        self.stamp = stamp

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}stamp"] = torch.tensor(self.stamp)


def test_a_key_that_load_state_dict_does_not_take(path):
    dcpfast.save(path, Stamped(1))
    with warns_only():
        dcpfast.load(path, Stamped(1))
    with pytest.raises(CheckpointError, match=r"'model\.stamp'.* does not take it"):
        dcpfast.load(path, Stamped(2))
    with warns_only(r"'model\.stamp'.* does not take it"):
        dcpfast.load(path, Stamped(2), strict=False)


def with_hook(hook):
    model = nn.ModuleDict({"fused": nn.Linear(2, 4, bias=False)})
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: hook(state))
    return model


def test_a_load_hook_renames_a_key_and_the_optimizers_state_follows(path):
    old = nn.ModuleDict({"old": nn.Linear(2, 4, bias=False)})
    old["old"](torch.ones(2)).sum().backward()
    (optimizer := adamw(old.parameters())).step()
    dcpfast.save(path, old, optimizer)
    model = with_hook(
        lambda it: "old.weight" in it and it.update({"fused.weight": it.pop("old.weight")})
    )
    with warns_only():
        report = dcpfast.load(path, model, resumed := adamw(model.parameters()))
    assert report.renamed == {"fused.weight": "old.weight"}
    assert_same(model["fused"].weight, old["old"].weight)
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_load_hook_computes_a_weight_from_two(path):
    def fuse(state):
        if "q.weight" in state:
            state["fused.weight"] = torch.cat([state.pop("q.weight"), state.pop("k.weight")])

    dcpfast.save(path, old := nn.ModuleDict({n: nn.Linear(2, 2, bias=False) for n in "qk"}))
    with warns_only():
        dcpfast.load(path, model := with_hook(fuse))
    assert_same(model["fused"].weight, torch.cat([old["q"].weight, old["k"].weight]))


def test_a_key_that_a_load_hook_drops_gives_a_warning(path):
    old = with_hook(lambda state: None)
    old.register_buffer("mask", torch.ones(2))
    dcpfast.save(path, old)
    with warns_only("load hooks dropped 'mask'"):
        dcpfast.load(path, model := with_hook(lambda state: state.pop("mask", None)))
    assert_same(model["fused"].weight, old["fused"].weight)


def renumber(state):
    if "0.weight" in state and "3.weight" not in state:
        for n in (2, 1):
            state[f"{n + 1}.weight"] = state.pop(f"{n}.weight")
        state["1.weight"] = torch.eye(2)


def edit_in_place(state):
    if "3.weight" not in state:
        state["3.weight"] = state.pop("2.weight")
        state["3.weight"].data[0] = 7
        state["2.weight"] = state["1.weight"]


def scale_by_a_value(state):
    if "3.weight" not in state:
        state["0.weight"] = state["0.weight"] * state["1.weight"][0, 0].item()
        state["3.weight"] = state["2.weight"].t()


def convert_whatever_comes(state):
    state["0.weight"] = state["0.weight"] + 1
    state.setdefault("3.weight", state["0.weight"])


def layers(count, hook=None):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(count)))
    if hook is not None:
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: hook(state))
    return model


@pytest.mark.parametrize(
    "hook", [renumber, edit_in_place, scale_by_a_value, convert_whatever_comes]
)
def test_load_hooks_give_what_they_give_under_torch(path, hook):
    dcpfast.save(path, saved := layers(3))
    with warns_only():
        dcpfast.load(path, model := layers(4, hook))
    (expected := layers(4, hook)).load_state_dict(saved.state_dict())
    assert_same(model.state_dict(), expected.state_dict())


def test_a_key_that_a_hook_has_moved_is_missing_under_its_old_name(path):
    def move(state):
        if "2.weight" not in state:
            state["2.weight"] = state.pop("1.weight")

    dcpfast.save(path, layers(2))
    with pytest.raises(CheckpointError, match=r"missing: model\.1\.weight"):
        dcpfast.load(path, layers(3, move))


class Centered(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] - 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("save", [dcpfast.save, lambda to, it: torch.save(it.state_dict(), to)])
@pytest.mark.parametrize(("kind", "shift"), [(nn.Linear, 1), (Centered, 0)])
def test_a_module_converts_what_an_older_version_of_it_saved(path, save, kind, shift):
    save(path, saved := nn.Sequential(kind(2, 2)))
    with warns_only():
        dcpfast.load(path, model := nn.Sequential(Centered(2, 2)))
    assert_same(model[0].bias, saved[0].bias - shift)


def test_a_module_in_state_gets_its_unset_buffers_and_is_checked_for_unfilled_ones(path):
    dcpfast.save(path, nn.Identity(), state={"a": lazy_mean(torch.ones(3)), "b": rotary()})
    state = {"a": lazy_mean(None), "b": rotary()}
    state["b"].frequencies.data.zero_()
    with warns_only("the buffers 'b.frequencies' are not persistent"):
        dcpfast.load(path, nn.Identity(), state=state)
    assert_same(state["a"].mean, torch.ones(3))


class Terse(nn.Linear):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


def test_overrides_that_take_no_options(path):
    dcpfast.save(path, saved := Terse(2, 2))
    with warns_only():
        dcpfast.load(path, model := Terse(2, 2))
    assert_same(model.state_dict(), saved.state_dict())


def rotary():
    model = nn.Linear(4, 4)
    model.register_buffer("frequencies", 1 / 100 ** (torch.arange(8) / 8), persistent=False)
    return model


@pytest.mark.parametrize(
    "save", [dcpfast.save, lambda to, it: checkpoints.save(it.state_dict(), to)]
)
def test_buffers_that_to_empty_left_unfilled_are_named(path, save):
    save(path, rotary())
    with torch.device("meta"):
        model = rotary()
    # As fresh memory is, without counting as a write.
    model.to_empty(device="cpu").frequencies.data.zero_()
    with warns_only("the buffers 'frequencies' are not persistent"):
        dcpfast.load(path, model)
    with warns_only():
        dcpfast.load(path, rotary())


def test_a_lenient_load_of_nothing_warns(path):
    dcpfast.save(path, nn.Linear(2, 2))
    with warns_only("no weight was loaded at all"):
        dcpfast.load(path, nn.Sequential(nn.Linear(2, 2)), strict=False)


def test_a_lenient_load_warns_only_of_saved_keys(path):
    dcpfast.save(path, nn.Linear(2, 2, bias=False))
    with warns_only():
        assert dcpfast.load(path, nn.Linear(2, 2), strict=False).missing == ["model.bias"]
    dcpfast.save(path, nn.Linear(2, 2))
    with warns_only(r"left unread: 1 unexpected \('model.bias'\)"):
        dcpfast.load(path, nn.Linear(2, 2, bias=False), strict=False)


def test_replicas_that_were_trained_apart_are_kept_by_rank(path):
    def job(rank):
        run = started("plain", steps=1)
        with warns_only("ranks hold different values for 'first.weight'"):
            dcpfast.save(path, *run)
        with warns_only():
            dcpfast.load(path, *(resumed := started("plain", seed=1)))
        for found, expected in zip(resumed, run, strict=True):
            assert_same(found.state_dict(), expected.state_dict())
        return [it.state_dict() for it in run]

    first, second = run_ranks(2, job)
    assert not torch.equal(first[0]["first.weight"], second[0]["first.weight"])
    with warns_only("was saved by rank, and the world size has changed"):
        dcpfast.load(path, *(alone := started("plain", seed=1)))
    for found, expected in zip(alone, first, strict=True):
        assert_same(found.state_dict(), expected)


def test_moments_that_differ_under_equal_weights_are_kept_by_rank(path):
    def job(rank):
        model, optimizer = started("plain", steps=1)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data)
        with warns_only("ranks hold different values"):
            dcpfast.save(path, model, optimizer)
        dcpfast.load(path, *(resumed := started("plain", seed=1)))
        assert_same(resumed[1].state_dict(), optimizer.state_dict())

    run_ranks(2, job)


def test_replicas_of_a_shard_that_differ_are_kept_by_rank(path):
    def model_of(value):
        model, both = nn.Module(), mesh(2, 2, names=("replicate", "shard"))
        local = torch.full((2, 3), value)
        model.weight = nn.Parameter(DTensor.from_local(local, both, [Replicate(), Shard(0)]))
        return model

    def job(rank):
        with warns_only("ranks hold different values for 'weight'"):
            dcpfast.save(path, model_of(1 + rank / 64))
        dcpfast.load(path, model := model_of(0.0))
        assert_same(model.weight.to_local(), torch.full((2, 3), 1 + rank / 64))

    run_ranks(4, job)


def test_equal_replicas_are_saved_once(path):
    def job(rank):
        model, optimizer = started("ddp")
        train(model, optimizer, range(2))
        with warns_only():
            dcpfast.save(path, model, optimizer)

    run_ranks(2, job)
    keys = checkpoints.stock_metadata(path).state_dict_metadata
    assert {key.split(".")[3] for key in keys if key.startswith("dcpfast.ranks.")} == {"rng"}
