"""A load gives parameters the gradients that were saved, and no others."""

import contextlib

import dcpfast
import pytest
import torch
import torch.distributed as dist
from support import checkpoints
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.training import (
    FAMILIES,
    OLD_FSDP2,
    WIDTH,
    build,
    mesh,
    recipe_state,
    sgd,
    started,
    weights,
)
from support.warned import warns_only
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor


def backward(model, seed):
    """Every rank takes the same batch, so the average is the same at any world size."""
    batch = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))
    model(batch).square().mean().backward()


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("kind", FAMILIES)
def test_they_move_to_another_world_size_and_wrapper(kind, tmp_path):
    def there(rank):
        with warns_only():
            dcpfast.load(tmp_path / "one", *(run := started(kind, sgd, seed=1)))
            dcpfast.save(tmp_path / "three", *run)
        backward(run[0], 1)
        run[1].step()
        return weights(run[0])

    model, optimizer = started("plain", sgd)
    backward(model, 0)
    dcpfast.save(tmp_path / "one", model, optimizer)
    found = run_ranks(3, there)[0]
    dcpfast.load(tmp_path / "three", *(back := started("plain", sgd, seed=2)))
    assert_same(gradients(back[0]), gradients(model))
    backward(model, 1)
    optimizer.step()
    # On the CPU, an old FSDP2 does not sum as a plain model does, even with no checkpoint.
    if not (OLD_FSDP2 and kind == "fsdp2"):
        torch.testing.assert_close(found, weights(model))


def test_a_live_gradient_is_filled_or_zeroed_in_place_or_dropped(path):
    def run_of(seed):
        model = build("plain", seed)
        return model, [sgd(model.first.parameters()), sgd(model.last.parameters())]

    model, optimizers = run_of(0)
    with dcpfast.Checkpointer(path, model, optimizers, every=1) as checkpointer:
        backward(model, 0)
        optimizers[0].step()
        model.head.zero_grad()
        checkpointer.step()
    resumed, optimizers = run_of(1)
    backward(resumed, 1)
    before = gradients(resumed)
    dcpfast.Checkpointer(path, resumed, optimizers).resume()
    assert resumed.last.weight.grad is before["last.weight"]
    assert_same(resumed.last.weight.grad, model.last.weight.grad)
    assert resumed.first.weight.grad is before["first.weight"]
    assert not resumed.first.weight.grad.any()
    assert resumed.head.weight.grad is None


def test_they_are_left_alone_with_no_optimizer_or_no_record_of_them(tmp_path):
    model, optimizer = started("plain", steps=1)
    checkpoints.save(recipe_state(model, optimizer), tmp_path / "stock")
    backward(model, 0)
    dcpfast.save(tmp_path / "ours", model, optimizer)
    model, optimizer = started("plain", seed=1)
    backward(model, 1)
    before = {name: gradient.clone() for name, gradient in gradients(model).items()}
    with warns_only():
        dcpfast.load(tmp_path / "ours", model)
        dcpfast.load(tmp_path / "stock", model, optimizer)
    assert_same(gradients(model), before)


def test_they_follow_a_renamed_weight_and_are_not_dropped_in_silence(path):
    old, new = (nn.ModuleDict({name: nn.Linear(2, 2)}) for name in ("old", "new"))
    old["old"](torch.ones(2)).sum().backward()
    dcpfast.save(path, old, sgd(old.parameters()))
    for rename in ({"model.old.": "model.new."}, lambda key: key.replace("old", "new")):
        new.zero_grad()
        with warns_only():
            dcpfast.load(path, new, sgd(new.parameters()), rename=rename)
        assert_same(gradients(new["new"]), gradients(old["old"]))
    old["old"].bias = None
    with warns_only(r"'dcpfast\.gradients\.old\.bias' was left unread"):
        dcpfast.load(path, old, sgd(old.parameters()), allow_unexpected=["old.bias"])


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
def test_sparse_ones_and_those_of_another_dtype(path):
    def model_of():
        return nn.ModuleList([nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2, bias=False).half()])

    saved, resumed = model_of(), model_of()
    saved[0](torch.tensor([1, 3, 1])).sum().backward()
    saved[1].weight.grad = torch.zeros(2, 2).half()
    saved[1].weight.grad.data = torch.rand(2, 2)
    dcpfast.save(path, saved, sgd(saved.parameters()))
    for _ in range(2):
        dcpfast.load(path, resumed, sgd(resumed.parameters()))
        assert resumed[0].weight.grad.is_sparse
        assert_same(resumed[0].weight.grad.to_dense(), saved[0].weight.grad.to_dense())
        assert_same(resumed[1].weight.grad, saved[1].weight.grad)


