"""With several optimizers, gradients that one has yet to use are never dropped silently."""

import contextlib
from datetime import timedelta

import pytest
import torch
from dcpfast import (
    Checkpointer,
    CheckpointError,
)
from support.jobs import (
    Crash,
    steps_in,
)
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
    with run.checkpointer:
        run.accumulate(range(5))
    assert steps_in(tmp_path) == [2, 4]
    with warns_only("step 5 will not resume exactly"):
        run.checkpointer.save()
    run.checkpointer.wait()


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
    with warns_only("computed after their optimizer's update"), run.checkpointer:
        for _ in range(2):
            for optimizer in (run.slow, run.fast):
                optimizer.zero_grad()
                run.backward()
                optimizer.step()
            run.checkpointer.step()
    assert steps_in(tmp_path) == [1, 2]
