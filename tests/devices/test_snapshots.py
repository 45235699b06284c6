"""Snapshots of a device's tensors: one pinned arena, and no wait on the host."""

import gc
import multiprocessing
import re
import shutil
import threading
import time
from pathlib import Path
from unittest import mock

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastWriter
from dcpfast._tensors.deferred import deferred, resolved
from dcpfast._tensors.staging import Stager
from support.checkpoints import assert_same, loaded_like, random_bits
from support.devices import Training, assert_resumes, backend, held, mixed, on, sizes_of
from support.jobs import wait_until
from support.simulator.machine import machine
from support.subclasses import Quantized, Rebuilding, assert_same_bits, quantized
from support.warned import warns_only


def test_async_save_returns_before_the_device_has_copied(path, device, small_pieces):
    state, writer = on(device, mixed()), FastWriter(path)
    dcp.async_save(state, storage_writer=writer).result()
    state = on(device, mixed(9))
    state["plain0"].clone().zero_()
    with held(device):
        done = dcp.async_save(state, storage_writer=writer)
        state["plain0"].zero_()
    done.result()
    assert_same(loaded_like(mixed(), path, dcp.FileSystemReader), mixed(9))


def test_a_planner_sees_a_snapshot_that_has_landed(path, device):
    class Doubling(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner({"w": state_dict["w"] * 2}, storage_meta, is_coordinator)

    class OwnMeta(FastWriter):
        def storage_meta(self):
            return None

    state = {"w": torch.randn(99)}
    for writer in (FastWriter, OwnMeta):
        dcp.async_save(on(device, state), storage_writer=writer(path), planner=Doubling()).result()
        assert_same(loaded_like(state, path)["w"], state["w"] * 2)


def test_a_snapshot_has_landed_for_any_other_caller(path, device):
    assert_same(FastWriter(path).stage(on(device, mixed())), mixed())
    stock, stager = dcp.FileSystemWriter(path), FastWriter(path)
    if "async_stager" in dcp.async_save.__wrapped__.__code__.co_varnames:
        dcp.async_save(on(device, mixed(3)), storage_writer=stock, async_stager=stager).result()
        assert_same(loaded_like(mixed(), path), mixed(3))


@pytest.mark.parametrize("kind", [Quantized, Rebuilding])
def test_a_subclass_even_if_it_copies_its_tensors_when_it_is_built(path, device, kind):
    values = quantized(30, 20)
    staged = FastWriter(path).stage({"q": kind(*on(device, vars(values)).values())})
    assert_same_bits(staged["q"], kind(values.codes, values.scales))


def test_a_snapshot_that_was_dropped_cannot_land_on_the_next(device):
    stager, other = Stager(), backend(device).Stream(device)
    stager.stage(on(device, {"w": torch.ones(999)}))
    with backend(device).stream(other):
        staged, copied = stager.stage(on(device, {"w": torch.zeros(999)}))
    copied.wait_on_host()
    backend(device).synchronize(device)
    assert not staged["w"].any()


def test_a_deferred_value_may_be_read_on_any_stream(device):
    number = deferred([on(device, {"n": torch.ones(())})["n"]], lambda found: found[0].item())
    with backend(device).stream(backend(device).Stream(device)):
        assert resolved({"a": [number]}) == {"a": [1]}


def test_an_arena_is_unpinned_only_after_its_copies(device):
    source = random_bits((1 << 20,)).to(device)
    Stager().stage({"w": source})
    assert_same(source, random_bits((1 << 20,)))


def resident_mib():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.one_order
def test_the_arena_is_exact_and_is_freed_by_close(path, device):
    """torch's allocator would take twice as much for these tensors, and keep it."""
    state = {str(n): torch.ones((8 << 20) + 1, dtype=torch.uint8).to(device) for n in range(12)}
    state["tied"], writer = state["0"], FastWriter(path)
    writer.stage({"warm": state["0"][:99]})
    before = resident_mib()
    addresses = {writer.stage(state)["0"].data_ptr() for _ in range(3)}
    assert len(addresses) == 1 and 90 < resident_mib() - before < 104
    assert device.type == "sim" or writer.stage(state)["0"].is_pinned()
    writer.close()
    assert resident_mib() - before < 8


@pytest.mark.simulated
def test_only_what_comes_from_a_device_is_pinned(path, device):
    state = on(device, {"w": torch.ones(1 << 20)}) | {"offloaded": torch.ones(4 << 20)}
    assert_same((writer := FastWriter(path)).stage(state), state)
    (size,) = sizes_of("pin")
    assert 4 << 20 <= size <= 5 << 20
    writer.close()
    assert size not in torch.sim.cudart().registered.values()


def test_a_forked_worker_may_drop_the_arena_and_its_events(path, device):
    (writer := FastWriter(path)).stage(state := on(device, mixed()))
    worker = multiprocessing.get_context("fork").Process(target=writer.close)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert_same(writer.stage(state), mixed())


def test_training_goes_on_if_pinning_fails(tmp_path, device, monkeypatch):
    runtime = backend(device).cudart()
    register = runtime.cudaHostRegister
    if device.type == "sim":
        monkeypatch.setattr(runtime, "can_pin", False)
    else:
        # A real failure, since CUDA also reports one at the same thread's next kernel launch.
        monkeypatch.setattr(runtime, "cudaHostRegister", lambda *given: register(0, *given[1:]))
    checkpointer = (run := Training(device)).checkpointer(tmp_path, every=1)
    with pytest.warns(RuntimeWarning, match="could not be pinned") as caught:
        run.train(3, checkpointer.step)
    checkpointer.close()
    assert sum("could not be pinned" in str(it.message) for it in caught) == 1
    monkeypatch.undo()
    assert_resumes(tmp_path, 3, device)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_checkpointers_save_makes_the_host_wait_for_nothing(tmp_path, device, overlap):
    run, scaler = Training(device), torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))
    run.state |= {"amp": {"scaler": scaler}, "average": torch.zeros(5, device=device)}
    with run.checkpointer(tmp_path, every=2, overlap=overlap) as checkpointer:
        run.train(3, checkpointer.step)
        run.state["average"].add_(1), scaler.update(4.0)
        checkpointer.wait()
        with held(device):
            run.train(1, checkpointer.step)
            run.state["average"].add_(1), scaler.update(8.0)
            run.train(1, checkpointer.step)
    with warns_only("not asked for"):
        assert_resumes(tmp_path, 5, device)
    shutil.rmtree(tmp_path / "step-000005")
    with warns_only("not asked for"):
        assert_resumes(tmp_path, 4, device)
    found = {"amp": {"scaler": torch.amp.GradScaler(device.type)}, "average": None}
    dcpfast.load(tmp_path / "step-000004", Training(device).model, state=found)
    assert found["amp"]["scaler"].state_dict() == scaler.state_dict() | {"scale": 4.0}
    assert found["average"].device == device and found["average"].tolist() == [1] * 5