def test_those_that_were_kept_by_rank(tmp_path):
    def replicated():
        model, everywhere = nn.Module(), mesh(dist.get_world_size())
        model.gain = nn.Parameter(distribute_tensor(torch.ones(3), everywhere, [Replicate()]))
        model.bias, model.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        return model, sgd(model.parameters())

    def job(rank):
        model, optimizer = replicated()
        model.gain.grad = DTensor.from_local(torch.full([3], rank + 1.0), mesh(2), [Partial()])
        model.bias.grad = torch.full([2], rank + 5.0)
        model.rare.grad = torch.ones(2) if rank else None
        dcpfast.save(tmp_path, model, optimizer)
        resumed, optimizer = replicated()
        for _ in range(2):
            with warns_only():
                dcpfast.load(tmp_path, resumed, optimizer)
            assert resumed.gain.grad.placements == (Partial(),)
            assert resumed.gain.grad.to_local().tolist() == [rank + 1] * 3
            assert_same([resumed.bias.grad, resumed.rare.grad], [model.bias.grad, model.rare.grad])
        renamed = nn.ModuleDict({"inner": replicated()[0]})
        dcpfast.load(
            tmp_path, renamed, sgd(renamed.parameters()), rename={"model.": "model.inner."}
        )
        assert_same(renamed.inner.rare.grad, model.rare.grad)
        assert renamed.inner.gain.grad.to_local().tolist() == [rank + 1] * 3

    def elsewhere(rank):
        with warns_only("gradient of 'gain' was saved by rank", r"gradients\.bias.* saved by rank"):
            dcpfast.load(tmp_path, *(resumed := replicated()))
        assert resumed[0].gain.grad is None

    run_ranks(2, job)
    run_ranks(1, elsewhere)


def test_a_dtensors_replica_gets_no_gradient_that_only_another_had(path):
    def job(rank):
        model = torch.nn.Module()
        model.weight = torch.nn.Parameter(distribute_tensor(torch.ones(2), mesh(2), [Replicate()]))
        optimizer = sgd(model.parameters())
        model.weight.grad = torch.ones_like(model.weight) if rank else None
        dcpfast.save(path, model, optimizer)
        optimizer.zero_grad()
        dcpfast.load(path, model, optimizer)
        return model.weight.grad is not None

    assert run_ranks(2, job) == [False, True]


def test_a_rescue_gives_no_rank_a_gradient_that_only_another_had(path):
    def job(rank):
        model, optimizer = started("plain", sgd)
        with contextlib.suppress(KeyError), dcpfast.Checkpointer(path, model, optimizer) as run:
            model.head.bias.grad = torch.ones(1) if rank else None
            run.step()
            dist.barrier()
            raise KeyError

    def resume(rank):
        model, optimizer = started("plain", sgd, seed=1)
        assert dcpfast.Checkpointer(path, model, optimizer).resume() == 1
        return model.head.bias.grad

    run_ranks(2, job)
    assert run_ranks(2, resume) == [None, 1]


def test_a_used_gradient_that_is_the_optimizers_state_is_not_zeroed(path):
    class Remembering(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["previous"] = param.grad

    optimizer = Remembering((model := torch.nn.Linear(2, 2)).parameters())
    checkpointer = dcpfast.Checkpointer(path, model, optimizer, every=1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpointer.step()
    checkpointer.close()
    dcpfast.load(checkpointer.stats.path, model, optimizer)
    assert optimizer.state[model.bias]["previous"].tolist() == [1, 1] and model.bias.grad is None
