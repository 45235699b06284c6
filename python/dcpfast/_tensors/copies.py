"""Copies between arrays on any device and bytes in host memory.

A copy to or from a device is enqueued on that device's current stream. So it follows the caller's
work, and precedes its later work. Only plain bytes cross the bus: the device deals with strides,
casts and signs, in a scratch buffer of one piece.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from dcpfast import _native
from dcpfast._compat.training import copy_all
from dcpfast._tensors import arrays, devices, reserve, ring
from dcpfast._tensors.arrays import bytes_of, is_plain
from dcpfast._tensors.devices import Fence

# A transposing copy goes in strips: their least width, and the fewest elements worth a call.
_STRIP_WIDTH = 64
_STRIP_ELEMENTS = 1 << 16
_LEAST_SIDE = 32
"""A thinner matrix is transposed faster by torch than by the core."""
_WIDEST_ITEM = 16
_TURN_BYTES = 64 << 20
"""It takes about a millisecond."""


class _Queued(NamedTuple):
    array: torch.Tensor
    dtype: torch.dtype
    """Of its elements in host memory."""
    start: int
    end: int


class _Transfers:
    """Gathers arrays that are neighbours in host memory into one copy, and follows the copies."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._reserve = reserve.active()
        self._queued: list[_Queued] = []

    def flush(self) -> None:
        """Enqueues the copies that were held back for a batch."""
        queued, self._queued = self._queued, []
        if queued:
            self._enqueue(self._memory, queued)

    def fence(self) -> Fence:
        """Follows every copy that has been started."""
        self.flush()
        return Fence.after(self._devices) if self._devices else devices.NO_WORK

    def _enqueue(self, memory: torch.Tensor, queued: list[_Queued]) -> None:
        raise NotImplementedError

    def _queue(self, memory: torch.Tensor, new: _Queued, widest_gap: int) -> None:
        if self._queued and not (
            memory is self._memory
            and 0 <= new.start - self._queued[-1].end <= widest_gap
            and new.end - self._queued[0].start + _WIDEST_ITEM <= ring.piece_bytes()
            and new.array.device == self._queued[0].array.device
        ):
            self.flush()
        self._memory: torch.Tensor = memory
        self._queued.append(new)

    def _scratch_on(self, device: torch.device) -> torch.Tensor:
        """The stream's order lets every copy use the same one."""
        if self._reserve is not None:
            return self._reserve.scratch_on(device)
        if device not in self._scratch:
            size = ring.piece_bytes() + _WIDEST_ITEM
            self._scratch[device] = torch.empty(size, dtype=torch.uint8, device=device)
        return self._scratch[device]


class Downloads(_Transfers):
    def start(self, source: torch.Tensor, memory: torch.Tensor, start: int) -> None:
        """Copies an array's row-major bytes. It must not change before the next `flush`."""
        if source.is_cpu:
            _make_row_major(typed(memory, start, source.dtype, source.shape), source)
            return
        self._devices.add(device := source.device)
        if self._reserve is not None:
            self._reserve.scratch_on(device)
        end = start + source.nbytes
        if not is_plain(source):
            for offsets, sizes in arrays.pieces(source.shape, piece_limit(source.dtype)):
                room = typed(self._scratch_on(device), 0, source.dtype, sizes)
                copy_bits(room, arrays.narrow(source, offsets, sizes))
                self._download(memory[start : start + room.nbytes], bytes_of(room))
                start += room.nbytes
        elif end - start <= ring.SMALL_BYTES and self._reserve is None:
            self._queue(memory, _Queued(source, source.dtype, start, end), widest_gap=0)
        else:
            self._download(memory[start:end], bytes_of(source))

    def _enqueue(self, memory: torch.Tensor, queued: list[_Queued]) -> None:
        start, end, device = queued[0].start, queued[-1].end, queued[0].array.device
        source, *others = parts = [bytes_of(copy.array) for copy in queued]
        if others:
            source = torch.cat(parts, out=self._scratch_on(device)[: end - start])
        self._download(memory[start:end], source)

    def _download(self, target: torch.Tensor, source: torch.Tensor) -> None:
        _transfer(target, source, source.device)


class YieldingDownloads(Downloads):
    """For a stream that runs beside training.

    A GPU's copy engine stays with one stream for as long as that has copies ready, so training's
    `item()` would wait for all of them. A kernel between two copies lets other streams have a turn.
    """

    def __init__(self) -> None:
        super().__init__()
        self._in_this_turn = 0

    def _download(self, target: torch.Tensor, source: torch.Tensor) -> None:
        for into, part in zip(target.split(_TURN_BYTES), source.split(_TURN_BYTES), strict=True):
            super()._download(into, part)
            self._in_this_turn += len(part)
            if self._in_this_turn >= _TURN_BYTES:
                self._in_this_turn = 0
                self._scratch_on(source.device)[:1].zero_()


