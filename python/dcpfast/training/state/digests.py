"""Short digests by which ranks compare values without sending them."""

import hashlib
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._tensors import arrays, kinds, reserve
from dcpfast._tensors.copies import on_host

_PIECE_ELEMENTS = 1 << 22
_SAMPLE_SIZE = 64
_SCALARS = (type(None), bool, int, float, str)


def digest_of(value: Any) -> bytes:
    """Equal for equal values, whatever the order of a dict or a set, or the device."""
    if type(value) in _SCALARS:
        data = repr(value).encode()
    elif type(value) is torch.Tensor and not value.dim():
        data = f"{value.dtype}{on_host(value).item()!r}".encode()
    elif isinstance(value, torch.Tensor):
        data = f"{value.dtype}{list(value.shape)}{_checksum(value)}".encode()
    elif isinstance(value, Mapping):
        data = b"dict" + b"".join(
            sorted(digest_of(key) + digest_of(inner) for key, inner in value.items())
        )
    elif isinstance(value, set | frozenset):
        data = b"set" + b"".join(sorted(map(digest_of, value)))
    elif isinstance(value, list | tuple):
        data = b"list" + b"".join(map(digest_of, value))
    else:
        stream = io.BytesIO()
        _Pickler(stream, protocol=4).dump(value)
        data = stream.getvalue()
    return hashlib.blake2b(data, digest_size=8).digest()


class _Pickler(pickle.Pickler):
    """Leaves out what differs between equal objects: addresses, sharing, and the order of sets."""

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, torch.Tensor | set | frozenset):
            return digest_of(value)
        # The pickler would refer back to a string or not, by whether it is the same object.
        return value.encode(errors="backslashreplace") + b"." if type(value) is str else None


def _checksum(tensor: torch.Tensor) -> int:
    checksum = 0
    for leaf in () if kinds.is_distributed(tensor) else kinds.leaves(tensor):
        for array in () if leaf.is_meta else _arrays_of(leaf):
            for offsets, sizes in arrays.pieces(array.shape, _PIECE_ELEMENTS):
                checksum = crc_of(arrays.narrow(array, offsets, sizes), checksum)
    return checksum


def _arrays_of(leaf: torch.Tensor) -> list[torch.Tensor]:
    if leaf.layout is torch.strided:
        return [kinds.values_of(leaf)]
    # A sparse tensor may be far too large to make dense.
    entries = leaf.detach().to_sparse().coalesce()
    return [entries.indices(), entries.values()]


def crc_of(array: torch.Tensor, start: int = 0) -> int:
    return zlib.crc32(arrays.row_major_bytes(on_host(array)), start)


def sample_of(array: torch.Tensor) -> torch.Tensor:
    """Returns a few elements from all over an array, at places that only its shape decides."""
    # An odd step does not stay in one column.
    step = array.numel() // _SAMPLE_SIZE | 1
    if array.is_contiguous():
        return array.as_strided([-(-array.numel() // step)], [step])
    if reserve.active() is not None:
        array = on_host(array)
    places = torch.arange(0, array.numel(), step, device=array.device)
    bits = array.resolve_conj().resolve_neg().view(arrays.bits_of(array.dtype))
    # torch.unravel_index would make the host wait.
    steps = zip(arrays.row_major_strides(array.shape), array.shape, strict=True)
    return bits[tuple(places // inner % size for inner, size in steps)].view(array.dtype)


def digest_of_samples(leaves: list[tuple[str, torch.Tensor]]) -> bytes:
    """Equal for named tensors whose samples have equal bits."""
    parts = [
        (name, leaf.shape, crc_of(sample_of(leaf)) if kinds.is_array(leaf) else _checksum(leaf))
        for name, leaf in leaves
    ]
    return hashlib.blake2b(repr(sorted(parts)).encode(), digest_size=8).digest()
