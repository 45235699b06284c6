"""Train, save, resume from other weights, train on: the result is the uninterrupted run's.

The runs that save, the runs that resume and the uninterrupted ones are in separate processes.
"""

import dcpfast
import pytest
import torch
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.runs import STEPS, Case
from support.training import (
    FAMILIES,
    adafactor,
    adamw,
    nadam,
    set_frozen,
    sgd,
    weights,
)


class Odd(torch.optim.Optimizer):
    """Every kind of state bears on its update, and some appears only at its second step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(count=0, scale=1.0, mode="up", past=[], spare=None, seen={})
                    state["precise"] = torch.zeros_like(p, dtype=torch.float64)
                state["count"] += 1
                state["scale"] *= 0.9
                state["mode"] = {"up": "down", "down": "up"}[state["mode"]]
                state["past"] = [*state["past"][-1:], p.grad.clone()]
                state["seen"][state["count"]] = [state["scale"]]
                state["precise"] += p.grad.double() / 3
                if state["count"] == 2:
                    state["late"] = p.grad.clone()
                assert state["spare"] is None
                rate = sum(state["seen"][n + 1][0] for n in range(state["count"]))
                update = sum(state["past"][1:], state["past"][0]) + state["precise"].float()
                update = update + state["late"] if "late" in state else update
                p.sub_(update, alpha=group["lr"] * rate / len(state["mode"]) / 20)


class Sgd(Case):
    make = staticmethod(sgd)


class NAdam(Case):
    make = staticmethod(nadam)


class Adafactor(Case):
    make = staticmethod(adafactor)


class OddState(Case):
    make = Odd


class Tied(Case):
    net = (("tied", True),)


class BeforeTheFirstStep(Case):
    save_at = 0


class FrozenBeforeTheOptimizer(Case):
    net = (("frozen", True),)

    @staticmethod
    def make(parameters):
        return adamw(p for p in parameters if p.requires_grad)


class FrozenThroughout(Case):
    def prepare(self, step):
        set_frozen(self.model, True)


class ThawedAtResume(NAdam):
    def prepare(self, step):
        set_frozen(self.model, step < self.save_at)


class FrozenAtResumeAndThawedLater(Case):
    def prepare(self, step):
        set_frozen(self.model, step == self.save_at)


class UnusedUntilLater(NAdam):
    net = (("expert", True),)

    def update(self, step):
        self.loss(use_expert=step > self.save_at).backward()
        self.optimizer.step()


class UsedBeforeTheLoad(UnusedUntilLater):
    """It has gradients at the load, state that the checkpoint lacks, and gathered weights."""

    def call(self, function, path):
        if function is dcpfast.load:
            self.update(STEPS)
            with torch.no_grad():
                self.loss()
        return super().call(function, path)


class SkippedSteps(Case):
    def prepare(self, step):
        if "scaler" not in self.state:
            self.state["scaler"] = torch.amp.GradScaler("cpu", 3.0, growth_interval=2)

    def update(self, step):
        scaler = self.state["scaler"]
        scaler.scale(self.loss() * (torch.inf if step in (0, 2) else 1)).backward()
        scaler.step(self.optimizer)
        scaler.update()


EVERYWHERE = [
    Case,
    OddState,
    Tied,
    BeforeTheFirstStep,
    FrozenBeforeTheOptimizer,
    FrozenThroughout,
    ThawedAtResume,
    FrozenAtResumeAndThawedLater,
    UsedBeforeTheLoad,
    SkippedSteps,
]
CASES = {kind: [*EVERYWHERE] for kind in FAMILIES} | {
    "fsdp1-zero2": [UsedBeforeTheLoad],
    "fsdp1-mixed": [Tied],
    "fsdp1-unsharded": [Case],
}
CASES["ddp"] += [Adafactor, UnusedUntilLater]
CASES["fsdp1"] += [Adafactor]
CASES["fsdp1-flat"] += [Sgd]
CASES["fsdp2"] += [Sgd]


def check_cases(tmp_path, world_size, kind, cases):
    def saving(rank):
        results = {}
        for case in cases:
            run = case(kind).run(case.save_at)
            run.call(dcpfast.save, tmp_path / case.__name__)
            results[case.__name__] = weights(run.run(STEPS).model)
            if case in (Case, BeforeTheFirstStep):
                unsaved = weights(case(kind).run(STEPS).model)
                assert_same(results[case.__name__], unsaved, "saving altered the run")
        return results

    def resuming(rank):
        results = {}
        for case in cases:
            run = case(kind, 1, case.save_at)
            run.call(dcpfast.load, tmp_path / case.__name__)
            assert run.state["step"] == case.save_at
            results[case.__name__] = weights(run.run(STEPS).model)
        return results

    expected = run_ranks(world_size, saving)
    for rank, found in enumerate(run_ranks(world_size, resuming)):
        assert_same(found, expected[rank], f"rank {rank}")
    assert all(w.isfinite().all() for run in expected[0].values() for w in run.values())


@pytest.mark.parametrize("kind", CASES)
def test_the_resumed_run_is_the_uninterrupted_one(tmp_path, kind):
    check_cases(tmp_path, 2, kind, CASES[kind])
