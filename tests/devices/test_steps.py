"""`step()` on a device: it never waits, and a step may be the replay of a graph."""

import pytest
import torch
from dcpfast import Checkpointer
from support.checkpoints import assert_same
from support.devices import Training, backend, held, no_waits, notes_of_crash
from support.subclasses import LowBitMomentum


@pytest.mark.parametrize("rescue", [True, False])
def test_step_makes_the_host_wait_for_nothing(tmp_path, device, rescue):
    run = Training(device, dropout=0.1, fused=True, lr=torch.tensor(0.1, device=device))
    scalers = [torch.amp.GradScaler(device.type) for _ in range(3)]
    for scaler in scalers:
        scaler.scale(torch.ones((), device=device))
    run.state |= {
        "scaler": scalers[0],
        "nested": {"scalers": [scalers[1]]},
        "average": torch.optim.swa_utils.AveragedModel(run.model),
        "seeds": {"a": torch.ones(2, dtype=torch.uint64).to(device)},
        "large": torch.zeros(1 << 20, device=device),
    }
    own = {"scaler": scalers[2], "loss": torch.zeros((), device=device)}
    with run.checkpointer(tmp_path, per_rank=own, rescue=rescue, overlap=True) as checkpointer:
        run.train(2, checkpointer.step)
        with held(device):
            run.train(3, checkpointer.step)


def test_nor_does_it_when_gradients_are_left(tmp_path, device):
    run, critic = Training(device), Training(device)
    optimizers = [run.optimizer, LowBitMomentum(critic.model.parameters())]
    models = torch.nn.ModuleList([run.model, critic.model])
    with Checkpointer(tmp_path, models, optimizers) as checkpointer:
        for step in range(20):
            critic.loss().backward()
            run.loss().backward()
            if step % 3:
                run.optimizer.step()
            with no_waits(device):
                checkpointer.step()


class Graphed(Training):
    """After one ordinary step, each is a replay. It runs no hook, and leaves its gradients."""

    def __init__(self, device, seed=0):
        rate = torch.tensor(0.1, device=device)
        super().__init__(device, seed=seed, fused=True, capturable=device.type == "cuda", lr=rate)
        self._graph, self._backend = None, backend(device)

    def update(self):
        with self._backend.device(self.places[0]):
            if not self.optimizer.state:
                return super().update()
            if self._graph is None:
                self._graph = self._backend.CUDAGraph()
                with self._backend.graph(self._graph):
                    self.loss().backward()
                    self.optimizer.step()
            return self._graph.replay()


def assert_resumes_graphed(root, step, device):
    resumed = Graphed(device, seed=1)
    assert resumed.checkpointer(root).resume() == step
    assert_same(resumed.contents(), Graphed(device).train(step).contents())


@pytest.mark.parametrize("options", [{}, {"rescue": False}, {"overlap": True}], ids=str)
def test_a_replayed_step_is_saved(tmp_path, device, options):
    run = Graphed(device)
    with run.checkpointer(tmp_path, **options) as checkpointer:
        for step in range(1, 6):
            run.train(1, checkpointer.step)
            checkpointer.save()
            if step == 1:
                checkpointer.wait()
        with held(device):
            run.update()
        checkpointer.wait()
        with held(device):
            checkpointer.step()
    assert_resumes_graphed(tmp_path, 5, device)


def test_a_replayed_step_is_rescued(tmp_path, device):
    checkpointer = (run := Graphed(device)).checkpointer(tmp_path)
    assert "step 4 was rescued" in notes_of_crash(
        checkpointer, lambda _: run.train(4, checkpointer.step)
    )
    assert_resumes_graphed(tmp_path, 4, device)


def test_a_replay_that_has_run_makes_the_rescue_fall_back(tmp_path, device):
    def act(_):
        run.train(4, checkpointer.step).update()
        backend(device).synchronize(device)

    checkpointer = (run := Graphed(device)).checkpointer(tmp_path)
    assert "no rescue of step 4: a parameter had been changed" in notes_of_crash(checkpointer, act)


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_replay_that_is_enqueued_is_in_no_rescue(tmp_path, device, is_stuck):
    def act(stack):
        run.train(4, checkpointer.step)
        if is_stuck:
            stack.enter_context(held(device, seconds=5))
        run.update()

    checkpointer = (run := Graphed(device)).checkpointer(tmp_path)
    notes = notes_of_crash(checkpointer, act)
    if is_stuck or "had been changed" not in notes:
        assert_resumes_graphed(tmp_path, 4, device)


def test_a_step_that_only_accumulates_is_saved_with_its_gradients(tmp_path, device):
    run, resumed = Training(device), Training(device, seed=1)
    with run.checkpointer(tmp_path) as checkpointer:
        run.train(2, checkpointer.step).loss().backward()
        checkpointer.step()
        checkpointer.save()
    assert resumed.checkpointer(tmp_path).resume() == 3
    assert_same(resumed.train(1).contents(), run.train(1).contents())


def test_a_graph_goes_on_from_a_load_that_follows_its_capture(tmp_path, device):
    run = Graphed(device)
    with run.checkpointer(tmp_path, every=2) as checkpointer:
        run.train(5, checkpointer.step)
        rate = run.optimizer.param_groups[0]["lr"]
        assert checkpointer.resume(at=2) == 2
        run.train(4, checkpointer.step)
    assert run.optimizer.param_groups[0]["lr"] is rate and run.model[0][0].weight.grad is not None
    assert_resumes_graphed(tmp_path, 6, device)
