"""A gradient that no update has used is saved, and the run goes on bit for bit."""

import contextlib
import signal

import dcpfast
import pytest
import torch
import torch.distributed as dist
from dcpfast import Checkpointer, CheckpointError
from dcpfast.training.rescue import keeping
from support.checkpoints import assert_same, stock_metadata
from support.jobs import Crash, Job, steps_in
from support.optimizers import zero
from support.ranks import run_ranks
from support.training import FAMILIES, adamw, assert_same_weights, build, loss_of, weights
from support.warned import warns_only
from torch import nn


class TwoOptimizers:
    def __init__(self, root, loop, seed=0, is_in_state=False, **options):
        torch.manual_seed(seed)
        self.model, self._loop = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), loop
        self.fast, self.slow = (torch.optim.AdamW(one.parameters(), 0.1) for one in self.model)
        given = [self.model, [self.fast, self.slow]]
        if is_in_state:
            given = [self.model[0], self.fast]
            options["state"] = {"head": self.model[1], "slow": self.slow}
        self.checkpointer = Checkpointer(root, *given, **options)

    def backward(self):
        self.model(torch.randn(4)).square().sum().backward()

    def train(self, start, stop):
        for step in range(start, stop):
            self._loop(self, step)
            self.checkpointer.step()
        return self.model.state_dict()


def one_accumulates_for_long(run, step):
    run.backward()
    for optimizer in (run.fast, run.slow)[: 1 + (step % 32 == 31)]:
        optimizer.step()
        optimizer.zero_grad()


def both_accumulate(run, step):
    run.backward()
    for optimizer in (run.fast, run.slow) if step % 3 == 2 else ():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def adversaries(run, step):
    """Each backward also reaches the other's parameters."""
    for optimizer in (run.slow, run.fast):
        optimizer.zero_grad()
        run.backward()
        optimizer.step()


def backward_for_the_next_step(run, step):
    for optimizer in (run.fast, run.slow):
        optimizer.step()
        optimizer.zero_grad()
    run.backward()


def with_no_hook(run, step):
    """As the replay of a graph."""
    run.model.zero_grad(set_to_none=False)
    run.backward()
    for weight in run.model.parameters():
        weight.data.sub_(weight.grad, alpha=0.01)


def used_and_left(run, step):
    run.model.zero_grad()
    run.backward()
    run.fast.step(), run.slow.step()


def zeroed_in_place(run, step):
    run.backward()
    run.fast.step(), run.slow.step()
    run.model.zero_grad(set_to_none=False)


LOOPS = [one_accumulates_for_long, both_accumulate, adversaries, backward_for_the_next_step]
LOOPS += [with_no_hook, used_and_left, zeroed_in_place]


@pytest.mark.parametrize("is_in_state", [False, True])
@pytest.mark.parametrize("way", ["save", "save with no block", "rescue"])
@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_resumes_exactly(tmp_path, loop, way, is_in_state):
    expected = TwoOptimizers(tmp_path / "unused", loop).train(0, 35)
    run = TwoOptimizers(tmp_path, loop, 0, is_in_state, every=None if way == "rescue" else 20)
    block = contextlib.nullcontext() if "no block" in way else run.checkpointer
    with warns_only(), contextlib.suppress(Crash), block:
        run.train(0, 20)
        if way == "rescue":
            run.backward()
            raise Crash
    run.checkpointer.close()
    resumed = TwoOptimizers(tmp_path, loop, 1, is_in_state)
    with warns_only():
        assert resumed.checkpointer.resume() == 20
    assert_same(resumed.train(20, 35), expected)


@pytest.mark.parametrize("is_in_a_block", [True, False])
def test_gradients_that_an_update_has_used_take_no_room(tmp_path, is_in_a_block):
    run = TwoOptimizers(tmp_path, used_and_left, every=1)
    with run.checkpointer if is_in_a_block else contextlib.nullcontext():
        run.train(0, 1)
    run.checkpointer.wait()
    keys = stock_metadata(tmp_path / "step-000001").state_dict_metadata
    assert not [key for key in keys if key.startswith("dcpfast.gradients")]


