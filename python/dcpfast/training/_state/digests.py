"""Short digests by which ranks compare values without sending them."""

import ctypes
import hashlib
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast._tensors import arrays

_PIECE_ELEMENTS = 1 << 22
_SCALARS = (type(None), bool, int, float, str)


def digest_of(value: Any) -> bytes:
    """Equal for equal values, whatever the order of a dict or a set, or the device."""
    if type(value) in _SCALARS:
        data = repr(value).encode()
    elif type(value) is torch.Tensor and not value.dim():
        data = f"{value.dtype}{value.item()!r}".encode()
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
    if compat.is_distributed(tensor):
        return 0
    tensor = arrays.unwrapped(tensor)
    if not arrays.is_array(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    checksum = 0
    if arrays.is_array(tensor) and tensor.numel() and not tensor.is_meta:
        for offsets, sizes in arrays.pieces(tensor.shape, _PIECE_ELEMENTS):
            piece = arrays.narrow(tensor, offsets, sizes)
            piece = piece.resolve_conj().resolve_neg().cpu().contiguous()
            memory = (ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())
            checksum = zlib.crc32(memoryview(memory), checksum)
    return checksum
