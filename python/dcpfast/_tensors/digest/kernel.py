"""The digests of any number of arrays on a CUDA device, in one launch and one read of each byte.

A Checkpointer takes them at every step, so their cost is training's. torch compiles the kernel with
NVRTC, as it does many of its own, and so it needs no compiler on the machine.
"""

import array
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dcpfast import _compat, _native
from dcpfast._tensors import arrays, devices
from dcpfast._tensors.copies import on_host, plain_bits

_COEFFICIENTS = array.array("q", _native.digest_coefficients())
_LANES, _STRETCH_BYTES = 32, 128 << 10
_COPIED_BYTES = 32 << 20
"""Arrays that are not plain are copied first, about this much at a time."""
_UPLOAD_BYTES = 64 << 10
"""CUDA uploads this much with no wait, even from memory that is not pinned."""

# The lanes of a warp share a stretch of one array, and take its words in turn. torch calls the
# last function in several places, and inlining the loop there would triple the time to compile.
SOURCE = f"""
template <typename T> unsigned long long block_coefficient(T number) {{
    unsigned long long z = (number + {len(_COEFFICIENTS)} + 1) * 0x9E3779B97F4A7C15ull;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return (z ^ (z >> 31)) | 1;
}}

template <typename T> __attribute__((noinline)) T lane_sum(T stretch, T lane, T table, T count) {{
    const int WORDS = {len(_COEFFICIENTS)}, BLOCK = 4 * WORDS, LANES = {_LANES};
    const T STRETCH = {_STRETCH_BYTES};
    const unsigned long long *coefficients = (const unsigned long long *)table;
    const T *firsts = (const T *)table + WORDS, *addresses = firsts + count + 1;
    T owner = 0;
    for (T end = count; owner + 1 < end;) {{
        const T middle = (owner + end) / 2;
        if (firsts[middle] <= stretch) owner = middle; else end = middle;
    }}
    const T address = addresses[owner], length = addresses[count + owner];
    const T start = (stretch - firsts[owner]) * STRETCH;
    unsigned long long total = 0;
    for (T offset = start; offset < start + STRETCH && offset < length; offset += BLOCK) {{
        unsigned long long sum = 0;
        if (address % 4 == 0 && offset + BLOCK <= length) {{
            const int *words = (const int *)(address + offset) + lane;
            #pragma unroll 32
            for (int at = 0; at < WORDS; at += LANES) sum += words[at] * coefficients[lane + at];
        }} else {{
            const unsigned char *bytes = (const unsigned char *)(address + offset);
            for (int at = lane; at < WORDS && offset + 4 * at < length; at += LANES) {{
                unsigned word = 0;
                for (int n = 0; n < 4 && offset + 4 * at + n < length; n++)
                    word |= (unsigned)bytes[4 * at + n] << 8 * n;
                sum += (int)word * coefficients[at];
            }}
        }}
        total += sum * block_coefficient(offset / BLOCK);
    }}
    return total;
}}

template <typename T> T dcpfast_digest(T stretch, T lane, T table, T count) {{
    return lane_sum(stretch, lane, table, count);
}}
"""


@functools.cache
def _kernel() -> Any:
    return _compat.elementwise_kernel(SOURCE, table=0, count=0)


class KernelSums:
    """Enqueues the digests of arrays that are not empty."""

    @torch.no_grad()
    def __init__(self, device: torch.device, group: dict[int, torch.Tensor]) -> None:
        self.device = device
        self._totals = [
            ([*batch], _running_totals([*batch.values()], device)) for batch in _batches(group)
        ]

    def finished(self) -> Iterator[tuple[int, int]]:
        """Yields the number of an array, and its digest but for a multiple of 2^64."""
        for numbers, totals in self._totals:
            pairs = itertools.pairwise([0, *on_host(totals).tolist()])
            yield from zip(numbers, (after - before for before, after in pairs), strict=True)


def _batches(group: dict[int, torch.Tensor]) -> Iterator[dict[int, torch.Tensor]]:
    batch, copied = dict[int, torch.Tensor](), 0
    for number, tensor in group.items():
        if copied >= _COPIED_BYTES:
            yield batch
            batch, copied = {}, 0
        if not arrays.is_plain(tensor):
            tensor = plain_bits(tensor)
            copied += tensor.nbytes
        batch[number] = tensor
    yield batch


def _running_totals(plain: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Returns for each array the sum of its digest and of those before it."""
    count, lengths = len(plain), [tensor.nbytes for tensor in plain]
    firsts = [0, *itertools.accumulate(-(-length // _STRETCH_BYTES) for length in lengths)]
    columns = array.array("q", [*firsts, *map(torch.Tensor.data_ptr, plain), *lengths])
    on_the_host = torch.frombuffer(_COEFFICIENTS + columns, dtype=torch.int64)
    table, step = torch.empty_like(on_the_host, device=device), _UPLOAD_BYTES // 8
    for target, source in zip(table.split(step), on_the_host.split(step), strict=True):
        target.copy_(source, non_blocking=True)
    numbers = torch.arange(max(firsts[-1], _LANES), device=device)
    stretches, lanes = numbers[: firsts[-1], None], numbers[:_LANES]
    with devices.made_current(device):
        sums: torch.Tensor = _kernel()(stretches, lanes, table=table.data_ptr(), count=count)
    ends = table[len(_COEFFICIENTS) + 1 :][:count]
    return sums.sum(1).cumsum(0).index_select(0, ends - 1)