@pytest.mark.parametrize(
    ("loop", "without_backward", "after_a_backward"),
    [(zeroed_in_place, 4, 4), (both_accumulate, 3, 3), (with_no_hook, 4, 0), (adversaries, 4, 0)],
)
def test_a_rescue_with_gradients_that_are_too_large_to_copy(
    tmp_path, monkeypatch, loop, without_backward, after_a_backward
):
    monkeypatch.setattr(keeping, "BUDGET", 0)
    expected = TwoOptimizers(tmp_path / "unused", loop).train(0, 7)
    for backwards, step in enumerate([without_backward, after_a_backward]):
        run = TwoOptimizers(root := tmp_path / str(backwards), loop)
        with contextlib.suppress(Crash), run.checkpointer:
            run.train(0, 4)
            for _ in range(backwards):
                run.backward()
            raise Crash
        resumed = TwoOptimizers(root, loop, seed=bool(step))
        with warns_only(*["a gradient that no update had used"] * (step == 0)):
            assert resumed.checkpointer.resume() == step
        assert_same(resumed.train(step, 7), expected)


def test_a_save_after_the_next_backward_has_none_of_its_gradients(tmp_path):
    job = Job(tmp_path).train(1)
    job.model(torch.ones(4)).sum().backward()
    job.checkpointer.save()
    job.checkpointer.step()
    job.model(torch.ones(4)).sum().backward()
    with pytest.raises(CheckpointError, match="a backward has run since"):
        job.checkpointer.save()
    job.checkpointer.wait()
    resumed = Job(tmp_path)
    assert resumed.checkpointer.resume() == 1
    assert resumed.model.weight.grad is None
    job.checkpointer.step()
    job.checkpointer.save()
    job.checkpointer.wait()
    assert resumed.checkpointer.resume() == 3
    assert_same(resumed.model.weight.grad, job.model.weight.grad)


def test_resuming_again_drops_the_gradients_of_an_optimizer_in_state(tmp_path):
    run = TwoOptimizers(tmp_path, one_accumulates_for_long, is_in_state=True)
    run.checkpointer.save()
    run.train(0, 3)
    assert run.checkpointer.resume() == 0
    assert [weight.grad for weight in run.model.parameters()] == [None] * 4


