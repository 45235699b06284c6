"""Training crashes inside a Checkpointer's block. New processes resume it, and end bit for bit."""

import contextlib
import functools
import os
import signal
import threading
import warnings
from contextlib import nullcontext

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import Checkpointer, CheckpointError, ResumeWarning
from dcpfast._io.save import Save
from support.checkpoints import assert_same, listing, loaded_like
from support.jobs import Crash, steps_in, wait_for
from support.ranks import DEADLINE, run_ranks, start_ranks
from support.runs import STEPS, Case
from support.training import FAMILIES, OLD_FSDP2, optimizer_state, weights

CRASH_IN = 3
"""The step that fails. The last checkpoint is of two steps."""


def crash(*_):
    raise Crash("the real error")


def layer(run):
    """One that comes after batch norm in forward, and before the blocks in backward."""
    return next(module for name, module in run.model.named_modules() if name.endswith("last"))


def in_forward(run):
    layer(run).register_forward_pre_hook(crash)


def in_backward(run):
    layer(run).register_full_backward_hook(crash)


def in_the_optimizer(run):
    """After it has updated half of the parameters."""
    group = run.optimizer.param_groups[0]
    half = len(group["params"]) // 2
    run.optimizer.add_param_group({"params": [], "lr": "no number"})
    run.optimizer.param_groups[1]["params"] = group["params"][half:]
    del group["params"][half:]


def after_the_optimizer(run):
    # Or a slower rank might hear of the crash while it is still in its own optimizer's step.
    run.scheduler.step = lambda: crash(dist.barrier())


def after_a_change_by_hand(run):
    with torch.no_grad():
        layer(run).weight.mul_(0.5)
    in_forward(run)


class Accumulating(Case):
    """Two micro-batches a step, under a scaler that skips the last step before the crash."""

    fault = None

    def prepare(self, step):
        self.state.setdefault("scaler", torch.amp.GradScaler("cpu", 3.0))

    def update(self, step):
        scaler = self.state["scaler"]
        scaler.scale(self.loss() * (torch.inf if step == CRASH_IN - 1 else 1)).backward()
        if self.fault and step == CRASH_IN:
            self.fault(self)
        scaler.scale(self.loss()).backward()
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()


def crashed(root, run, fault, **options):
    """Train until the fault, and return the notes on the error that came out."""
    checkpointer = run.call(Checkpointer, root, every=2, **options)
    with pytest.raises((Crash, TypeError)) as error, checkpointer:
        run.run(CRASH_IN, checkpointer.step)
        if isinstance(run, Accumulating):
            run.fault = fault
        elif fault:
            fault(run)
        run.run(STEPS, checkpointer.step)
    assert error.value.__context__ is None
    return "\n".join(getattr(error.value, "__notes__", []))


@functools.cache
def uninterrupted(kind, case):
    return weights(case(kind).run(STEPS).model)


