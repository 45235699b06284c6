"""A device's part of a digest, by torch's operators. It moves five bytes for each that it reads."""

import collections
import functools
from collections.abc import Iterator

import torch

from dcpfast import _native
from dcpfast._compat import training as compat
from dcpfast._tensors import arrays, devices
from dcpfast._tensors.copies import on_host, plain_bits

_COEFFICIENTS = _native.digest_coefficients()
"""No tensor, since an optimizer's hook may import this module under a mode of torch's."""
_BLOCK_BYTES = 4 * len(_COEFFICIENTS)
_BATCH_BYTES = 32 << 20
"""What a device multiplies at a time. The products take twice as much of its memory."""
_SMALL_BYTES = 1 << 20
"""Arrays up to this size are gathered into batches, since a launch costs more than their copy."""


@functools.cache
def _coefficients() -> torch.Tensor:
    return torch.tensor(_COEFFICIENTS, dtype=torch.int64, device="cpu")


class BlockSums:
    """Enqueues the sums of the arrays' blocks on their device."""

    @torch.no_grad()
    def __init__(self, device: torch.device, group: dict[int, torch.Tensor]) -> None:
        self.device = device
        self._numbers: list[int] = []
        self._runs: list[tuple[int, int]] = []
        # CUDA uploads up to 64 KiB with no wait, even from memory that is not pinned.
        coefficients = _coefficients().to(device, non_blocking=devices.has_streams(device))
        self._sums = torch.cat(
            [
                (data.view(torch.int32).view(-1, len(coefficients)) * coefficients).sum(1)
                for data in self._batches(group)
            ]
        )

    def finished(self) -> Iterator[tuple[int, int]]:
        """Yields the number of an array, and the digest of a piece of it."""
        sums = bytes(arrays.row_major_bytes(on_host(self._sums)))
        return zip(self._numbers, _native.digests_of_block_sums(sums, self._runs), strict=True)

    def _batches(self, group: dict[int, torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yields whole blocks in flat tensors, and notes whose they are."""
        small = collections.defaultdict(list)
        for number, array in group.items():
            if array.nbytes <= _SMALL_BYTES:
                array = array if array.dtype in arrays.COMMON_DTYPES else plain_bits(array)
                small[array.dtype].append((number, 0, array))
                continue
            data = arrays.bytes_of(plain_bits(array))
            blocks = len(data) // _BLOCK_BYTES
            self._note(number, 0, blocks)
            for piece in data[: blocks * _BLOCK_BYTES].split(_BATCH_BYTES):
                yield piece.clone() if piece.storage_offset() % 4 else piece
            if len(data) % _BLOCK_BYTES:
                small[torch.uint8].append((number, blocks, data[blocks * _BLOCK_BYTES :]))
        for dtype, members in small.items():
            yield from self._gathered(dtype, members)

    def _gathered(
        self, dtype: torch.dtype, members: list[tuple[int, int, torch.Tensor]]
    ) -> Iterator[torch.Tensor]:
        """Zeros fill each array's last block."""
        block = _BLOCK_BYTES // dtype.itemsize
        zeros = torch.zeros(block, dtype=dtype, device=self.device)
        padding = functools.cache(lambda count: zeros[:count])
        parts, blocks = list[torch.Tensor](), 0
        for number, first_block, array in members:
            if blocks * _BLOCK_BYTES >= _BATCH_BYTES:
                yield compat.flattened(parts)
                parts, blocks = [], 0
            count = -(-array.numel() // block)
            self._note(number, first_block, count)
            parts += array, padding(-array.numel() % block)
            blocks += count
        yield compat.flattened(parts)

    def _note(self, number: int, first_block: int, count: int) -> None:
        self._numbers.append(number)
        self._runs.append((first_block, count))
