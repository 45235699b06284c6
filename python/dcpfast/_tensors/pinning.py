"""Host memory that a device can copy to and from while the host goes on."""

import concurrent.futures
import contextlib
import ctypes
import functools
import mmap
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from dcpfast._tensors import devices

_FOR_ALL_DEVICES = 1
"""`cudaHostRegisterPortable`."""
_UNPINNING_TIMEOUT = 10.0
_TOUCHING_THREADS, _LEAST_TOUCHED = 16, 16 << 20
_Result = TypeVar("_Result")
_never_unmapped: list[mmap.mmap] = []


def _warn_of_unpinned(size: int, reason: object) -> None:
    warnings.warn(
        f"{size / 2**20:,.0f} MiB of host memory could not be pinned ({reason}). dcpfast goes on "
        "without, so copies to and from the device are slower, and the host waits for them",
        RuntimeWarning,
        stacklevel=1,
    )


def buffer(size: int, device: torch.device | None) -> torch.Tensor:
    """Returns bytes from torch's allocator. For a device it pins them, and rounds their size up."""
    is_pinned = device is not None
    with torch.inference_mode(False), devices.made_current(device):
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        except RuntimeError as error:
            if not is_pinned:
                raise
            _warn_of_unpinned(size, str(error).partition("\n")[0])
            return buffer(size, None)


class Arena:
    """One stretch of host memory of an exact size. It is freed with its last reference.

    Attributes:
        uses: Follow the copies into it, which do not keep it alive.
    """

    def __init__(self, size: int, pinned_size: int, device: torch.device | None) -> None:
        """The first `pinned_size` bytes are for copies from devices, of which `device` is one."""
        self.size, self.pinned_size = size, pinned_size
        self.uses: list[devices.Fence] = []
        if device is not None and not hasattr(devices.backend_of(device), "cudart"):
            self._memory: object = (memory := buffer(size, device))
            self.address = memory.data_ptr()
            return
        self._memory = mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = _address_of(mapping)
        _advise(mapping, "MADV_HUGEPAGE", size)
        if device is None:
            return
        _touch(mapping, pinned_size)
        if _register(self.address, pinned_size, device):
            # Linux would copy every pinned page into each forked worker of a data loader.
            _advise(mapping, "MADV_DONTFORK", pinned_size)
            unpinning = mapping, self.address, device, self.uses, os.getpid()
            weakref.finalize(self, _unregister, *unpinning).atexit = False


def _advise(mapping: mmap.mmap, advice: str, size: int) -> None:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice), 0, size)


def _touch(mapping: mmap.mmap, size: int) -> None:
    """CUDA would fault the pages in on one thread, which takes eight times as long as a copy."""

    def touch(start: int) -> None:
        ctypes.memset(_address_of(mapping) + start, 0, min(starts.step, size - start))

    starts = range(0, size, max(-(-size // _TOUCHING_THREADS), _LEAST_TOUCHED))
    concurrent.futures.wait([in_background(functools.partial(touch, start)) for start in starts])


def _address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def _register(address: int, size: int, device: torch.device) -> bool:
    runtime = devices.backend_of(device).cudart()
    try:
        code = _call(
            lambda: runtime.cudaHostRegister(address, size, _FOR_ALL_DEVICES), device, None
        )
    except RuntimeError as error:
        _warn_of_unpinned(size, error)
        return False
    if code:
        _warn_of_unpinned(size, f"CUDA error {code}")
    return not code


def _unregister(
    mapping: mmap.mmap,
    address: int,
    device: torch.device,
    uses: list[devices.Fence],
    process: int,
) -> None:
    """It waits for the device, which may be stuck. The mapping then stays until that has ended."""

    def unregister() -> int:
        for fence in uses:
            fence.wait_on_host()
        code = int(devices.backend_of(device).cudart().cudaHostUnregister(address))
        if not code:
            _never_unmapped.remove(mapping)
        return code

    # A forked child does not have the pages, and may have something else at their address.
    _never_unmapped.append(mapping)
    if os.getpid() == process:
        with contextlib.suppress(RuntimeError, concurrent.futures.TimeoutError):
            _call(unregister, device, _UNPINNING_TIMEOUT)


def _call(function: Callable[[], int], device: torch.device, timeout: float | None) -> int:
    """Calls CUDA on a new thread: a failed call would also fail its thread's next kernel launch."""

    def call() -> int:
        with devices.made_current(device):
            devices.ignore_captures(device)
            return int(function())

    return in_background(call).result(timeout)


def in_background(function: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """Its thread is a daemon, since a call of CUDA may never return."""
    outcome = concurrent.futures.Future[_Result]()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="dcpfast-pinning", daemon=True).start()
    return outcome
