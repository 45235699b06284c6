"""The one way to ask whether bytes are the same: a digest of every byte, taken where they lie.

`format/digest.rs` defines it. The core reads host memory, one kernel reads a CUDA device's, and
torch's operators read any other device's. Equal bytes have equal digests anywhere.
"""

import collections
import functools
import hashlib
import io
import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dcpfast import _compat, _native
from dcpfast._compat import training as compat
from dcpfast._compat.dtensor import local_or_same
from dcpfast._tensors import arrays, kinds, reserve
from dcpfast._tensors.copies import lent_to_host, piece_limit, plain_bits
from dcpfast._tensors.devices import NO_WORK, Fence
from dcpfast._tensors.digest.kernel import KernelSums
from dcpfast._tensors.digest.operators import BlockSums

MODULUS = 1 << 64


class Digests:
    """A digest of this rank's bytes of each tensor, in row-major order. It holds no tensor.

    Taking them makes the host wait for no device, unless the thread is using a reserve.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], are_arrays: bool = False) -> None:
        self._counts: list[int] | None
        found, self._counts = (tensors, None) if are_arrays else arrays_of_all(tensors)
        self._values = [0] * len(found)
        self._sums: list[KernelSums | BlockSums] = []
        self._summed = NO_WORK
        if arrays.are_plain_on_host(found):
            self._values = _of_plain(found)
            return
        by_device: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for number, array in enumerate(found):
            if array.numel() and not array.is_meta:
                by_device[array.device][number] = array
        for device, group in by_device.items():
            arrays.checked_spans([*group.values()])
            if device.type != "cpu" and reserve.active() is None:
                kind = KernelSums if _compat.is_nvidia(device) else BlockSums
                self._sums.append(kind(device, group))
                continue
            plain = {n: array for n, array in group.items() if arrays.are_plain_on_host([array])}
            ready = dict(zip(plain, _of_plain([*plain.values()]), strict=True))
            for number, array in group.items():
                self._values[number] = ready[number] if number in ready else _of_pieces(array)
        self._summed = Fence.after(self.devices)

    @property
    def devices(self) -> list[torch.device]:
        return [sums.device for sums in self._sums]

    def values(self) -> list[int]:
        """Waits for the devices. Any thread may ask. Bytes that are all zero have the digest 0."""
        self._summed.wait_on_host()
        values = self._values.copy()
        for number, value in itertools.chain(*(sums.finished() for sums in self._sums)):
            values[number] = (values[number] + value) % MODULUS
        if self._counts is None:
            return values
        remaining = iter(values)
        return [_joined([*itertools.islice(remaining, count)]) for count in self._counts]


def digests_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return Digests(tensors).values()


def digest_of(value: Any) -> bytes:
    """Equal for equal values, whatever the order of a dict or a set, or the device."""
    if type(value) in kinds.SCALARS:
        data = repr(value).encode(errors="backslashreplace")
    elif isinstance(value, torch.Tensor):
        data = f"{value.dtype}{list(value.shape)}{digests_of([value])}".encode()
    elif isinstance(value, Mapping):
        items = (digest_of(key) + digest_of(inner) for key, inner in value.items())
        data = b"dict" + b"".join(sorted(items))
    elif isinstance(value, set | frozenset):
        data = b"set" + b"".join(sorted(map(digest_of, value)))
    elif isinstance(value, list | tuple) and kinds.are_scalars(value):
        data = repr([*value]).encode(errors="backslashreplace")
    elif isinstance(value, list | tuple):
        data = b"list" + b"".join(map(digest_of, value))
    else:
        _StablePickler(stream := io.BytesIO(), protocol=4).dump(value)
        data = stream.getvalue()
    return hashlib.blake2b(data, digest_size=8).digest()


def exact_digest_of(value: Any) -> bytes:
    """Unlike `digest_of`, it heeds the types of containers and the order of mappings."""
    content = [*value.items()] if isinstance(value, Mapping) else value
    if isinstance(content, list | tuple) and not kinds.are_scalars(content):
        content = [*map(exact_digest_of, content)]
    return digest_of([type(value).__qualname__, content])


class _StablePickler(pickle.Pickler):
    """Leaves out what differs between equal objects: addresses, sharing, and the order of sets."""

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, torch.Tensor | set | frozenset):
            return digest_of(value)
        # The pickler would refer back to a string or not, by whether it is the same object.
        return value.encode(errors="backslashreplace") + b"." if type(value) is str else None


def arrays_of_all(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int] | None]:
    """Returns the arrays that hold the tensors' bits, and how many each has, unless that is one."""
    found = local_or_same(tensors)
    if kinds.are_arrays(found):
        return found, None
    groups = [
        [array for local in kinds.local_tensors(tensor) for array in _arrays_of(local)]
        for tensor in tensors
    ]
    return [*itertools.chain(*groups)], [*map(len, groups)]


def _arrays_of(local: torch.Tensor) -> list[torch.Tensor]:
    if kinds.is_array(local):
        return [local]
    if kinds.is_wrapper(local):
        # A wrapper's inner tensors are saved in the order of their memory.
        inner = arrays_of_all([*kinds.inner_tensors(local).values()])[0]
        return [array.permute(arrays.memory_order(array)) for array in inner]
    if local.is_quantized:
        return [local.dequantize()]
    if local.layout is not torch.strided or local.is_nested:
        return compat.stored_arrays(local)
    if not _compat.has_own_operators(local):
        return [local.as_subclass(torch.Tensor)]
    inner = [value for value in vars(local).values() if isinstance(value, torch.Tensor)]
    return arrays_of_all(inner)[0] or [kinds.values_of(local)]


def _joined(values: list[int]) -> int:
    if len(values) == 1 or not any(values):
        return sum(values)
    return int.from_bytes(digest_of(values), "little")


@functools.cache
def _context_of(threads: int) -> _native.Context:
    return _native.Context(threads=threads, node_ranks=1)


def _context() -> _native.Context:
    return _context_of(torch.get_num_threads())


def _of_plain(plain: Sequence[torch.Tensor]) -> list[int]:
    return _native.digests(_context(), *arrays.checked_spans(plain, are_contiguous=True), 0)


def _of_pieces(array: torch.Tensor) -> int:
    total = offset = 0
    for start, sizes in arrays.pieces(array.shape, piece_limit(array.dtype)):
        with lent_to_host(arrays.narrow(array.detach(), start, sizes)) as landed:
            piece = plain_bits(landed)
            spans = [piece.data_ptr()], [piece.nbytes]
            total += _native.digests(_context(), piece, *spans, offset)[0]
        offset += piece.nbytes
    return total % MODULUS
