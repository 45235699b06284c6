"""A rescue is kept only if it is provably the last completed step, and a save would take it."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from dcpfast import (
    Checkpointer,
)
from dcpfast._io.writing import RankWriter
from dcpfast._tensors import kinds
from dcpfast._tensors.kinds import local_tensors
from dcpfast.training.rescue.rescue import Rescue
from support.checkpoints import assert_same
from support.jobs import (
    Crash,
    Job,
)
from support.ranks import run_ranks
from support.runs import Case
from support.warned import warns_only
from torch import nn
from torch.optim.swa_utils import AveragedModel


def moment(job):
    return job.optimizer.state[job.model.weight]["exp_avg"]


def restart_the_moments(job):
    saved = copy.deepcopy(job.optimizer.state_dict())
    saved["state"][0]["exp_avg"].zero_()
    job.optimizer.load_state_dict(saved)


CHANGES = {
    "a parameter": [
        lambda job: job.model.half(),
        lambda job: job.model.bfloat16().float(),
        lambda job: nn.utils.vector_to_parameters(torch.ones(64 * 65), job.model.parameters()),
        lambda job: job.model.weight.data.mul_(0.999),
        lambda job: job.model.weight.data[32:].zero_(),
        lambda job: job.model.weight.detach()[5, 7].zero_(),
        lambda job: job.model.weight.data[5, 7].zero_(),
        lambda job: job.model.weight.data[9, 3:5].copy_(job.model.weight.data[9, 3:5].flip(0)),
        lambda job: setattr(job.model.weight, "data", job.model.weight.data.t()),
        lambda job: job.model.weight.untyped_storage().resize_(0),
    ],
    "the optimizer's state": [
        lambda job: moment(job).data.zero_(),
        lambda job: moment(job).data[5, 7].zero_(),
        lambda job: job.optimizer.state[job.model.bias].pop("step"),
        lambda job: job.optimizer.state.clear(),
        restart_the_moments,
    ],
}


def test_a_change_that_no_hook_sees_makes_the_rescue_fall_back(tmp_path):
    assert "step 3 was rescued" in Job(tmp_path / "control", width=64).notes_after(3)
    for number, (what, change) in enumerate((k, it) for k, v in CHANGES.items() for it in v):
        job, reason = Job(tmp_path / str(number), width=64, every=2), f"{what} had been changed"
        assert reason in job.notes_after(3, functools.partial(change, job)), number
        with warns_only(reason):
            assert Job(tmp_path / str(number), width=64).checkpointer.resume() == 2


def test_a_count_of_steps_is_rescued_as_it_was(tmp_path):
    def change():
        job.optimizer.state[job.model.bias]["step"].data.zero_()
        job.optimizer.state[job.model.weight]["step"] = torch.tensor(9.0)

    assert "step 3 was rescued" in (job := Job(tmp_path)).notes_after(3, change)
    assert (resumed := Job(tmp_path)).checkpointer.resume() == 3
    assert [state["step"].item() for state in resumed.optimizer.state.values()] == [3, 3]


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_one_ranks_shard_is_changed_through_data(tmp_path, kind):
    def job(rank):
        run = Case(kind)
        with pytest.raises(Crash) as error, run.call(Checkpointer, tmp_path) as checkpointer:
            run.run(2, checkpointer.step)
            for weight in run.model.parameters() if rank else ():
                local_tensors(weight)[0].data.add_(1)
            dist.barrier()
            raise Crash
        assert "a parameter had been changed" in error.value.__notes__[0]

    run_ranks(2, job)


@pytest.mark.parametrize("kind", ["plain", "fsdp1-flat", "fsdp2"])
def test_weights_that_are_swapped_out_and_back_during_the_write_are_noticed(tmp_path, kind):
    def job(rank):
        def write_while_swapped(*arguments):
            weight = local_tensors(next(run.model.parameters()))[0].data
            kept = weight.clone()
            weight.view(-1)[0] += 1
            try:
                write(*arguments)
            finally:
                weight.copy_(kept)

        run, write = Case(kind), RankWriter.write
        RankWriter.write = write_while_swapped
        with pytest.raises(Crash) as error, run.call(Checkpointer, tmp_path) as checkpointer:
            run.run(1, checkpointer.step)
            dist.barrier()
            raise Crash
        assert "a parameter had been changed" in error.value.__notes__[0]

    run_ranks(2, job)


def test_weights_that_move_at_every_step_are_rescued(tmp_path):
    job = Job(tmp_path)
    with contextlib.suppress(Crash), job.checkpointer:
        for dtype in (torch.float64, torch.float32, torch.float32):
            job.update()
            job.model.weight.data = job.model.weight.data.to(dtype).float().clone()
            job.checkpointer.step()
        raise Crash
    assert Job(tmp_path).checkpointer.resume() == 3


def layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


LARGE_ENTRIES = {
    "a tensor": lambda: torch.rand((1 << 18) + 1),
    "in a tuple": lambda: {"decay": 0.9, "shadow": (torch.rand(1 << 19), 1)},
    "many small": lambda: {str(n): torch.rand(1 << 18) for n in range(17)},
    "a module": lambda: AveragedModel(layers(2, 600)),
}


def tensors_in(entry):
    if isinstance(entry, nn.Module):
        return [*entry.parameters()]
    return [it for it in torch.utils._pytree.tree_leaves(entry) if torch.is_tensor(it)]


@pytest.mark.parametrize("name", LARGE_ENTRIES)
def test_a_large_entry_is_not_copied_and_must_not_change(tmp_path, monkeypatch, name):
    def copy_of(tensor):
        assert tensor.nbytes < 1 << 20
        return tensor.detach().clone()

    monkeypatch.setattr(kinds, "copy_of", copy_of)
    entry, fresh = LARGE_ENTRIES[name](), {"average": LARGE_ENTRIES[name]()}
    assert "step 2 was rescued" in Job(tmp_path / "a", state={"average": entry}).notes_after(2)
    notes = Job(tmp_path / "b", state={"average": entry}).notes_after(
        2, lambda: tensors_in(entry)[0].data.neg_()
    )
    assert "a tensor in state['average'] that is too large to copy had been changed" in notes
    monkeypatch.undo()
    tensors_in(entry)[0].data.neg_()
    assert Job(tmp_path / "a", state=fresh).checkpointer.resume() == 2
    assert_same(tensors_in(fresh["average"]), tensors_in(entry))


@pytest.mark.parametrize(("size", "is_rescued"), [(1 << 18, True), ((1 << 18) + 1, False)])
def test_a_buffer_is_copied_up_to_one_mebibyte(tmp_path, size, is_rescued):
    job = Job(tmp_path)
    job.model.register_buffer("queue", torch.zeros(size))
    notes = job.notes_after(2, lambda: job.model.queue.add_(1))
    assert ("was rescued" if is_rescued else "a buffer that is too large to copy") in notes


def test_an_entry_of_small_tensors_is_rescued_as_it_was_marked(tmp_path):
    def state():
        return {"table": {"a": torch.zeros(2)}, "rows": [torch.zeros(2)], "norm": nn.BatchNorm1d(2)}

    live = state()
    job = Job(tmp_path, state=live)
    changes = [
        lambda: live["table"]["a"].add_(1),
        lambda: live["norm"](torch.rand(3, 2)),
        lambda: live["table"].update(b=live["table"].pop("a")),
        lambda: live["rows"].append(torch.ones(1)),
        lambda: setattr(live["norm"], "running_mean", torch.rand(2)),
    ]
    for change in changes:
        with contextlib.suppress(Crash), job.checkpointer:
            job.train(1)
            change()
            expected = copy.deepcopy(live | {"norm": live["norm"].state_dict()})
            job.train(1)
            live["norm"](torch.rand(3, 2))
            live["rows"][0] += 1
            raise Crash
        found = state()
        Job(tmp_path, state=found).checkpointer.resume()
        assert_same(found | {"norm": found["norm"].state_dict()}, expected)


@pytest.mark.parametrize("is_concluded", [True, False], ids=["at the crash", "at the resume"])
def test_a_rescue_that_a_save_would_refuse_is_not_resumed(tmp_path, is_concluded):
    def job(rank):
        if not is_concluded:
            Rescue.conclude = lambda *_: None
        problem, options = "'loss' differs between ranks", {"state": {"loss": rank}}
        notes = Job(tmp_path, **options).notes_after(1, dist.barrier)
        assert (problem in notes) == is_concluded
        with warns_only(f"skipped .*{problem}"):
            assert Job(tmp_path, **options).checkpointer.resume() == 0

    run_ranks(2, job)


def test_a_scaler_is_marked_without_reading_its_scale(tmp_path, monkeypatch):
    def update():
        scaler.scale(job.model(torch.ones(4)).sum()).backward()
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()

    scaler, fresh = (torch.amp.GradScaler("cpu", 2.0, growth_interval=2) for _ in range(2))
    job = Job(tmp_path, state={"scaler": scaler})
    with contextlib.suppress(Crash), job.checkpointer:
        for _ in range(3):
            update()
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "item", None)
                job.checkpointer.step()
        scaler.update(64.0)
        raise Crash
    assert Job(tmp_path, state={"scaler": fresh}).checkpointer.resume() == 3
    assert (fresh.get_scale(), fresh.state_dict()["_growth_tracker"]) == (4.0, 1)