class Uploads(_Transfers):
    def __init__(self) -> None:
        super().__init__()
        self._queued_storages: set[int] = set()

    def start(
        self, target: torch.Tensor, memory: torch.Tensor, start: int, dtype: torch.dtype
    ) -> None:
        """Fills an array of at most one piece from row-major elements of `dtype`."""
        if target.is_cpu:
            _copy_on_host(target, typed(memory, start, dtype, target.shape))
            return
        self._devices.add(target.device)
        # One kernel fills a whole batch, and of two keys that share memory the later must win.
        if (storage := target.untyped_storage().data_ptr()) in self._queued_storages:
            self.flush()
        new = _Queued(target, dtype, start, start + target.numel() * dtype.itemsize)
        self._queue(memory, new, widest_gap=_WIDEST_ITEM)
        self._queued_storages.add(storage)

    def _enqueue(self, memory: torch.Tensor, queued: list[_Queued]) -> None:
        self._queued_storages.clear()
        first, device = queued[0], queued[0].array.device
        if len(queued) == 1 and _takes_bytes(first):
            _transfer(bytes_of(first.array), memory[first.start : first.end], device)
            return
        # Each element keeps its alignment.
        base, end = first.start - first.start % _WIDEST_ITEM, queued[-1].end
        scratch = self._scratch_on(device)
        _transfer(scratch[: end - base], memory[base:end], device)
        targets, sources = [], []
        for copy in queued:
            if _takes_bytes(copy):
                targets.append(bytes_of(copy.array))
                sources.append(scratch[copy.start - base : copy.end - base])
            else:
                copy_bits(
                    copy.array, typed(scratch, copy.start - base, copy.dtype, copy.array.shape)
                )
        if targets:
            copy_all(targets, sources)


def on_host(array: torch.Tensor) -> torch.Tensor:
    """Returns an array in host memory, once the work before it on the current stream has run."""
    if array.is_cpu or reserve.active() is None:
        return array.cpu()
    found = torch.empty(array.shape, dtype=array.dtype, device="cpu")
    for offsets, sizes in arrays.pieces(array.shape, piece_limit(array.dtype)):
        with lent_to_host(arrays.narrow(array, offsets, sizes)) as piece:
            copy_bits(arrays.narrow(found, offsets, sizes), piece)
    return found


@contextlib.contextmanager
def lent_to_host(piece: torch.Tensor) -> Iterator[torch.Tensor]:
    """As `on_host`, for one piece at most, and for the block alone."""
    if piece.is_cpu or (spare := reserve.active()) is None:
        yield piece.cpu()
        return
    with spare.lock:
        if piece.numel():
            (downloads := Downloads()).start(piece, spare.landing, 0)
            downloads.fence().wait_on_host()
        yield typed(spare.landing, 0, piece.dtype, piece.shape)


def plain_bits(array: torch.Tensor) -> torch.Tensor:
    """Returns its values in row-major memory on its device. They are a copy only if need be."""
    return array.resolve_conj().resolve_neg().view(arrays.bits_of(array.dtype)).contiguous()


def piece_limit(dtype: torch.dtype) -> int:
    """The most elements in a piece."""
    return ring.piece_bytes() // dtype.itemsize


def typed(memory: torch.Tensor, start: int, dtype: torch.dtype, shape: arrays.Dims) -> torch.Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[start : start + size].view(dtype).view(shape)


def _takes_bytes(queued: _Queued) -> bool:
    return queued.dtype is queued.array.dtype and is_plain(queued.array)


def _transfer(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
    target.copy_(source, non_blocking=devices.has_streams(device))


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """Within one device. Integers keep every bit, and serve dtypes that have no copy kernel."""
    has_signs = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
    if target.dtype is source.dtype and not has_signs:
        bits = arrays.bits_of(source.dtype)
        target, source = target.view(bits), source.view(bits)
    target.copy_(source)


def _make_row_major(target: torch.Tensor, source: torch.Tensor) -> None:
    """The core turns a transposed matrix up to four times as fast as torch does."""
    matrix = source.resolve_conj().resolve_neg().squeeze()
    if matrix.dim() == 2 and matrix.stride(0) == 1 and min(matrix.shape) >= _LEAST_SIDE:
        arrays.checked_storage(matrix, "")
        addresses = target.data_ptr(), matrix.data_ptr()
        _native.transpose(*addresses, matrix.shape, matrix.stride(1), matrix.itemsize)
    else:
        _copy_on_host(target.squeeze(), matrix)


def _copy_on_host(target: torch.Tensor, source: torch.Tensor) -> None:
    for into, strip in _strips(target, source.resolve_conj().resolve_neg()):
        copy_bits(into, strip)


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
