"""Copies between host buffers and tensors on any device. A copy may finish asynchronously."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from dcpfast._tensors.arrays import bits_of

# A transposing copy goes in strips: their least width, and the fewest elements worth a call.
_STRIP_WIDTH = 64
_STRIP_ELEMENTS = 1 << 16

Fence = Callable[[], None]
"""A function that waits until a group of copies has finished."""


class Event(Protocol):
    def synchronize(self) -> None: ...


class Link(Protocol):
    """Copies tensors to and from one device."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None: ...

    def record(self) -> Event | None:
        """Returns an event that follows every copy so far, or None if all have finished."""


class _Blocking:
    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        for into, strip in _strips(target, source):
            into.copy_(strip)

    def record(self) -> None:
        return None


def _strips(target: torch.Tensor, source: torch.Tensor) -> Iterable[tuple[torch.Tensor, ...]]:
    """Splits a transposing copy into strips.

    torch copies along the target's rows, and narrow rows keep a transposed source in the cache.
    """
    if target.numel() <= _STRIP_ELEMENTS or (dim := _innermost(target)) == _innermost(source):
        return [(target, source)]
    width = max(_STRIP_WIDTH, _STRIP_ELEMENTS * target.size(dim) // target.numel())
    return zip(target.split(width, dim), source.split(width, dim), strict=True)


def _innermost(tensor: torch.Tensor) -> int:
    return min((dim for dim, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


class _Queued:
    """Copies on the device's current stream.

    That orders them after the caller's work and before its later work, and lets a temporary be
    freed as soon as its copy is queued.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record(self) -> Event:
        return torch.accelerator.current_stream(self._device).record_event()


def link_to(device: torch.device) -> Link:
    has_streams = hasattr(getattr(torch, device.type, None), "Stream")
    return _Queued(device) if device.type != "cpu" and has_streams else _Blocking()


class Copies:
    """Tracks started copies. A host buffer stays in use until their fence has returned."""

    def __init__(self) -> None:
        self._links: dict[torch.device, Link] = {}

    def start(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # A lazy conjugation or negation would be applied on the host, before the bytes arrive.
        source = source.resolve_conj().resolve_neg()
        if target.dtype is source.dtype and not (target.is_conj() or target.is_neg()):
            # Copying as integers keeps every bit, and works for dtypes that have no copy kernel.
            bits = bits_of(source.dtype)
            target, source = target.view(bits), source.view(bits)
        device = source.device if target.is_cpu else target.device
        if device not in self._links:
            self._links[device] = link_to(device)
        self._links[device].copy(target, source)

    def fence(self) -> Fence:
        """Returns a function that waits for the copies started since the last fence."""
        events = [event for link in self._links.values() if (event := link.record()) is not None]
        self._links.clear()

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait
