"""Where the arrays of a snapshot lie in its arena."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dcpfast._compat.training import copy_all
from dcpfast._tensors import arrays, devices, ring
from dcpfast._tensors.copies import Downloads, YieldingDownloads

_FORM: tuple[Callable[[torch.Tensor], Any], ...] = (
    *map(operator.attrgetter, ("device", "dtype", "shape")),
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
)


def signature_of(sources: Sequence[torch.Tensor], is_late: Sequence[bool]) -> list[Any]:
    """Returns all that decides their placement: their forms, and which are the same memory."""
    columns: list[Sequence[Any]] = [is_late, *([*map(read, sources)] for read in _FORM)]
    columns.append([None if array.is_contiguous() else array.stride() for array in sources])
    addresses, firsts = [*map(torch.Tensor.data_ptr, sources)], dict[Any, int]()
    if len(set(addresses)) == len(addresses):
        return [columns, range(len(sources))]
    views = zip(addresses, *columns, strict=True)
    return [columns, [*map(firsts.setdefault, views, range(len(sources)))]]


class Placement:
    """It serves any arrays with the same signature, and holds none. Tied ones are copied once.

    Attributes:
        size: What it needs of an arena.
        pinned_size: From the arena's start, to the end of what devices copy to.
        devices: Those that hold any of the arrays.
        late: The numbers of the arrays that are copied beside training.
    """

    def __init__(self, sources: Sequence[torch.Tensor], is_late: Sequence[bool]) -> None:
        self.signature = signature_of(sources, is_late)
        self._firsts: Sequence[int] = self.signature[1]
        # Memory is copied as it lies.
        self._orders = {
            n: arrays.memory_order(array)
            for n, array in enumerate(sources)
            if not array.is_contiguous()
        }
        wanted = [n for n in set(self._firsts) if sources[n].numel()]
        on_devices = {n for n in wanted if devices.has_streams(sources[n].device)}
        self.devices = devices.with_streams(sources[n].device for n in on_devices)
        late = {n for n in on_devices if is_late[n]}

        def place_in_line(n: int) -> tuple[Any, ...]:
            """The pinned ones come first, and the small ones leave no gaps."""
            array = sources[n]
            is_large = array.nbytes > ring.SMALL_BYTES
            return n not in on_devices, n in late, array.get_device(), is_large, -array.itemsize, n

        self._starts: dict[int, int] = {}
        self.size = self.pinned_size = 0
        for n in sorted(wanted, key=place_in_line):
            self._starts[n] = ring.aligned(self.size, sources[n].nbytes, sources[n].itemsize)
            self.size = self._starts[n] + sources[n].nbytes
            self.pinned_size = self.size if n in on_devices else self.pinned_size
        self.late = [n for n in self._starts if n in late]
        self._batched = [n for n in self._starts if _can_be_batched(sources[n])]
        self._others = [
            n for n in self._starts if n not in late and not _can_be_batched(sources[n])
        ]

    def twins(self, sources: Sequence[torch.Tensor], buffer: Any) -> list[torch.Tensor]:
        """Returns each array's place in the arena, with its shape and its order of dimensions."""
        twins = []
        for n, array in enumerate(sources):
            if (start := self._starts.get(self._firsts[n])) is None:
                twins.append(torch.empty(array.shape, dtype=array.dtype, device="cpu"))
                continue
            # A storage of its own, since `torch.save` would store all of a shared one.
            flat = torch.frombuffer(buffer, dtype=array.dtype, count=array.numel(), offset=start)
            twin, order = flat.view(self._as_it_lies(n, array).shape), self._orders.get(n)
            twins.append(twin.movedim([*range(len(order))], order) if order else twin)
        return twins

    def copy_early(
        self, sources: Sequence[torch.Tensor], twins: list[torch.Tensor], memory: torch.Tensor
    ) -> None:
        """Copies all but the late ones. Those from a device are only enqueued."""
        self._copy({n: sources[n] for n in self._others}, memory, Downloads())
        if batched := self._batched:
            copy_all([twins[n] for n in batched], [sources[n] for n in batched])

    def copy_late(self, sources: dict[int, torch.Tensor], memory: torch.Tensor) -> None:
        self._copy(sources, memory, YieldingDownloads())

    def _copy(
        self, sources: dict[int, torch.Tensor], memory: torch.Tensor, downloads: Downloads
    ) -> None:
        for n, array in sources.items():
            downloads.start(self._as_it_lies(n, array.detach()), memory, self._starts[n])
        downloads.flush()

    def _as_it_lies(self, n: int, array: torch.Tensor) -> torch.Tensor:
        return array.permute(self._orders[n]) if n in self._orders else array


def _can_be_batched(array: torch.Tensor) -> bool:
    return array.is_cpu and array.dtype in arrays.COMMON_DTYPES and arrays.is_plain(array)
