"""Devices, their streams, and waiting for the work that is enqueued on them.

The current device is per thread, and a new thread starts on the first. A call of CUDA makes a
context on the current device, so every call here first makes the device that it concerns current.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dcpfast import _compat
from dcpfast.errors import CheckpointError

Streams = Mapping[torch.device, Any]
_LONGEST_PAUSE = 0.002
_RELAXED_CAPTURE = 2
"""`CU_STREAM_CAPTURE_MODE_RELAXED`."""


class _Patience(threading.local):
    gives_up: Callable[[float], bool] | None = None


_thread = _Patience()
_alive: "weakref.WeakSet[object]" = weakref.WeakSet()
_inherited: list[object] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))


def never_free_in_a_child(owner: object) -> None:
    """Freeing an event or pinned memory calls CUDA, which aborts a forked worker."""
    _alive.add(owner)


def backend_of(device: torch.device) -> Any:
    """Returns the device's module, such as `torch.cuda`."""
    return getattr(torch, device.type, None)


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Whether its work is asynchronous. Copies to and from any other device block."""
    return device.type != "cpu" and hasattr(backend_of(device), "Stream")


def with_streams(devices: Iterable[torch.device]) -> list[torch.device]:
    return sorted(filter(has_streams, set(devices)), key=lambda device: device.index)


def made_current(device: torch.device | None) -> contextlib.AbstractContextManager[object]:
    """Unlike `set_device`, going back makes no context on the device that was current before."""
    if device is None or not has_streams(device):
        return contextlib.nullcontext()
    backend = backend_of(device)
    is_current = backend.current_device() == device.index
    return contextlib.nullcontext() if is_current else backend.device(device)


def current_stream(device: torch.device) -> Any:
    # CUDA's own events are preferred: torch.Event calls set_device when it is recorded or freed.
    find = getattr(backend_of(device), "current_stream", torch.accelerator.current_stream)
    return find(device)


@functools.cache
def own_stream(device: torch.device, purpose: str) -> Any:
    """One for each purpose, since torch hands out 32 streams in turn, and NCCL has some of them."""
    with made_current(device):
        return backend_of(device).Stream(device)


def own_streams(devices: Iterable[torch.device], purpose: str) -> Streams:
    return {device: own_stream(device, purpose) for device in with_streams(devices)}


@contextlib.contextmanager
def using(streams: Streams) -> Iterator[None]:
    """Makes these the thread's current streams, and the first one's device its current device."""
    with made_current(next(iter(streams), None)):
        previous = {device: current_stream(device) for device in streams}
        try:
            _set_streams(streams)
            yield
        finally:
            _set_streams(previous)


def _set_streams(streams: Streams) -> None:
    for device, stream in streams.items():
        with made_current(device):
            backend_of(device).set_stream(stream)


def is_capturing() -> bool:
    """Whether the current stream records its work into a graph, and does not run it."""
    device = _compat.accelerator()
    if device is None or not _compat.has_context(device):
        return False
    return bool(getattr(backend_of(device), "is_current_stream_capturing", bool)())


def ignore_captures(device: torch.device) -> None:
    """By default, most of this thread's calls of CUDA would fail another thread's capture."""
    if _compat.is_nvidia(device):
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def devices_in_use(of_tensors: Sequence[torch.device]) -> list[torch.device]:
    """Adds the current device if the process uses it: a model on the CPU may compute there."""
    current = _compat.accelerator()
    is_used = current is not None and _compat.has_context(current)
    return with_streams([*of_tensors, current] if current and is_used else of_tensors)


def device_to_pin_for(tensors: Iterable[torch.Tensor | None]) -> torch.device | None:
    """Returns one of their devices, if they have any. None stands for a tensor yet unknown."""
    found = {None if tensor is None else tensor.device for tensor in tensors}
    known = with_streams(filter(None, found))
    return next(iter(known or (devices_in_use([]) if None in found else [])), None)


@contextlib.contextmanager
def giving_up(condition: Callable[[float], bool]) -> Iterator[None]:
    """Makes a wait of this thread for a device raise, once `condition` holds of its seconds."""
    _thread.gives_up = condition
    try:
        yield
    finally:
        _thread.gives_up = None


class Fence:
    """Follows all work that was enqueued on some streams when it was made.

    Attributes:
        streams: Those streams.
    """

    def __init__(self, streams: Streams) -> None:
        self.streams, self._events = streams, {}
        if streams:
            never_free_in_a_child(self)
        for device, stream in streams.items():
            with made_current(device):
                self._events[device] = stream.record_event()

    @classmethod
    def after(cls, devices: Iterable[torch.device]) -> "Fence":
        """Follows the current streams of these devices."""
        return cls({device: current_stream(device) for device in with_streams(devices)})

    def is_passed(self) -> bool:
        for device, event in self._events.items():
            with made_current(device):
                if not event.query():
                    return False
        return True

    def wait_on_host(self) -> None:
        """Polls, since `Event.synchronize` heeds no deadline and no signal, and spins on a core."""
        started = time.monotonic()
        while not self.is_passed():
            waited = time.monotonic() - started
            if _thread.gives_up is not None and _thread.gives_up(waited):
                raise CheckpointError(
                    f"the device had not finished its enqueued work after {waited:.1f} seconds"
                )
            time.sleep(min(waited / 8, _LONGEST_PAUSE))

    def hold_back_current_streams(self) -> None:
        """Makes the work that is enqueued from now on wait for it. The host does not wait."""
        for device, event in self._events.items():
            with made_current(device):
                current_stream(device).wait_event(event)


NO_WORK = Fence({})
