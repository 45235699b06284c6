"""The ring, against a device whose copies land only when their event is awaited, and a real GPU."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CorruptCheckpoint, FastWriter
from dcpfast._tensors import devices, ring
from support.checkpoints import (
    WRITERS,
    assert_same,
    damage,
    fails_with,
    load,
    loaded_like,
    random_bits,
    save,
)


class SlowDevice:
    """One stream. A host buffer that is used too early shows as wrong bytes."""

    def __init__(self):
        self.queue = []
        self.landed = 0
        self.most_events_pending = 0
        self.events = []

    def copy(self, target, source):
        self.queue.append((target, source))

    def record(self):
        self.events.append(len(self.queue))
        pending = sum(event > self.landed for event in self.events)
        self.most_events_pending = max(self.most_events_pending, pending)
        return SlowEvent(self, len(self.queue))


class SlowEvent:
    def __init__(self, device, position):
        self.device, self.position = device, position

    def synchronize(self):
        for target, source in self.device.queue[self.device.landed : self.position]:
            target.copy_(source)
        self.device.landed = max(self.device.landed, self.position)


@pytest.fixture
def device(monkeypatch, small_ring):
    double = SlowDevice()
    monkeypatch.setattr(devices, "link_to", lambda device: double)
    return double


def turned(seed, sizes=((90, 70), (3, 2), (2, 5000), (40, 9), (7, 7), (200, 31))):
    """Tensors that have to take the ring, between some that do not."""
    state = {}
    for n, size in enumerate(sizes):
        state[f"turned{n}"] = random_bits(size, seed=seed + n).t()
        state[f"plain{n}"], state[f"value{n}"] = random_bits(size, seed=seed - n), seed
    return state


def test_a_save_waits_for_each_copy_while_the_next_is_under_way(path, device):
    save(turned(10), path)
    assert len(device.events) > 2 * ring.SLOTS and device.most_events_pending == 2
    assert_same(loaded_like(turned(10), path, dcp.FileSystemReader), turned(10))


@WRITERS
def test_a_load_reads_ahead_and_ends_with_every_copy_landed(path, device, writer):
    save(turned(10), path, writer)
    found = turned(50)
    load(found, path)
    assert device.most_events_pending == ring.SLOTS and device.landed == len(device.queue)
    assert_same(found, turned(10))


def test_a_tensor_has_landed_when_it_is_committed(path, device):
    class Looking(dcp.DefaultLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            seen[read_item.dest_index.fqn] = tensor.clone()

    seen = {}
    save(turned(10), path)
    load(turned(50), path, planner=Looking())
    assert_same(seen, {key: value for key, value in turned(10).items() if "value" not in key})


def test_a_failed_load_leaves_no_copy_under_way(path, device):
    save(turned(10), path)
    damage(path, "turned5")
    with fails_with(CorruptCheckpoint):
        load(turned(50), path)
    assert device.landed == len(device.queue)


def test_a_snapshot_has_landed_when_staging_returns(path, device):
    assert_same(FastWriter(path).stage(turned(10)), turned(10))
    assert device.queue


def on_gpu(state):
    return {k: v.cuda() if isinstance(v, torch.Tensor) else v for k, v in state.items()}


@pytest.mark.gpu
class TestGpu:
    SIZES = ((9000, 7000), (3, 2), (0, 4), (40, 9))

    def test_round_trip_of_tensors_larger_than_the_ring(self, path):
        state = turned(10, self.SIZES) | {"conjugate": torch.randn(99, dtype=torch.cfloat).conj()}
        save(on_gpu(state), path)
        assert_same(loaded_like(state, path, dcp.FileSystemReader), state)
        found = on_gpu(turned(50, self.SIZES))
        load(found, path)
        assert_same(found, turned(10, self.SIZES))

    def test_copies_follow_the_work_on_the_callers_stream(self, path):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1 << 24, device="cuda")
            torch.cuda._sleep(10**9)
            save({"t": tensor.fill_(7)}, path)
            torch.cuda._sleep(10**9)
            load({"t": tensor.fill_(1)}, path)
            assert bool((tensor == 7).all())

    def test_the_last_device_while_another_is_current(self, path):
        tensor = torch.randn(1 << 24, device=f"cuda:{torch.cuda.device_count() - 1}")
        save({"t": tensor}, path)
        found = {"t": torch.zeros_like(tensor, dtype=torch.float64)}
        load(found, path)
        assert_same(found["t"], tensor.double())

    def test_async_save(self, path):
        state = on_gpu(turned(10, self.SIZES))
        done = dcp.async_save(state, storage_writer=FastWriter(path))
        state["plain0"].zero_()
        done.result()
        assert_same(loaded_like(state, path), turned(10, self.SIZES))
