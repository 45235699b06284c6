"""A run is described once, and every change to it still reaches the next save."""

import dcpfast
import pytest
import torch
from dcpfast import Checkpointer
from dcpfast._io.ranks import Ranks
from dcpfast.training.state.inventory import Inventory
from support.checkpoints import assert_same, stock_metadata
from support.jobs import Job
from support.ranks import run_ranks
from support.training import started, train
from torch import nn


def counted(owner, name):
    calls, function = [], getattr(owner, name)
    setattr(owner, name, lambda *given: calls.append(None) or function(*given))
    return calls


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_an_unchanged_run_builds_no_inventory_and_takes_four_rounds(tmp_path, kind):
    def job(rank):
        run = started(kind, steps=1)
        checkpointer = Checkpointer(tmp_path / "run", *run)

        def in_the_background():
            checkpointer.step()
            checkpointer.save()
            checkpointer.wait()

        built, rounds = counted(Inventory, "__init__"), counted(Ranks, "_gather")
        for save, most in ((in_the_background, 4), (lambda: dcpfast.save(tmp_path / "c", *run), 3)):
            save()
            train(*run, range(1))
            if save is in_the_background:
                # The next step() would collect the save, in one more round.
                checkpointer._job.saves.collect()
            built.clear(), rounds.clear()
            save()
            assert not built and len(rounds) == most

    run_ranks(2, job)


def drop_the_bias(module, state, prefix, _):
    del state[f"{prefix}bias"]


CHANGES = {
    "a new buffer": lambda model: model.register_buffer("seen", torch.ones(2)),
    "a new dtype": lambda model: model.double(),
    "a new shape": lambda model: setattr(model.weight, "data", torch.rand(2, 4)),
    "other strides": lambda model: setattr(model.weight, "data", torch.rand(4, 4).t()),
    "a new name": lambda model: model._parameters.update(other=model._parameters.pop("bias")),
    "a tie": lambda model: setattr(model, "bias", model.weight),
    "shared memory": lambda model: setattr(model.bias, "data", model.weight.data[0]),
    "a new hook": lambda model: model.register_state_dict_post_hook(drop_the_bias),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_seen(tmp_path, change):
    checkpointer = Checkpointer(tmp_path, model := nn.Linear(4, 4), every=1)
    checkpointer.step()
    CHANGES[change](model)
    checkpointer.step()
    checkpointer.close()
    expected = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    keys = stock_metadata(tmp_path / "step-000002").state_dict_metadata
    assert {key for key in keys if key.startswith("model.")} == expected.keys()
    found = {key: torch.empty(keys[key].size, dtype=keys[key].properties.dtype) for key in expected}
    torch.distributed.checkpoint.load(found, checkpoint_id=tmp_path / "step-000002")
    assert_same(found, expected)


def test_a_change_to_the_entries_is_seen(tmp_path):
    state = {}
    job = Job(tmp_path, state=state, every=1)
    for value in (1, torch.ones(2), torch.ones(3), {"a": 1}, {"b": 1}, [torch.ones(1), 2], (1,)):
        state["entry"] = value
        job.train(1).checkpointer.wait()
        Job(tmp_path, state=(found := {"entry": None})).checkpointer.resume()
        assert_same(found, state)


class WithExtraState(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


OTHER_KEYS = [({1: 2}, {"1": 2}), ({"a": {}}, {"b": {}})]
OTHER_FORMS = [
    ([1, 2], (1, 2)),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ({(1,): 1, (2,): 2}, {(2,): 2, (1,): 1}),
]


def test_each_rank_gets_its_extra_state_back_in_its_own_form(path):
    def job(rank):
        for pair in OTHER_KEYS + OTHER_FORMS:
            dcpfast.save(path, WithExtraState(pair[rank]))
            dcpfast.load(path, resumed := WithExtraState(None))
            assert repr(resumed.extra) == repr(pair[rank])

    run_ranks(2, job)


def test_entries_must_have_the_same_keys_but_not_the_same_form(path):
    def job(rank):
        for pair in OTHER_FORMS:
            dcpfast.save(path, nn.Module(), state={"entry": pair[rank]})
        for pair in OTHER_KEYS:
            with pytest.raises(dcpfast.CheckpointError, match="'entry' differs between ranks"):
                dcpfast.save(path, nn.Module(), state={"entry": pair[rank]})

    run_ranks(2, job)
