"""With several optimizers, gradients that one has yet to use are never dropped silently."""

import contextlib
import signal
from datetime import timedelta

import pytest
import torch
from dcpfast import (
    Checkpointer,
    CheckpointError,
)
from support.jobs import (
    Crash,
    Job,
    steps_in,
)
from support.ranks import run_ranks
from support.warned import warns_only


class TwoOptimizers:
    def __init__(self, root, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        self.fast, self.slow = (torch.optim.SGD(it.parameters(), 0.1) for it in self.model)
        self.checkpointer = Checkpointer(root, self.model, [self.fast, self.slow], **options)

    def backward(self, layers=slice(None)):
        self.model[layers](torch.ones(4)).square().sum().backward()

    def accumulate(self, steps):
        """The slow optimizer uses the gradients of two steps."""
        for step in steps:
            self.backward()
            for optimizer in (self.fast, self.slow)[: 1 + step % 2]:
                optimizer.step()
                optimizer.zero_grad()
            self.checkpointer.step()


def test_a_step_in_which_one_accumulates_is_neither_saved_nor_rescued(tmp_path):
    run = TwoOptimizers(tmp_path, every=3)
    with pytest.raises(CheckpointError, match="step 3 cannot be saved") as error, run.checkpointer:
        run.accumulate(range(3))
    assert "no rescue of step 2" in error.value.__notes__[0]
    with warns_only("left gradients to accumulate"):
        assert TwoOptimizers(tmp_path).checkpointer.resume() == 0


def test_a_save_by_the_clock_waits_for_the_update(tmp_path):
    run = TwoOptimizers(tmp_path, every=timedelta(microseconds=1))
    with warns_only("step 5 may not resume exactly"), run.checkpointer:
        run.accumulate(range(5))
    assert steps_in(tmp_path) == [2, 4, 5]


@pytest.mark.parametrize("clear", ["late", "in place"])
def test_gradients_that_an_idle_optimizer_has_used_are_no_obstacle(tmp_path, clear):
    run = TwoOptimizers(tmp_path, every=2)
    with warns_only(), contextlib.suppress(Crash), run.checkpointer:
        for step in range(5):
            for layer, optimizer in [*enumerate([run.fast, run.slow])][: 1 + (step % 3 == 0)]:
                optimizer.zero_grad()
                run.backward(layer)
                optimizer.step()
                if clear == "in place":
                    optimizer.zero_grad(set_to_none=False)
            run.checkpointer.step()
        raise Crash
    assert TwoOptimizers(tmp_path).checkpointer.resume() == 5


def test_gradients_that_come_after_an_update_are_saved_over_with_a_warning(tmp_path):
    """As in a GAN, where the generator's backward also reaches the discriminator."""
    run = TwoOptimizers(tmp_path, every=1)
    with warns_only("their optimizer has not used"), run.checkpointer:
        for _ in range(2):
            for optimizer in (run.slow, run.fast):
                optimizer.zero_grad()
                run.backward()
                optimizer.step()
            run.checkpointer.step()
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("discards", ["at each step", "at its turn", "never"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_idle_optimizer_that_never_uses_its_gradients_stops_no_save(
    tmp_path, discards, set_to_none
):
    run = TwoOptimizers(tmp_path, every=10)
    with warns_only("has not used"), contextlib.suppress(Crash), run.checkpointer:
        for step in range(23):
            is_its_turn = discards == "at its turn" and step % 6 == 5
            for optimizer in (run.fast, run.slow)[
                : 1 + (is_its_turn or discards == "at each step")
            ]:
                optimizer.zero_grad(set_to_none)
            run.backward()
            (run.slow if is_its_turn else run.fast).step()
            run.checkpointer.step()
        raise Crash
    assert steps_in(tmp_path) == [17 if discards == "never" else 10, 20]
    assert TwoOptimizers(tmp_path).checkpointer.resume() == 23


@pytest.mark.parametrize("is_the_models", [True, False])
def test_an_optimizer_in_state_is_watched_too(tmp_path, is_the_models):
    run = TwoOptimizers(tmp_path / "unused")
    state = {"slow": run.slow} | ({} if is_the_models else {"head": run.model[1]})
    model = run.model if is_the_models else run.model[0]
    run.checkpointer = Checkpointer(tmp_path, model, run.fast, state=state, every=1)
    with pytest.raises(CheckpointError, match="step 3 cannot be saved"), run.checkpointer:
        run.accumulate(range(3))
    assert steps_in(tmp_path) == [2]


def test_a_stop_at_the_blocks_end_keeps_the_last_update(tmp_path):
    def job(rank):
        job = Job(tmp_path)
        with pytest.raises(SystemExit, match="143"), job.checkpointer:
            job.train(1)
            signal.raise_signal(signal.SIGTERM)
            job.model(torch.ones(4)).sum().backward()
            job.checkpointer.step()

    run_ranks(2, job)
    assert Job(tmp_path).checkpointer.resume() == 1


def test_a_milestone_is_saved_even_while_the_gradients_are_in_doubt(tmp_path):
    run = TwoOptimizers(tmp_path, every=1, keep_every=1)
    with warns_only("step 1 may not resume exactly"), run.checkpointer:
        run.accumulate(range(2))
    assert steps_in(tmp_path) == [1, 2]


def test_one_optimizers_overflow_does_not_hide_anothers_accumulation(tmp_path):
    run = TwoOptimizers(tmp_path, every=3)
    with run.checkpointer:
        run.accumulate(range(2))
        run.backward()
        run.model[0].weight.grad.fill_(torch.inf)
        run.checkpointer.step()
        run.fast.zero_grad()
        run.accumulate([3])
    assert steps_in(tmp_path) == [4]


def test_a_lone_optimizers_late_gradients_get_a_warning(tmp_path):
    job = Job(tmp_path)
    with warns_only("has not used"), job.checkpointer:
        job.update()
        job.model(torch.ones(4)).sum().backward()
        job.checkpointer.step()


def test_resuming_again_drops_the_gradients_of_an_optimizer_in_state(tmp_path):
    run = TwoOptimizers(tmp_path / "unused")
    state = {"slow": run.slow, "head": run.model[1]}
    run.checkpointer = Checkpointer(tmp_path, run.model[0], run.fast, state=state, every=2)
    run.accumulate(range(3))
    assert run.checkpointer.resume() == 2
    assert [weight.grad for weight in run.model.parameters()] == [None] * 4
