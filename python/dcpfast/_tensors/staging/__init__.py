"""Takes a snapshot in host memory, to be written while training goes on."""

import contextlib
import ctypes
import functools
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from dcpfast._tensors import devices, pinning
from dcpfast._tensors.devices import Fence
from dcpfast._tensors.pinning import Arena
from dcpfast._tensors.staging.late import LateCopies
from dcpfast._tensors.staging.outline import outline
from dcpfast._tensors.staging.placement import Placement, signature_of

# A state that grows a little fits its arena again. One that has shrunk by much gets a new one.
_HEADROOM, _MOST_UNUSED = 1 << 20, 128 << 20


class Copies(NamedTuple):
    twins: list[torch.Tensor]
    """They may not be read before `copied` is passed and the `late` ones have been checked."""
    copied: Fence
    late: LateCopies | None

    def wait(self) -> None:
        for fence in [self.copied] if self.late is None else [self.copied, self.late.enqueued()]:
            fence.wait_on_host()


class _Room(NamedTuple):
    placement: Placement
    arena: Arena
    memory: torch.Tensor
    twins: list[torch.Tensor]


class Stager:
    """Keeps an arena from one snapshot to the next.

    DCP does not say when a save has ended, so an arena is used again only once every tensor that
    viewed it has died. An owner that knows passes `is_one_at_a_time`, and keeps its twins.
    """

    def __init__(self, is_one_at_a_time: bool = False) -> None:
        self._is_one_at_a_time = is_one_at_a_time
        self._leases: dict[Arena, Callable[[], object]] = {}
        self._room: _Room | None = None
        self._ahead: Future[Arena] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The process executor pickles the writer, and has no use for the arena.
        return Stager, ()

    def release(self) -> None:
        """An arena that a snapshot still uses is freed with that."""
        self.await_pinning()
        self._leases, self._room = {}, None

    def close(self) -> None:
        self._room = None
        self._collect_dead_snapshots()
        self.release()

    @property
    def is_pinned(self) -> bool:
        return any(arena.pinned_size for arena in self._leases)

    def prepare(self, sources: list[torch.Tensor]) -> None:
        """Has another thread pin an arena, for a first snapshot of such arrays."""
        if not self.is_pinned:
            needed = Placement(sources, [False] * len(sources))
            self._ahead = pinning.in_background(functools.partial(_arena_for, needed))

    def await_pinning(self, timeout: float | None = pinning.TIMEOUT) -> None:
        """A thread that is still in CUDA when Python ends would abort the process."""
        ahead, self._ahead = self._ahead, None
        # The snapshot that needs the arena tries again, and reports a failure.
        with contextlib.suppress(Exception):
            if ahead is not None:
                self._leases[ahead.result(timeout)] = lambda: None

    def stage(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], Fence]:
        """Returns a copy of a state dict, and the fence before which it may not be read."""
        found: list[torch.Tensor] = []
        builds = {key: outline(value, str(key), found) for key, value in state.items()}
        copies = self.copy(found, [False] * len(found))
        return {
            key: build(copies.twins, copies.wait) for key, build in builds.items()
        }, copies.copied

    @torch.no_grad()
    def copy(self, sources: list[torch.Tensor], is_late: Sequence[bool]) -> Copies:
        """Copies the arrays that are on the host, and enqueues the rest on the current streams.

        One on a device that `is_late` is left to the `LateCopies`.
        """
        placement, arena, memory, twins = self._room_for(sources, is_late)
        # A snapshot that was dropped early may still be landing.
        while arena.uses:
            arena.uses[-1].wait_on_host()
            arena.uses.pop()
        try:
            placement.copy_early(sources, twins, memory)
        finally:
            # Values that are not tensors may hold some, whose copies stay on the device.
            arena.uses.append(copied := Fence.after(devices.devices_in_use(placement.devices)))
        if not placement.late:
            return Copies(twins, copied, None)
        late = LateCopies(
            {n: sources[n].detach() for n in placement.late},
            {n: twins[n] for n in placement.late},
            functools.partial(placement.copy_late, memory=memory),
            arena,
        )
        return Copies(twins, copied, late)

    def _room_for(self, sources: list[torch.Tensor], is_late: Sequence[bool]) -> _Room:
        if self._room and self._room.placement.signature == signature_of(sources, is_late):
            return self._room
        self._room = None
        arena, lease = self._lease(placement := Placement(sources, is_late))
        memory = torch.frombuffer(lease, dtype=torch.uint8)
        room = _Room(placement, arena, memory, placement.twins(sources, lease))
        self._room = room if self._is_one_at_a_time else None
        return room

    def _lease(self, needed: Placement) -> tuple[Arena, Any]:
        """Returns an arena, and a buffer on it that each of the snapshot's tensors keeps alive."""
        self.await_pinning(None)
        if not self._is_one_at_a_time and all(lease() for lease in self._leases.values()):
            self._collect_dead_snapshots()
        leases = {} if self._is_one_at_a_time else self._leases
        busy = {arena: lease for arena, lease in leases.items() if lease()}
        fitting = [one for one in self._leases if one not in busy and _fits(one, needed)][:1]
        # This frees the others before a new one is made.
        self._leases = leases = busy
        arena = fitting[0] if fitting else _arena_for(needed)
        lease = (ctypes.c_char * arena.size).from_address(arena.address)
        vars(lease)["arena"] = arena
        self._leases = busy | {arena: weakref.ref(lease)}
        return arena, lease

    def _collect_dead_snapshots(self) -> None:
        """Older versions of DCP leave the tensors that they have flattened in a reference cycle."""
        if any(lease() for lease in self._leases.values()):
            gc.collect()


def _arena_for(needed: Placement) -> Arena:
    size, pinned_size = (
        size and size + _HEADROOM for size in (needed.size or 1, needed.pinned_size)
    )
    return Arena(size, pinned_size, next(iter(needed.devices), None))


def _fits(arena: Arena, needed: Placement) -> bool:
    is_about_as_large = needed.size <= arena.size <= needed.size + _MOST_UNUSED
    return is_about_as_large and needed.pinned_size <= arena.pinned_size
