"""These tests run on the simulated device, or with `--device=cuda` on a real one."""

import gc
import os
import threading

import pytest
import torch
import torch._dynamo
from support import simulator
from support.devices import settle
from support.simulator.machine import DEVICES, ORDERS, machine


def pytest_addoption(parser):
    parser.addoption("--device", choices=["sim", "cuda"], default="sim")


def pytest_configure(config):
    if config.getoption("device") == "sim" and simulator.is_supported():
        simulator.install()
    # With CUDA's default of 8 hardware queues, a held stream may hold up another.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("device") == "sim":
        orders = ORDERS[:1] if metafunc.definition.get_closest_marker("one_order") else ORDERS
        metafunc.parametrize("device", range(len(orders)), ids=orders, indirect=True)


def pytest_collection_finish():
    # So that the full collection after each test need not walk torch's objects.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "sim" and not simulator.is_supported():
        pytest.skip("this torch cannot have a device that is made in Python")
    if item.config.getoption("device") != "sim" and item.get_closest_marker("simulated"):
        pytest.skip("it looks inside the simulated device")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The last device, while the first stays current."""
    threads = threading.enumerate()
    if request.config.getoption("device") == "cuda":
        yield (last := torch.device("cuda", torch.cuda.device_count() - 1))
        torch.cuda.synchronize(last)
        settle(threads)
        return
    monkeypatch.setattr("dcpfast._compat.has_context", torch.sim.has_context)
    pinned = set(torch.sim.cudart().registered)
    machine.reset(request.param)
    yield torch.device("sim", DEVICES - 1)
    settle(threads)
    for index in range(DEVICES):
        torch.sim.synchronize(index)
    assert not machine.faults
    assert set(torch.sim.cudart().registered) <= pinned, "pinned memory has outlived the test"


@pytest.fixture
def other_device(device):
    if device.index == 0:
        pytest.skip("there is only one device")
    return torch.device(device.type, 0)


@pytest.fixture
def small_pieces(monkeypatch):
    """So that small tensors are cut into pieces, and the ring goes round."""
    monkeypatch.setattr("dcpfast._tensors.ring.SLOT_BYTES", 8192)
    monkeypatch.setattr("dcpfast._tensors.ring.SMALL_BYTES", 512)
