"""A module's load hooks run once, on the module, and give what they give under torch."""

import copy

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError
from support import checkpoints
from support.checkpoints import assert_same
from support.kernel import moved_by
from support.ranks import run_ranks
from support.training import WIDTH, build, weights, wrap
from support.warned import warns_only
from torch import nn


def from_old_names(module, state, prefix, *_):
    """It renames one weight, and computes another from two."""
    module.calls = getattr(module, "calls", 0) + 1
    if f"{prefix}old" in state:
        state[f"{prefix}first.weight"] = state.pop(f"{prefix}old")
        halves = [state.pop(f"{prefix}half{n}") for n in range(2)]
        state[f"{prefix}blocks.0.up.weight"] = torch.cat(halves)


def with_old_names(state):
    state["old"] = state.pop("first.weight")
    state["half0"], state["half1"] = map(torch.clone, state.pop("blocks.0.up.weight").chunk(2))
    return state


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"])
def test_hooks_run_once_under_each_wrapper(kind, tmp_path):
    expected = dict(build("plain").state_dict())
    checkpoints.save({"model": expected}, tmp_path / "fitting")
    checkpoints.save({"model": with_old_names(dict(expected))}, tmp_path / "old")

    def job(rank):
        for source in ("fitting", "old"):
            (plain := build("plain", seed=1)).register_load_state_dict_pre_hook(from_old_names)
            with warns_only():
                dcpfast.load(tmp_path / source, model := wrap(plain, kind))
            assert plain.calls == 1
            found = weights(model)
            assert_same({name: found[name] for name in expected}, expected)

    run_ranks(2, job)


def test_a_module_in_state_has_its_hooks_and_its_ties_treated_as_the_models(path):
    expected = dict(build("plain").state_dict())
    checkpoints.save({"average": with_old_names(dict(expected))}, path)
    (average := build("plain", seed=1)).register_load_state_dict_pre_hook(from_old_names)
    dcpfast.load(path, nn.Identity(), state={"average": average}, model_key="none")
    assert_same(dict(average.state_dict()), expected)
    assert average.calls == 1
    dcpfast.save(path, nn.Identity(), state={"average": average})
    with pytest.raises(CheckpointError, match=r"'average\.last\.weight' are tied in the model"):
        dcpfast.load(path, nn.Identity(), state={"average": build("plain", tied=True)})


def test_a_refused_load_has_filled_no_weight_of_a_module_with_hooks(path):
    checkpoints.save({"model": with_old_names(build("plain", norm=True).state_dict())}, path)
    model = build("plain", seed=1, outputs=3)
    model.norm = nn.BatchNorm1d(WIDTH + 1)
    model.register_load_state_dict_pre_hook(from_old_names)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=r"(?s)model\.norm\.weight was saved.*head\.weight"):
        dcpfast.load(path, model)
    assert_same(model.state_dict(), before)


def test_a_key_that_a_hook_only_renames_is_read_by_shards(path):
    checkpoints.save({"model": {"old": (saved := torch.randn(1024, 1024))}}, path)

    def job(rank):
        model = wrap(nn.Linear(1024, 1024, bias=False), "fsdp2")
        model.register_load_state_dict_pre_hook(
            lambda _, state, *rest: state.update(weight=state.pop("old"))
        )
        dcpfast.load(path, model)
        read, _ = moved_by(lambda: dcpfast.load(path, model))
        assert_same(model.weight.full_tensor(), saved)
        return read / saved.nbytes

    assert max(run_ranks(2, job)) < 0.7


class Cached(nn.Linear):
    """Its loading code uses the weight that it has just been given."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}old")
        super()._load_from_state_dict(state, prefix, *rest)
        self.doubled = 2 * self.weight.detach()
        self.bias.data.neg_()


class Adopting(nn.Linear):
    """It keeps the saved tensors themselves."""

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight = nn.Parameter(state[f"{prefix}old"])
        self.doubled = state[f"{prefix}bias"]
        self.bias.data = torch.from_numpy(state[f"{prefix}bias"].numpy())


@pytest.mark.parametrize("kind", [Cached, Adopting])
def test_loading_code_that_does_more_than_copy(kind, path):
    saved = {"old": torch.randn(2, 2), "bias": torch.randn(2)}
    checkpoints.save({"model": saved}, path)
    (expected := kind(2, 2)).load_state_dict(dict(saved))
    with warns_only():
        dcpfast.load(path, model := kind(2, 2))
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(model.doubled, expected.doubled)
    assert (type(model.weight), type(model.doubled)) == (nn.Parameter, torch.Tensor)


def test_a_refusal_does_not_deny_what_hooks_have_changed(path):
    checkpoints.save({"model": {"old": torch.ones(2, 2), "bias": torch.ones(2), "spare": 0}}, path)
    with pytest.raises(CheckpointError, match="changed but the modules whose load hooks have run"):
        dcpfast.load(path, model := Cached(2, 2))
    assert_same(model.doubled, 2 * model.weight.detach())


def test_a_weight_that_loading_code_passes_over_gives_a_warning(path):
    class Idle(nn.Linear):
        def _load_from_state_dict(self, *_):
            pass

    checkpoints.save({"model": {"weight": torch.ones(2, 2), "old": torch.ones(1)}}, path)
    with warns_only("load hooks dropped 'old', 'weight'"):
        dcpfast.load(path, Idle(2, 2, bias=False))


def test_a_hook_that_uses_another_modules_weight_is_sent_to_a_post_hook(path):
    def rename(_, state, *rest):
        state["1.weight"] = state.pop("1.old")

    def cache(module, *_):
        module.doubled = 2 * model[0].weight.detach()

    checkpoints.save({"model": {"0.weight": torch.ones(2, 2), "1.old": torch.ones(2, 2)}}, path)
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].register_load_state_dict_pre_hook(rename)
    with model[1].register_load_state_dict_pre_hook(cache), warns_only("used '0.weight' before"):
        dcpfast.load(path, model)
    nn.init.zeros_(model[0].weight)
    with model[1].register_load_state_dict_post_hook(cache), warns_only():
        dcpfast.load(path, model)
    assert_same(model[1].doubled, torch.full((2, 2), 2.0))


class Strict(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        raise ValueError("too old")


def test_a_module_that_cannot_convert_an_older_version_is_refused(path):
    dcpfast.save(path, nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(CheckpointError, match=r"model\.0 was refused: ValueError: too old"):
        dcpfast.load(path, nn.Sequential(Strict(2, 2)))
