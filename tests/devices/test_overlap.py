"""`overlap=True`: the copy runs beside the next step, and a torn snapshot is refused."""

import gc

import pytest
import torch
from dcpfast import CheckpointError
from dcpfast._tensors.devices import own_stream
from dcpfast._tensors.staging import Stager
from dcpfast._tensors.staging.outline import outline
from support.devices import Training, assert_resumes, backend, held, on
from support.jobs import steps_in
from support.subclasses import Rebuilding, assert_same_bits, quantized


def copy_held(device):
    return held(device, own_stream(device, "save"))


def warmed_up(root, device, **options):
    """Step 1 is saved, and step 2 is to be."""
    run = Training(device, **options)
    checkpointer = run.checkpointer(root, overlap=True)
    run.train(1, checkpointer.step)
    checkpointer.save()
    checkpointer.wait()
    return run.train(1, checkpointer.step), checkpointer


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_optimizer_waits_for_the_copy(tmp_path, device, fused):
    run, checkpointer = warmed_up(tmp_path, device, fused=fused)
    stream = backend(device).current_stream(device)
    with copy_held(device):
        checkpointer.save()
        run.loss().backward()
        stream.synchronize()
        run.optimizer.step()
        updated = stream.record_event()
        assert not any(updated.query() for _ in range(200))
    checkpointer.close()
    assert_resumes(tmp_path, 2, device, fused=fused)


@pytest.mark.parametrize("turn", [64 << 20, 100])
def test_a_run_that_saves_at_every_step(tmp_path, device, turn, monkeypatch):
    monkeypatch.setattr("dcpfast._tensors.copies._TURN_BYTES", turn)
    run = Training(device, dropout=0.3)
    with run.checkpointer(tmp_path, every=1, overlap=True) as checkpointer:
        run.train(4, checkpointer.step)
    assert_resumes(tmp_path, 4, device, dropout=0.3)


def weight(run):
    return run.model[1][0].weight


CHANGES = {
    "one element": lambda run: weight(run).data[3, 5].add_(1),
    "two rows swapped": lambda run: weight(run).data[:2].copy_(weight(run).data[:2].flip(0)),
    "two signs": lambda run: weight(run).data[:2, 1].neg_(),
    "a moment": lambda run: run.optimizer.state[weight(run)]["exp_avg"].data.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_torn_snapshot_is_refused_and_the_old_checkpoint_stays(tmp_path, device, change):
    CHANGES[change](Training(device, width=64).train(1))
    run, checkpointer = warmed_up(tmp_path, device, width=64)
    with copy_held(device):
        checkpointer.save()
        CHANGES[change](run)
        backend(device).current_stream(device).synchronize()
    with pytest.raises(CheckpointError, match=r"1\.0\.weight.*changed while.*overlap=False"):
        checkpointer.wait()
    assert steps_in(tmp_path) == [1]
    assert_resumes(tmp_path, 1, device, width=64)
    checkpointer.save()
    checkpointer.close()
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.simulated
def test_a_refused_snapshot_keeps_no_memory_pinned(tmp_path, device):
    gc.collect()
    pinned = dict(torch.sim.cudart().registered)
    run, checkpointer = warmed_up(tmp_path, device)
    with pytest.raises(CheckpointError) as refusal, checkpointer:
        with copy_held(device):
            checkpointer.save()
            CHANGES["one element"](run)
            torch.sim.current_stream(device).synchronize()
        checkpointer.wait()
    checkpointer.close()
    assert refusal.value and torch.sim.cudart().registered == pinned


def test_nor_is_a_torn_step_rescued(tmp_path, device):
    CHANGES["one element"](Training(device, width=64).train(1))
    run, checkpointer = warmed_up(tmp_path, device, width=64)
    with pytest.raises(CheckpointError) as refusal, checkpointer:
        run.train(1, checkpointer.step)
        with copy_held(device):
            checkpointer.save()
            CHANGES["one element"](run)
            backend(device).current_stream(device).synchronize()
        checkpointer.wait()
    assert "no rescue of step 3: a parameter had been changed" in refusal.value.__notes__[0]


def test_a_write_that_changes_no_value_is_no_tear(tmp_path, device):
    def clamp(run):
        weight(run).detach().clamp_(-99, 99)

    clamp(Training(device))
    run, checkpointer = warmed_up(tmp_path, device)
    with copy_held(device):
        checkpointer.save()
        clamp(run)
        backend(device).current_stream(device).synchronize()
    checkpointer.close()
    assert_resumes(tmp_path, 2, device)


@pytest.mark.parametrize("offset", [0, 1, 5])
def test_every_byte_of_a_tensor_counts_whatever_its_alignment(device, offset):
    for size in (1, 3, 8, 21, 300, 20_003):
        whole = torch.zeros(offset + size, dtype=torch.uint8, device=device)
        for place in {None, 0, size // 2, size - 1}:
            late = Stager().copy([whole[offset:]], [True]).late
            if place is not None:
                whole[offset + place].add_(1)
            backend(device).synchronize(device)
            assert late.torn() == [0] * (place is not None)


def test_a_subclass_that_copies_its_tensors_when_it_is_built(device):
    values = quantized(30, 20)
    build = outline(Rebuilding(*on(device, vars(values)).values()), "q", found := [])
    copies = Stager().copy(found, [True] * len(found))
    assert_same_bits(build(copies.twins, copies.wait), Rebuilding(values.codes, values.scales))


def test_two_elements_that_change_places_under_the_copy(device):
    weights = torch.arange(99_999, dtype=torch.float64).to(device)
    late = Stager().copy([weights], [True]).late
    weights.data[4:6].copy_(weights[4:6].flip(0))
    backend(device).synchronize(device)
    assert late.torn() == [0]


def test_a_weight_that_is_swapped_away_and_back_under_the_copy(device):
    weights = torch.ones(999, device=device)
    late = Stager().copy([weights], [True]).late
    weights.data.mul_(2)
    backend(device).synchronize(device)
    late.enqueued().wait_on_host()
    weights.data.div_(2)
    backend(device).synchronize(device)
    assert late.torn() == [0]


def test_weights_may_be_replaced_while_they_are_copied(tmp_path, device):
    run, checkpointer = warmed_up(tmp_path, device)
    replacements = [torch.zeros_like(it) for it in run.model.parameters()]
    with copy_held(device):
        checkpointer.save()
        for parameter, replacement in zip(run.model.parameters(), replacements, strict=True):
            parameter.data = replacement
            torch.zeros_like(replacement)
        run.optimizer.state.clear()
        backend(device).current_stream(device).synchronize()
    checkpointer.close()
    assert_resumes(tmp_path, 2, device)


def test_it_changes_nothing_for_a_model_on_the_host(tmp_path):
    run, checkpointer = warmed_up(tmp_path, host := torch.device("cpu"))
    checkpointer.save()
    weight(run).data.zero_()
    checkpointer.close()
    assert_resumes(tmp_path, 2, host)
