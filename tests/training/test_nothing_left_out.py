"""Each saved key ends up in the live object, in a warning or in an error."""

import copy

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError
from support import checkpoints
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.runs import Loader
from support.training import adamw, build, started
from support.warned import warns_only
from torch import nn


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


def test_a_buffer_that_was_none_and_is_set_now_is_missing(path):
    dcpfast.save(path, lazy_mean(None))
    report = dcpfast.load(path, model := lazy_mean(torch.ones(2)), strict=False)
    assert report.missing == ["model.mean"] and model.mean.tolist() == [1, 1]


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


def test_versions_are_those_of_the_modules_that_were_saved(path):
    """Not guessed for another stage's modules, or for those under another prefix."""

    def stage(n):
        torch.manual_seed(n)
        return nn.ModuleDict({f"layer{n}": Centered(2, 2)})

    run_ranks(2, lambda rank: dcpfast.save(path, stage(rank)))
    dcpfast.load(path, both := [stage(0), stage(1)])
    dcpfast.load(path, part := Centered(2, 2), model_key="model.layer1")
    for found in (both[1]["layer1"], part):
        assert_same(found.state_dict(), stage(1)["layer1"].state_dict())


class Grown(nn.Module):
    """Its hook uses its own tensors, and sets things that no state dict has."""

    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Parameter(torch.rand(3, 2)), nn.Parameter(torch.rand(2))
        self.child = nn.Identity()
        self.register_buffer("floor", torch.zeros(()), persistent=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        if "gamma" in state:
            grown = self.table.detach().clone()
            grown[:2] = state["table"].to(self.table.device)
            self.gain.data.copy_(state.pop("gamma"))
            self.floor = state.pop("floor").clone()
            self.child.floor = float(self.floor)
            state.update(table=grown, gain=self.gain)
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_hook_may_use_and_set_its_modules_own_things(path):
    saved = {"table": torch.rand(2, 2), "gamma": torch.rand(2), "floor": torch.tensor(7.0)}
    checkpoints.save({"model": saved}, path)
    expected = copy.deepcopy(model := Grown())
    expected.load_state_dict(saved)
    with warns_only():
        dcpfast.load(path, model)
    assert_same(model.state_dict(), expected.state_dict())
    assert model.floor == model.child.floor == 7


def test_asking_the_hooks_leaves_a_recurrent_layer_whole(path):
    def model_of(outputs):
        return nn.ModuleList([nn.LSTM(2, 2), nn.BatchNorm1d(2), nn.Linear(2, outputs)])

    dcpfast.save(path, saved := model_of(1))
    with warns_only("2 mismatched"):
        dcpfast.load(path, model := model_of(3), strict=False)
    assert_same(model[0](torch.ones(1, 2))[0], saved[0](torch.ones(1, 2))[0])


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


def test_buffers_that_to_empty_left_unfilled_are_named(path):
    dcpfast.save(path, rotary())
    with torch.device("meta"):
        model = rotary()
    model.to_empty(device="cpu").frequencies.data.zero_()
    with warns_only("the buffers 'frequencies' are not persistent"):
        dcpfast.load(path, model)
    model.frequencies = rotary().frequencies
    assert dcpfast.load(path, model).notes == []


def test_one_changed_element_of_a_buffer_that_is_not_persistent_shows(path):
    def masked():
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(64, 64).tril(), persistent=False)
        return model

    dcpfast.save(path, masked())
    (model := masked()).mask[17, 40] = 1
    with warns_only("the buffers 'mask' are not persistent"):
        dcpfast.load(path, model)


@pytest.mark.parametrize("raw", [0, torch.nan, 1e-41])
def test_raw_memory_shows_where_the_checkpoint_has_no_digest_to_compare(tmp_path, raw):
    checkpoints.save(rotary().state_dict(), tmp_path / "foreign")
    dcpfast.save(tmp_path / "renamed", rotary())
    for source, rename in {"foreign": {"": "0."}, "renamed": {"model.": "model.0."}}.items():
        with torch.device("meta"):
            model = nn.Sequential(rotary(), nn.Linear(4, 4, bias=False))
        # Through `data`, as what was in the memory before, this does not count as a write.
        for tensor in (model.to_empty(device="cpu")[0].frequencies, model[1].weight):
            tensor.data.fill_(raw)
        with warns_only("'0.frequencies' are not persistent", "'1.weight' was not loaded"):
            dcpfast.load(tmp_path / source, model, rename=rename, allow_missing="1.weight")


def test_a_buffer_of_another_dtype_is_not_passed_over_in_silence(path):
    dcpfast.save(path, rotary())
    with warns_only():
        (note,) = dcpfast.load(path, rotary().double()).notes
    assert "'frequencies' are not persistent, and were left as they were" in note


def test_buffers_of_which_the_checkpoint_knows_nothing_are_noted(path):
    checkpoints.save(rotary().state_dict(), path)
    with warns_only():
        (note,) = dcpfast.load(path, rotary()).notes
    assert "'frequencies' are not persistent, and were left as they were" in note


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
