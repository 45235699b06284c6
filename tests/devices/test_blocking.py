"""`dcp.save` and `dcp.load` of tensors on a device, through the ring."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CorruptCheckpoint, _native
from dcpfast._io import ring_reading
from dcpfast._tensors import ring
from support.checkpoints import (
    WRITERS,
    assert_same,
    blank,
    damage,
    fails_with,
    load,
    loaded_like,
    random_bits,
    save,
)
from support.devices import backend, blank_on, busy, mixed, on, sizes_of
from support.simulator.machine import machine
from support.subclasses import Quantized, assert_same_bits, quantized


@pytest.mark.parametrize(
    "options",
    [{}, {"thread_count": 1}, {"single_file_per_rank": False}, {"stock_file_names": True}],
    ids=str,
)
def test_stock_reads_what_is_saved(path, device, small_pieces, options):
    save(on(device, mixed()), path, **options)
    assert_same(loaded_like(mixed(), path, dcp.FileSystemReader), mixed())


@WRITERS
def test_a_load_has_landed_for_every_stream_when_it_returns(path, device, small_pieces, writer):
    save(mixed(), path, writer)
    load(found := on(device, mixed(50)), path)
    with backend(device).stream(backend(device).Stream(device)):
        assert_same(found, mixed())


@pytest.mark.one_order
def test_more_than_the_ring_holds_at_its_real_size(path, device):
    state = mixed(scale=12) | {"huge": random_bits((ring.SLOTS * ring.SLOT_BYTES // 4 + 9,))}
    save(on(device, state), path)
    load(
        found := {
            k: torch.empty_like(it, device=device) if torch.is_tensor(it) else 1
            for k, it in state.items()
        },
        path,
    )
    assert_same(found, state)


def test_a_slot_is_filled_again_only_once_it_has_been_written(path, device, small_pieces):
    state = {"long": random_bits((200_000,))}
    save(on(device, state), path, thread_count=1)
    assert_same(loaded_like(state, path), state)


def test_copies_follow_the_work_on_the_callers_stream(path, device):
    with backend(device).stream(backend(device).Stream(device)):
        tensor = torch.zeros(1 << 18, device=device)
        busy(device)
        save({"t": tensor.fill_(7)}, path)
        busy(device)
        load({"t": tensor.fill_(1)}, path)
        assert tensor.cpu().eq(7).all()


def test_views_with_gaps_or_signs(path, device, small_pieces):
    def views(whole, numbers):
        gaps = {"columns": whole[:, 3:40:2], "one": whole[:1, 1], "rows": whole[5::3, 41:]}
        return gaps | {"conjugate": numbers[0].conj(), "negative": numbers[1].conj().imag}

    whole, numbers = random_bits((60, 50)), torch.randn(2, 700, dtype=torch.cfloat)
    save(views(whole.to(device), numbers.to(device)), path)
    assert_same(loaded_like(views(whole, numbers), path), views(whole, numbers))
    found = torch.zeros(60, 50, device=device), torch.zeros_like(numbers, device=device)
    load(views(*found), path)
    assert_same(views(*(it.cpu() for it in found)), views(whole, numbers))
    assert not found[0].cpu()[:, 4].any()


@pytest.mark.filterwarnings("ignore::dcpfast.LossyCastWarning")
@pytest.mark.parametrize("wanted", [torch.float64, torch.bfloat16])
def test_casts_happen_on_the_device(path, device, small_pieces, wanted):
    state = {"odd": torch.ones(3).bool(), "small": torch.randn(9), "large": torch.randn(70, 99)}
    save(state, path)
    found = {key: torch.zeros_like(it, dtype=wanted, device=device) for key, it in state.items()}
    load(found, path)
    assert_same(found, {key: it.to(wanted) for key, it in state.items()})
    assert "a temporary for a copy" not in machine.logged("allocate")


def test_subclasses_and_tensors_on_the_host_among_them(path, device, small_pieces):
    def state(seed, place):
        first, second = quantized(90, 70, seed=seed), quantized(3, 4, seed=seed + 1)
        moved = (Quantized(it.codes.to(place), it.scales.to(place)) for it in (first, second))
        return dict(zip("ab", moved, strict=True)) | {"host": random_bits((80, 70), seed=seed).t()}

    save(state(0, device), path)
    load(found := state(5, device), path)
    assert_same_bits(found, state(0, "cpu"))


@pytest.mark.parametrize("is_plain", [True, False])
def test_of_two_keys_on_one_memory_the_later_wins(path, device, is_plain):
    later = quantized(4, 4)
    save({"a": torch.ones(4, 4), "b": later.values() if is_plain else later}, path)
    load(dict.fromkeys("ab", found := torch.zeros(4, 4, device=device)), path)
    assert_same(found, later.values())


class Tagged(torch.Tensor):
    pass


def test_the_later_wins_if_it_is_filled_by_torch(path, device):
    save({"a": torch.ones(4), "b": torch.zeros(4)}, path)
    found = torch.full([4], 5.0, device=device)
    load({"a": found, "b": found.as_subclass(Tagged)}, path)
    assert not found.cpu().any()


def test_planners_that_hand_out_one_buffer_again_and_again(path, device):
    state = {str(n): random_bits((9,), seed=n) for n in range(5)}
    buffer, seen = torch.zeros(9, device=device), []

    class Saving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return buffer.copy_(super().resolve_data(item))

    class Loading(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            seen.append(buffer.clone())
            return buffer

    save(on(device, state), path, planner=Saving())
    assert_same(loaded_like(state, path), state)
    load(blank(state), path, planner=Loading())
    assert_same([*seen[1:], buffer], [*state.values()])


def test_a_tensor_has_landed_for_every_stream_when_it_is_committed(path, device, small_pieces):
    class Looking(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            with backend(device).stream(side):
                seen[item.dest_index.fqn] = tensor.cpu()

    seen, side = {}, backend(device).Stream(device)
    save(mixed(), path)
    load(on(device, mixed(50)), path, planner=Looking())
    assert len(seen) > 20
    assert_same(seen, {key: mixed()[key] for key in seen})


def test_damage_is_found_while_other_slots_are_being_read(path, device, small_pieces):
    save(mixed(), path)
    damage(path, "plain2")
    with fails_with(CorruptCheckpoint, "plain2"):
        load(on(device, mixed(50)), path)


def test_large_tensors_go_into_several_files_at_once(path, device, small_pieces, monkeypatch):
    class Spy:
        def __init__(self, *arguments, **options):
            self._core = writer(*arguments, **options)

        def write(self, pieces, may_change):
            lanes.append({piece.lane for piece in pieces})
            return self._core.write(pieces, may_change)

        def __getattr__(self, name):
            return getattr(self._core, name)

    writer, lanes = _native.Writer, []
    monkeypatch.setattr(_native, "Writer", Spy)
    save(on(device, {str(n): random_bits((9000,)) for n in range(4)}), path, thread_count=4)
    assert lanes[:15] == [{0, 1, 2, 3}] * 15
    assert len([*path.glob("*.distcp")]) == 4


def test_a_load_reads_ahead_of_what_it_copies(path, device, small_pieces, monkeypatch):
    def note(event, function, *arguments):
        events.append(event)
        return function(*arguments)

    state, events = {"long": random_bits((40_000,))}, []
    save(state, path)
    monkeypatch.setattr(
        ring_reading, "_SlotRead", functools.partial(note, "read", ring_reading._SlotRead)
    )
    deliver = ring_reading.RingReader._deliver
    monkeypatch.setattr(ring_reading.RingReader, "_deliver", lambda *it: note("copy", deliver, *it))
    load(blank_on(device, state), path)
    assert events[:9] == ["read"] * 6 + ["copy", "read", "copy"]


@pytest.mark.simulated
def test_small_tensors_share_a_copy(path, device):
    state = {str(n): random_bits((100 + n,), seed=n) for n in range(300)}
    on_device, found = on(device, state), blank_on(device, state)
    machine.calls.clear()
    save(on_device, path)
    load(found, path)
    total = sum(tensor.nbytes for tensor in state.values())
    # The save's check takes the digest's coefficients up, and one sum for each tensor down.
    assert sizes_of("download") == [total, 8 * len(state)]
    assert sizes_of("upload") == [16 << 10, total]
    assert max(sizes_of("allocate")) < 5 << 20
    assert_same(found, state)


@pytest.mark.simulated
def test_a_ring_that_cannot_be_pinned_still_works(path, device, small_pieces, monkeypatch):
    monkeypatch.setattr(torch.sim.cudart(), "can_pin", False)
    with pytest.warns(RuntimeWarning, match="could not be pinned"):
        save(on(device, mixed()), path)
        load(found := on(device, mixed(50)), path)
    assert_same(found, mixed())