@contextlib.contextmanager
def unsynchronized(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


class Accumulating:
    """Each update takes two steps. The first may leave the gradients unreduced."""

    def __init__(self, kind, syncs, seed=0):
        self.model, self._syncs = build(kind, seed), syncs
        self.optimizer = adamw(self.model.parameters())

    def train(self, start, stop, after_step=lambda: None):
        for step in range(start, stop):
            is_synced = self._syncs or step % 2
            with contextlib.nullcontext() if is_synced else unsynchronized(self.model):
                loss_of(self.model, 10 * step + dist.get_rank()).backward()
            if step % 2:
                self.optimizer.step()
                self.optimizer.zero_grad()
            after_step()
        return self


@pytest.mark.parametrize("way", ["dcpfast.save", "Checkpointer", "rescue"])
@pytest.mark.parametrize(("kind", "syncs"), [*((kind, True) for kind in FAMILIES), ("ddp", False)])
def test_accumulation_under_a_wrapper(tmp_path, kind, syncs, way):
    def job(rank):
        expected = weights(Accumulating(kind, syncs).train(0, 6).model)
        run, resumed = Accumulating(kind, syncs), Accumulating(kind, syncs, seed=1)
        every = 3 if way == "Checkpointer" else None
        if way == "dcpfast.save":
            dcpfast.save(tmp_path / "step-000003", run.train(0, 3).model, run.optimizer)
        else:
            checkpointer = Checkpointer(tmp_path, run.model, run.optimizer, every=every)
            with contextlib.suppress(Crash), checkpointer:
                run.train(0, 3, checkpointer.step)
                dist.barrier()
                if way == "rescue":
                    raise Crash
        with warns_only():
            assert Checkpointer(tmp_path, resumed.model, resumed.optimizer).resume() == 3
        assert_same_weights(resumed.train(3, 6).model, expected)

    run_ranks(2, job)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_a_save_waits_for_gradients_that_fsdp_hides(tmp_path, kind):
    def job(rank):
        run = Accumulating(kind, syncs=False)
        with Checkpointer(tmp_path / "run", run.model, run.optimizer, every=3) as checkpointer:
            run.train(0, 3, checkpointer.step)
            for save in (
                checkpointer.save,
                lambda: dcpfast.save(tmp_path, run.model, run.optimizer),
            ):
                with pytest.raises(CheckpointError, match="Save after the update"):
                    save()
            run.train(3, 4, checkpointer.step)
        expected = weights(run.train(4, 6).model)
        resumed = Accumulating(kind, syncs=False, seed=1)
        assert Checkpointer(tmp_path / "run", resumed.model, resumed.optimizer).resume() == 4
        assert_same_weights(resumed.train(4, 6).model, expected)

    run_ranks(2, job)
    assert steps_in(tmp_path / "run") == [4]


def test_a_stop_in_the_middle_of_an_accumulation_keeps_its_gradients(tmp_path):
    def job(rank):
        job = Job(tmp_path)
        with pytest.raises(SystemExit, match="143"), job.checkpointer:
            job.train(1)
            signal.raise_signal(signal.SIGTERM)
            job.model(torch.ones(4)).sum().backward()
            job.checkpointer.step()

    run_ranks(2, job)
    resumed = Job(tmp_path)
    assert resumed.checkpointer.resume() == 2
    assert resumed.model.bias.grad.tolist() == [1] * 4


def test_zero_has_used_the_gradients_of_every_partition(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "BUDGET", 0)

    def job(rank):
        model = build("ddp")
        optimizer = zero(model.parameters())
        with contextlib.suppress(Crash), Checkpointer(tmp_path, model, optimizer) as checkpointer:
            for step in range(3):
                optimizer.zero_grad()
                loss_of(model, step).backward()
                if step == 2:
                    raise Crash
                optimizer.step()
                checkpointer.step()
        resumed = build("ddp", seed=1)
        with warns_only():
            assert Checkpointer(tmp_path, resumed, zero(resumed.parameters())).resume() == 2
        assert all(weight.grad is None for weight in resumed.parameters())

    run_ranks(2, job)


@pytest.mark.parametrize("late", ["entry", "group"])
def test_a_mark_has_the_gradients_of_parameters_that_joined_state_late(tmp_path, late):
    def add_head(state):
        head = state["head"] = state.get("head") or nn.Linear(4, 4)
        if late == "entry":
            state["slow"] = adamw(head.parameters())
        else:
            state["slow"].add_param_group({"params": [head.bias]})
        return head

    def first_state():
        head = nn.Linear(4, 4)
        return {"head": head, "slow": adamw([head.weight])} if late == "group" else {}

    job = Job(tmp_path, state=(state := first_state()), every=9)
    with job.checkpointer:
        job.train(1)
        add_head(state)(torch.ones(4)).sum().backward()
        job.train(1)
    head = add_head(state := first_state())
    assert Job(tmp_path, state=state).checkpointer.resume() == 2
    assert head.bias.grad.tolist() == [1] * 4


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
def test_a_large_sparse_gradient_of_zeros_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "BUDGET", -1)
    model = nn.Embedding(5, 2, sparse=True)
    checkpointer = Checkpointer(tmp_path, model, torch.optim.SGD(model.parameters()), every=9)
    with warns_only("a gradient that no update had used"), checkpointer:
        model(torch.tensor([1])).sum().backward()
        model.zero_grad(set_to_none=False)
        checkpointer.step()
        model(torch.tensor([1])).sum().backward()
    assert steps_in(tmp_path) == []


def test_an_inner_loop_under_torch_func_is_not_disturbed(tmp_path):
    def after_an_update(weight):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5, differentiable=True)
        optimizer.param_groups[0]["params"] = [fast := weight.clone()]
        fast.grad = weight / 2
        optimizer.step()
        return fast.sum()

    with Job(tmp_path).checkpointer:
        assert torch.func.grad(after_an_update)(torch.ones(1)).tolist() == [0.75]
