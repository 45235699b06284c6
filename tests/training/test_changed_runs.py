"""A resume into a script that has changed says what changed."""

import copy

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.training import adamw, build, started
from support.warned import warns_only
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel


@pytest.mark.parametrize("other", [torch.optim.Adam, torch.optim.RAdam, torch.optim.SGD])
def test_another_class_of_optimizer(path, other):
    dcpfast.save(path, *(saved := started("plain", steps=1)))
    model, optimizer = started("plain", other, seed=1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=f"optimizer than {other.__name__}: AdamW"):
        dcpfast.load(path, model, optimizer)
    assert_same(model.state_dict(), before)
    with warns_only("1 mismatched"):
        report = dcpfast.load(path, model, optimizer, strict=False)
    assert list(report.mismatched) == ["optim.param_groups"] and not optimizer.state
    assert_same(model.state_dict(), saved[0].state_dict())


def test_another_class_of_scheduler(path):
    model, optimizer = started("plain", steps=1)
    state = {"lr": lr_scheduler.StepLR(optimizer, 1, gamma=0.0), "step": 1}
    optimizer.step(), state["lr"].step()
    dcpfast.save(path, model, optimizer, state=state)
    model, optimizer = started("plain", seed=1)
    state = {"lr": lr_scheduler.CosineAnnealingLR(optimizer, 50), "step": 0}
    before = copy.deepcopy([model.state_dict(), state["lr"].state_dict()])
    with pytest.raises(CheckpointError, match="lr was saved by a StepLR, but is a CosineAnn"):
        dcpfast.load(path, model, optimizer, state=state)
    assert_same(model.state_dict(), before[0])
    with warns_only("1 mismatched"):
        assert dcpfast.load(path, model, optimizer, state=state, strict=False).entries == ["step"]
    assert state["lr"].state_dict() == before[1]
    assert optimizer.param_groups[0]["lr"] == 0.05 and optimizer.state


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})


def test_a_subclass_of_the_saved_optimizer_is_no_change(path):
    dcpfast.save(path, *started("plain", Sign))
    dcpfast.load(path, *started("plain", type("Logged", (Sign,), {})))
    with pytest.raises(CheckpointError, match="another kind of optimizer than SGD: Sign"):
        dcpfast.load(path, *started("plain", torch.optim.SGD))


def test_an_optimizer_among_the_entries_is_checked_too(path):
    model, optimizer = started("plain", steps=1)
    dcpfast.save(path, model, state={"critic": optimizer})
    with pytest.raises(CheckpointError, match="critic was saved by a AdamW, but is a SGD here"):
        dcpfast.load(path, model, state={"critic": torch.optim.SGD(model.parameters())})


def test_a_rate_that_is_a_tensor_stays_one(path):
    dcpfast.save(path, *started("plain", steps=1))
    model, optimizer = started("plain", lambda own: torch.optim.AdamW(own, torch.tensor(1.0)))
    dcpfast.load(path, model, optimizer)
    assert_same(optimizer.param_groups[0]["lr"], torch.tensor(0.05))


def test_a_tie_that_is_gone(path):
    dcpfast.save(path, saved := build("plain", tied=True))
    with warns_only("'first.weight' and 'last.weight' were tied"):
        dcpfast.load(path, model := build("plain", seed=1))
    assert_same(model.state_dict(), saved.state_dict())


def test_settings_that_the_checkpoint_replaces_are_noted_with_both_values(path):
    def run(lr, decay, total):
        model = build("plain")
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)
        return model, optimizer, {"lr": lr_scheduler.CosineAnnealingLR(optimizer, total)}

    model, optimizer, state = run(0.1, 0, 10)
    optimizer.step(), state["lr"].step()
    dcpfast.save(path, model, optimizer, state=state)
    *same, state = run(0.1, 0.0, 10)
    assert dcpfast.load(path, *same, state=state).notes == []
    *changed, state = run(0.02, 0.3, 40)
    assert dcpfast.load(path, *changed, state=state).notes == [
        "in group 0 of the AdamW, the checkpoint replaced "
        "lr=0.02 with 0.1, weight_decay=0.3 with 0",
        "in 'lr', the checkpoint replaced T_max=40 with 10",
    ]


@pytest.mark.parametrize(("saving", "loading"), [("compiled", "plain"), ("plain", "checkpointed")])
@pytest.mark.parametrize("average", [AveragedModel, lambda model: model])
def test_a_module_in_state_is_matched_across_wrappers(path, saving, loading, average):
    saved, found = average(build(saving, seed=2)), average(build(loading, seed=3))
    dcpfast.save(path, build("plain"), state={"average": saved})
    dcpfast.load(path, build("plain"), state={"average": found})
    assert_same(dict(enumerate(found.parameters())), dict(enumerate(saved.parameters())))


def test_a_module_in_state_that_has_changed_is_found_before_the_load(path):
    dcpfast.save(path, build("plain"), state={"average": build("plain")})
    before = copy.deepcopy((model := build("plain", seed=1)).state_dict())
    with pytest.raises(CheckpointError, match=r"average\.head\.weight was saved as \[1, 6\]"):
        dcpfast.load(path, model, state={"average": build("plain", outputs=3)})
    assert_same(model.state_dict(), before)


def test_ddp_from_three_ranks_on_has_a_note_unless_its_buckets_stay(path):
    def job(rank):
        dcpfast.save(path, *started("ddp", steps=1))
        fixed = {"find_unused_parameters": True}
        models = [build("ddp"), replicate(build("plain"), **fixed), replicate(build("plain"))]
        models += [DDP(build("plain")), DDP(build("plain"), static_graph=True, **fixed)]
        return [dcpfast.load(path, it, adamw(it.parameters())).notes for it in models]

    notes = run_ranks(3, job)[0]
    (note,) = notes[-1]
    assert "DDP" in note and "buckets" in note and "find_unused_parameters=True" in note
    assert notes == [[], [], [note], [note], [note]]


def test_the_work_of_a_load_is_linear_in_a_modules_children(path):
    class Counted(str):
        """A key that counts how often it is looked at."""

        looks = 0

        def startswith(self, *arguments):
            Counted.looks += 1
            return super().startswith(*arguments)

    def counted(module, state, *_):
        for key in [*state]:
            state[Counted(key)] = state.pop(key)

    model, seen = nn.ModuleList(nn.Linear(1, 1) for _ in range(200)), []
    dcpfast.save(path, model)
    model.register_load_state_dict_pre_hook(counted)
    model[7].register_load_state_dict_post_hook(lambda module, keys: seen.append(module))
    dcpfast.load(path, model)
    assert seen == [model[7]] and 400 <= Counted.looks < 10 * 400
