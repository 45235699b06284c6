"""Devices come from the tensors: several, none but the last, or some beside the CPU."""

import gc
import threading
import time

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastWriter
from support.checkpoints import assert_same
from support.devices import Training, assert_resumes, mixed, notes_of_crash, on, settle
from support.simulator.machine import machine

HOST = torch.device("cpu")


def go_through_everything(folder, *places):
    """Each way to resume must go on as the run that was left alone, dropout included."""

    def new(seed):
        return Training(*places, seed=seed, dropout=0.3)

    expected = new(0).train(5).contents()
    run = new(0).train(3)
    dcpfast.save(folder / "saved", run.model, run.optimizer)
    dcpfast.load(folder / "saved", (run := new(1)).model, run.optimizer)
    assert_same(run.train(2).contents(), expected)
    for name, options in {"rescued": {}, "plain": {"every": 3}, "aside": {"every": 3}}.items():
        checkpointer = (run := new(0)).checkpointer(
            folder / name, overlap=name == "aside", **options
        )
        notes_of_crash(checkpointer, lambda _, run=run, it=checkpointer: run.train(3, it.step))
        checkpointer.close()
        run = new(1)
        assert run.checkpointer(folder / name).resume() == 3
        assert_same(run.train(2).contents(), expected)


def test_nothing_touches_the_first_device(tmp_path, device):
    go_through_everything(tmp_path, device)
    dcp.async_save(on(device, mixed()), storage_writer=FastWriter(tmp_path / "async")).result()
    if device.type == "sim":
        assert machine.contexts == {device.index}
    assert getattr(torch, device.type).current_device() == 0


def test_a_model_on_two_devices(tmp_path, device, other_device):
    go_through_everything(tmp_path, device, other_device)


def test_a_model_that_is_partly_on_the_host(tmp_path, device):
    go_through_everything(tmp_path, HOST, device)


@pytest.mark.simulated
def test_a_run_on_the_host_leaves_every_device_alone(tmp_path):
    go_through_everything(tmp_path, HOST)
    assert not machine.contexts and not machine.calls


def leave_in_an_old_cycle(writer):
    cycle = [writer]
    cycle.append(cycle)
    gc.collect()


def leave_to_a_thread(writer):
    threading.Thread(target=lambda held: time.sleep(0.1), args=[writer]).start()


@pytest.mark.simulated
@pytest.mark.one_order
@pytest.mark.parametrize("leave", [leave_in_an_old_cycle, leave_to_a_thread])
def test_no_arena_is_left_to_be_unpinned_during_the_next_test(path, device, leave):
    threads, pinned = threading.enumerate(), dict(torch.sim.cudart().registered)
    dcp.async_save(on(device, mixed()), storage_writer=(writer := FastWriter(path))).result()
    assert torch.sim.cudart().registered != pinned
    leave(writer)
    del writer
    settle(threads)
    assert torch.sim.cudart().registered == pinned


def test_a_run_resumes_on_another_device(tmp_path, device, other_device):
    run = Training(device, dropout=0.3)
    with run.checkpointer(tmp_path, every=2) as checkpointer:
        run.train(2, checkpointer.step)
    expected = run.train(2).contents()
    run = Training(other_device, seed=1, dropout=0.3)
    assert run.checkpointer(tmp_path).resume() == 2
    assert_same(run.train(2).contents(), expected)


def test_the_same_step_is_not_written_twice(tmp_path, device):
    with (run := Training(device)).checkpointer(tmp_path, every=2) as checkpointer:
        run.train(2, checkpointer.step)
        checkpointer.wait()
        first = checkpointer.stats
        checkpointer.save()
    assert checkpointer.stats is first
    assert_resumes(tmp_path, 2, device)


def test_master_weights_are_matched_by_values_from_the_device(tmp_path, device):
    def build(order):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(9, 9, bias=False) for _ in "ab"))
        masters = [it.detach().to(device).requires_grad_() for it in model.parameters()]
        return model.to(device, torch.bfloat16), torch.optim.SGD(masters[::order], 0.1)

    (checkpointer := dcpfast.Checkpointer(tmp_path, *build(1))).save()
    checkpointer.close()
    dcpfast.load(tmp_path / "step-000000", *build(1))
    with pytest.raises(dcpfast.CheckpointError, match="order"):
        dcpfast.load(tmp_path / "step-000000", *build(-1))
