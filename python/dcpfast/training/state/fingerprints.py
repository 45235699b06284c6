"""Fingerprints of weights that do not depend on how the weights are sharded."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from dcpfast import _native
from dcpfast._io.options import native_context
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.copies import on_host
from dcpfast._tensors.shards import Box, ShardFinder

_PIECE_BYTES = 32 << 20
_MODULUS = 1 << 128


class Partial(NamedTuple):
    """One rank's part of a fingerprint."""

    kind: str
    """The dtype and the whole shape."""
    sums: dict[tuple[int, ...], int]
    """By the offsets and the sizes of the rank's boxes."""


def partials_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Partial]:
    """It reads every element, so the host waits for the device."""
    finder, context, found = ShardFinder(), native_context(None), {}
    for name, tensor in tensors.items():
        shape, shards = finder.shards(name, tensor)
        sums = {
            (*box.offsets, *box.sizes): _sum_of(context, name, shape, box, local)
            for box, local in shards
            if box.sizes.numel()
        }
        found[name] = Partial(f"{arrays.short_name(tensor.dtype)} {list(shape)}", sums)
    return found


def _sum_of(
    context: _native.Context, name: str, shape: torch.Size, box: Box, local: torch.Tensor
) -> int:
    array, total = kinds.values_of(kinds.unwrapped(local)), 0
    arrays.check_shape(array, box.sizes, name, "says")
    arrays.checked_storage(array, name)
    for offsets, sizes in arrays.pieces(array.shape, _PIECE_BYTES // array.itemsize):
        piece = on_host(arrays.narrow(array, offsets, sizes))
        piece = piece.resolve_conj().resolve_neg().contiguous()
        corner = torch.Size(a + b for a, b in zip(box.offsets, offsets, strict=True))
        memory = piece.untyped_storage(), piece.data_ptr()
        total += _native.fingerprint(
            context, shape, Box(corner, piece.shape), piece.itemsize, *memory
        )
    return total % _MODULUS


def joined(of_ranks: Iterable[Mapping[str, Partial]]) -> dict[str, str | None]:
    """Returns each weight's fingerprint, or None if its replicas differ."""
    wholes: dict[str, Partial] = {}
    differing = set()
    for partials in of_ranks:
        for name, (kind, sums) in partials.items():
            whole = wholes.setdefault(name, Partial(kind, {}))
            if any(whole.sums.setdefault(box, total) != total for box, total in sums.items()):
                differing.add(name)
    return {
        name: None if name in differing else f"{kind} {sum(sums.values()) % _MODULUS:032x}"
        for name, (kind, sums) in wholes.items()
    }