def test_a_save_in_flight_ends_though_training_is_stuck(tmp_path, device):
    seen = torch.arange(4).to(device)
    run, own = Training(device), {"seen": seen, "nested": {"seen": seen}}
    with run.checkpointer(tmp_path, every=2, per_rank=own) as checkpointer:
        run.train(4, checkpointer.step)
        with held(device, seconds=5):
            wait_until(lambda: checkpointer.stats and checkpointer.stats.step == 4)
    found = {"seen": torch.zeros_like(seen), "nested": None}
    dcpfast.load(tmp_path / "step-000004", Training(device).model, per_rank=found)
    assert found["seen"].device == found["nested"]["seen"].device == device
    assert_same(found, own)


@pytest.mark.simulated
def test_a_checkpointer_pins_once_and_unpins_when_it_is_closed(tmp_path, device):
    gc.collect()
    pinned = dict(torch.sim.cudart().registered)
    checkpointer = (run := Training(device)).checkpointer(tmp_path, every=1)
    run.train(4, checkpointer.step)
    assert len(machine.logged("pin")) == 1 and torch.sim.cudart().registered != pinned
    checkpointer.close()
    assert torch.sim.cudart().registered == pinned
    assert_resumes(tmp_path, 4, device)


@pytest.mark.simulated
def test_the_first_step_pins_for_the_first_save(tmp_path, device):
    with (run := Training(device)).checkpointer(tmp_path, rescue=False) as checkpointer:
        run.train(1, checkpointer.step)
        wait_until(lambda: machine.logged("pin"))
        run.train(2, checkpointer.step)
        checkpointer.save()
    assert len(machine.logged("pin")) == 1
    assert_resumes(tmp_path, 3, device)


def test_pinning_ahead_calls_no_state_dict_and_ends_with_the_block(tmp_path, device, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.3)
        touched.append(arguments[1])

    run, entry, touched = Training(device), mock.Mock(["state_dict", "load_state_dict"]), []
    run.state["entry"], entry.state_dict.return_value = entry, {}
    monkeypatch.setattr("dcpfast._tensors.pinning._touch", slowly)
    with run.checkpointer(tmp_path) as checkpointer:
        run.train(1, checkpointer.step)
    assert entry.state_dict.call_count == 1 and len(touched) == 1


def test_an_exception_waits_for_pinning_only_until_the_deadline(tmp_path, device, monkeypatch):
    def stuck(_):
        is_pinning.set()
        released.wait()
        raise MemoryError

    run, is_pinning, released = Training(device), threading.Event(), threading.Event()
    monkeypatch.setattr("dcpfast._tensors.staging._arena_for", stuck)
    with pytest.raises(KeyError), run.checkpointer(tmp_path, deadline=2) as checkpointer:
        run.train(1, checkpointer.step)
        assert is_pinning.wait(10)
        started = time.monotonic()
        raise KeyError
    released.set()
    assert time.monotonic() - started < 4


def test_a_failure_to_pin_ahead_is_not_the_saves(tmp_path, device, monkeypatch):
    touch = mock.Mock(side_effect=[MemoryError, None])
    monkeypatch.setattr("dcpfast._tensors.pinning._touch", touch)
    with (run := Training(device)).checkpointer(tmp_path, every=2) as checkpointer:
        run.train(2, checkpointer.step)
    assert touch.call_count == 2
    assert_resumes(tmp_path, 2, device)