def resumed(root, kind, case=Case):
    """The step that it resumed from, and its warnings. It must end as if never interrupted."""
    expected = uninterrupted(kind, case)
    run = case(kind, seed=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = run.call(Checkpointer, root).resume()
    assert run.state["step"] == start
    assert_same(weights(run.run(STEPS).model), expected, f"{root.name} under {kind}")
    return start, "\n".join(str(w.message) for w in caught if w.category is ResumeWarning)


def until_one_returns(tmp_path, world_size, job):
    """What the last rank returned. The others are still stuck then, and are killed."""

    def reporting(rank):
        try:
            result = job(rank)
        except BaseException as error:
            result = repr(error)
        (tmp_path / f"{rank}.tmp").write_text(result)
        (tmp_path / f"{rank}.tmp").rename(tmp_path / f"{rank}.returned")

    with start_ranks(world_size, reporting):
        wait_for(last := tmp_path / f"{world_size - 1}.returned")
        assert list(tmp_path.glob("*.returned")) == [last]
    result = last.read_text()
    last.unlink()
    return result


@pytest.mark.parametrize("kind", [*FAMILIES, "hsdp", "tp"])
def test_the_last_step_is_rescued(tmp_path, kind):
    """First every rank fails in forward. Then one fails in backward, while the others wait."""
    if kind == "hsdp" and OLD_FSDP2:
        pytest.skip("this torch cannot train under HSDP on the CPU")
    world_size = 4 if kind in ("hsdp", "tp") else 2

    def crashing(rank):
        notes = crashed(tmp_path / "all", Case(kind), in_forward)
        assert f"step 3 was rescued to {tmp_path / 'all'}/rescue-000003-" in notes
        return crashed(tmp_path / "one", Case(kind), rank == world_size - 1 and in_backward)

    def resuming(rank):
        assert resumed(tmp_path / "all", kind) == (CRASH_IN, "")
        assert resumed(tmp_path / "one", kind) == (CRASH_IN, "")

    assert "step 3 was rescued" in until_one_returns(tmp_path, world_size, crashing)
    run_ranks(world_size, resuming)


def test_a_rescue_of_flat_shards_resumes_on_another_world_size(tmp_path):
    def crashing(rank):
        run = Case("fsdp1-flat").run(CRASH_IN)
        expected = weights(run.model), optimizer_state(run.model, run.optimizer)
        crashed(tmp_path, Case("fsdp1-flat"), in_backward)
        return expected

    expected = run_ranks(3, crashing)[0]
    run = Case("plain", seed=1)
    assert run.call(Checkpointer, tmp_path).resume(on_world_change="skip") == CRASH_IN
    assert_same(weights(run.model), expected[0])
    assert_same(optimizer_state(run.model, run.optimizer), expected[1])

    (rescue,) = tmp_path.glob("rescue-*")
    with pytest.warns(UserWarning, match="parts were merged"):
        dcpfast.reshard(rescue, tmp_path / "ordinary", world_size=2)
    state = {"model": expected[0], "optim": {"state": expected[1]}}
    assert_same(loaded_like(state, tmp_path / "ordinary", dcp.FileSystemReader), state)


def test_what_cannot_be_rescued_falls_back_and_says_why(tmp_path):
    faults = {
        "changed": (after_a_change_by_hand, "a parameter had been changed"),
        "torn": (in_the_optimizer, "optimizer.step() had not finished"),
        "ahead": (after_the_optimizer, "optimizer.step() had run but Checkpointer.step() had not"),
    }

    def crashing(rank):
        for name, (fault, reason) in faults.items():
            assert f"no rescue of step 3: {reason}" in crashed(
                tmp_path / name, Case("fsdp2"), fault
            )
        assert crashed(tmp_path / "off", Case("fsdp2"), in_backward, rescue=False) == ""
        assert "step 3 was rescued" in crashed(
            tmp_path / "accumulating", Accumulating("fsdp2"), in_backward
        )

        # These ranks share no collective, so they can drift apart.
        run = Case("plain")
        checkpointer = run.call(Checkpointer, tmp_path / "apart")
        with pytest.raises(Crash), checkpointer:
            run.run(1 + rank, checkpointer.step)
            dist.barrier()
            crash()

    def resuming(rank):
        for name, (_, reason) in faults.items():
            start, warning = resumed(tmp_path / name, "fsdp2")
            assert start == 2
            assert f"on rank 0, {reason}" in warning
        assert resumed(tmp_path / "off", "fsdp2") == (2, "")
        assert resumed(tmp_path / "accumulating", "fsdp2", Accumulating) == (CRASH_IN, "")
        with pytest.warns(ResumeWarning, match=r"ranks were at different steps \(1, 2\)"):
            assert Case("plain").call(Checkpointer, tmp_path / "apart").resume() == 0

    run_ranks(2, crashing)
    assert listing(tmp_path / "off") == ["step-000002"]
    run_ranks(2, resuming)


class MicroBatches(Case):
    """Each micro-batch counts as a step. Every second one ends in an update."""

    def run(self, until, after_step=lambda: None):
        for step in range(self.state["step"], until):
            is_last = step % 2 == 1
            if hasattr(self.model, "set_requires_gradient_sync"):
                self.model.set_requires_gradient_sync(is_last)
            with getattr(self.model, "no_sync", nullcontext)() if not is_last else nullcontext():
                self.loss().backward()
            if is_last:
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.state["step"] = step + 1
            after_step()
        return self


def test_gradients_that_are_accumulating_are_never_lost(tmp_path):
    def job(rank):
        for kind in FAMILIES:
            expected = weights(MicroBatches(kind).run(6).model)
            run = MicroBatches(kind)
            checkpointer = run.call(Checkpointer, tmp_path / kind, every=3)
            with checkpointer:
                run.run(4, checkpointer.step)
            # FSDP hides the gradients of step 3, so its save waits for the update.
            assert steps_in(tmp_path / kind) == ([3, 4] if kind == "ddp" else [4])
            run = MicroBatches(kind, seed=1)
            run.call(Checkpointer, tmp_path / kind).resume(at=steps_in(tmp_path / kind)[0])
            assert_same(weights(run.run(6).model), expected, kind)

        run = MicroBatches("fsdp2")
        with pytest.raises(SystemExit), run.call(Checkpointer, tmp_path / "stop") as checkpointer:
            signal.raise_signal(signal.SIGTERM)
            run.run(6, checkpointer.step)
        assert listing(tmp_path / "stop") == ["step-000002"]

    run_ranks(2, job)


def test_a_skipped_update_is_saved_if_any_rank_overflowed(tmp_path):
    def job(rank):
        run = Case("fsdp2")
        with run.call(Checkpointer, tmp_path, every=1) as checkpointer:
            run.loss().backward()
            run.model.first.weight.grad.to_local().mul_(torch.inf if rank else 1)
            checkpointer.step()
            run.loss().backward()
            run.optimizer.zero_grad(set_to_none=False)
            checkpointer.step()

    run_ranks(2, job)
    assert listing(tmp_path) == ["step-000001", "step-000002"]


def test_after_a_crash_the_same_process_cannot_save_but_can_resume(tmp_path):
    class ClearingLate(Case):
        def run(self, until, after_step=lambda: None):
            for step in range(self.state["step"], until):
                self.update(step)
                self.optimizer.zero_grad()
                self.state["step"] = step + 1
                after_step()
            return self

    def crashing(root, **options):
        run = ClearingLate("plain")
        with contextlib.suppress(Crash), run.call(Checkpointer, root, **options) as checkpointer:
            run.run(CRASH_IN, checkpointer.step)
            run.loss().backward()
            crash()
        with pytest.raises(CheckpointError, match="block was left in the middle of a"):
            checkpointer.save()
        return run, checkpointer

    expected = weights(ClearingLate("plain").run(STEPS).model)
    run, checkpointer = crashing(tmp_path / "rescued")
    assert checkpointer.resume() == CRASH_IN
    with checkpointer:
        checkpointer.save()
        assert_same(weights(run.run(STEPS, checkpointer.step).model), expected)
        run.loss().backward()
        assert checkpointer.resume() == CRASH_IN
        assert_same(weights(run.run(STEPS, checkpointer.step).model), expected)

    _, checkpointer = crashing(tmp_path / "nothing", rescue=False)
    with pytest.raises(CheckpointError, match="no longer at its start"):
        checkpointer.resume()
    with pytest.raises(CheckpointError, match=r"Call resume\(\) first"):
        checkpointer.step()


def test_a_rank_that_is_killed_leaves_the_last_checkpoint(tmp_path):
    def crashing(rank):
        run = Case("fsdp2")
        checkpointer = run.call(Checkpointer, tmp_path / "run", every=2, deadline=30)
        with pytest.raises(RuntimeError) as error, checkpointer:
            run.run(CRASH_IN, checkpointer.step)
            checkpointer.wait()
            dist.barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            run.run(STEPS)
        return error.value.__notes__[0]

    assert "has only 1 of 2 parts" in until_one_returns(tmp_path, 2, crashing)
    for start, warning in run_ranks(2, lambda rank: resumed(tmp_path / "run", "fsdp2")):
        assert start == 2
        assert "not every rank wrote its part" in warning


def test_a_rescue_that_fails_or_hangs_does_not_hide_the_error(tmp_path, monkeypatch):
    write, release, returned = Save.write, threading.Event(), threading.Event()

    def stuck(writer, *arguments):
        if "rescue" in writer.path.name:
            release.wait()
        return write(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Save, "write", stuck)
        patch.setattr("dcpfast._native.Catalog.record_refusal", lambda *_: returned.set())
        notes = crashed(tmp_path / "slow", Case("plain"), in_backward, deadline=0.3)
        assert "no rescue: it took more than 0.3 seconds" in notes
        # Training may have gone on by now, so a rescue that ends late must not be committed.
        release.set()
        assert returned.wait(DEADLINE)
    assert not list(tmp_path.glob("slow/rescue-*/*.metadata"))

    def disk_is_gone(run):
        wait_for(tmp_path / "gone/step-000002/.metadata")
        (tmp_path / "gone").rename(tmp_path / "elsewhere")
        (tmp_path / "gone").touch()
        in_backward(run)

    assert "NotADirectoryError" in crashed(tmp_path / "gone", Case("plain"), disk_is_gone)


def test_all_that_moves_during_a_step_is_that_of_the_mark(tmp_path):
    run, history, average = Case("plain"), [], torch.zeros(2)
    run.state |= {"history": history, "average": average}
    checkpointer = run.call(Checkpointer, tmp_path)
    with contextlib.suppress(Crash), checkpointer:
        run.run(1, checkpointer.step)
        run.model.register_buffer("late", torch.zeros(3))
        run.run(2, checkpointer.step)
        run.model.late = torch.ones(1)
        run.run(3, checkpointer.step)
        run.model.late += 1
        run.optimizer.param_groups[0]["lr"] = 9.0
        history.append(1)
        average += 1
        crash()

    run = Case("plain", seed=1)
    run.model.register_buffer("late", torch.zeros(1))
    run.state |= {"history": None, "average": None}
    assert run.call(Checkpointer, tmp_path).resume() == 3
    assert (run.model.late.item(), run.optimizer.param_groups[0]["lr"]) == (1, 0.025)
    assert (run.state["history"], run.state["average"].tolist()) == ([], [0, 0])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_rescued(tmp_path):
    def run():
        model = torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
        return model, Checkpointer(tmp_path, model, torch.optim.SGD(model.parameters()))

    model, checkpointer = run()
    with contextlib.suppress(Crash), checkpointer:
        for step in range(3):
            model(torch.randn(3, 2))
            checkpointer.step() if step < 2 else crash()
    model, checkpointer = run()
    assert checkpointer.resume() == model.state_dict()["0.num_batches_tracked"] == 2


def test_a_compiled_optimizer_step_is_seen(tmp_path):
    run = Case("plain")
    step = torch.compile(lambda: run.optimizer.step(), backend="eager")
    run.optimizer = torch.optim.SGD(run.model.head.parameters(), lr=0.1)
    checkpointer = Checkpointer(tmp_path, run.model, run.optimizer)
    with pytest.raises(Crash) as error, checkpointer:
        for _ in range(3):
            checkpointer.step()
            run.loss().backward()
            step()
        crash()
    assert "optimizer.step() had run" in error.value.__notes__[0]
