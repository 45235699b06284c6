"""Carries pieces of tensors between the ranks of a load: through the hosts, or between GPUs."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from dcpfast._compat import distributed as compat
from dcpfast._io.batches import batches
from dcpfast._io.ranks import Ranks
from dcpfast._tensors import arrays, devices, kinds, pinning, ring
from dcpfast._tensors.copies import Downloads, Uploads, copy_bits, piece_limit, typed

_MESSAGE_BYTES = 16 << 20
_ALIGNMENT = 16
_HOST = torch.device("cpu")

Message = list[torch.Tensor]
"""Pieces of arrays. Its sender and its receiver each make their own, with equal shapes."""


def messages(tensors: Iterable[torch.Tensor]) -> Iterator[Message]:
    """Where the arrays are cut depends on nothing but their shapes and dtypes."""
    pieces = (
        arrays.narrow(array, *box)
        for array in filter(torch.Tensor.numel, tensors)
        for box in arrays.pieces(
            array.shape, min(piece_limit(array.dtype), _MESSAGE_BYTES // array.itemsize)
        )
    )
    return batches(pieces, lambda piece: room_for(piece.nbytes), _MESSAGE_BYTES)


def room_for(size: int) -> int:
    """So that whatever follows is aligned."""
    return size + -size % _ALIGNMENT


class Parcel(NamedTuple):
    """A message as it travels."""

    stretches: list[torch.Tensor]
    """Bytes: those of all small pieces together, and then each large piece's."""
    buffer: torch.Tensor
    buffered: list[tuple[torch.Tensor, int]]
    """The pieces that do not travel from or to their own memory, and their starts in the buffer."""


class Link:
    """It goes through host memory, over gloo. It holds two messages at a time.

    A rank that has failed must go on sending and receiving, or the others would wait for it. So it
    keeps its error until the end, and nothing that was passed may be trusted unless all succeed.
    """

    device = _HOST
    stages = 8
    """Gloo is no faster than storage, so a rank passes on some of its share as it reads more."""

    def __init__(self, ranks: Ranks, tensors: Iterable[torch.Tensor]) -> None:
        self._ranks, self._error = ranks, list[Exception]()
        self._downloads, self._uploads = Downloads(), Uploads()
        self._pinned_for = devices.device_to_pin_for(tensors)
        self.buffers = self.memory(_MESSAGE_BYTES), self.memory(_MESSAGE_BYTES)

    def memory(self, size: int) -> torch.Tensor:
        """Unless it is pinned, it costs only where it is touched."""
        return pinning.buffer(size, self._pinned_for)

    @property
    def has_failed(self) -> bool:
        return bool(self._error)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """A collective. It raises this rank's first error at the end."""
        yield
        if self._error:
            raise self._error.pop()

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or [error]

    def parcel(self, message: Message, buffer: torch.Tensor) -> Parcel:
        stretches, buffered, end = [], [], 0
        for piece in (piece for piece in message if piece.nbytes < ring.SMALL_BYTES):
            buffered.append((piece, end))
            end += room_for(piece.nbytes)
        stretches += [buffer[:end]] if end else []
        for piece in (piece for piece in message if piece.nbytes >= ring.SMALL_BYTES):
            if piece.device == self.device and arrays.is_plain(piece):
                stretches.append(arrays.bytes_of(piece))
            else:
                stretches.append(buffer[end : end + piece.nbytes])
                buffered.append((piece, end))
                end += room_for(piece.nbytes)
        return Parcel(stretches, buffer, buffered)

    def pack(self, parcel: Parcel) -> None:
        with self.keeping_errors():
            for piece, start in parcel.buffered:
                self._downloads.start(piece, parcel.buffer, start)
            self._downloads.fence().wait_on_host()

    def unpack(self, parcel: Parcel) -> None:
        with self.keeping_errors():
            for piece, start in parcel.buffered:
                self._uploads.start(piece, parcel.buffer, start, piece.dtype)
            self._uploads.fence().wait_on_host()

    @contextlib.contextmanager
    def exchanging(self, out: Parcel, to_rank: int, into: Parcel, from_rank: int) -> Iterator[None]:
        """Sends and receives during the block."""
        pairs = itertools.zip_longest(out.stretches, into.stretches, fillvalue=out.buffer[:0])
        with contextlib.ExitStack() as stack:
            for sent, received in pairs:
                stack.enter_context(self._ranks.exchanging(sent, to_rank, received, from_rank))
            yield


class DeviceLink(Link):
    """It goes from GPU to GPU, over the job's own NCCL group.

    The device's current stream orders the copies and the exchanges, so the host waits only once.
    """

    stages = 1

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self.device, self._group = device, ranks.members()
        super().__init__(ranks, [])

    @staticmethod
    def device_for(ranks: Ranks, tensors: Iterable[torch.Tensor]) -> torch.device | None:
        """Returns the tensors' one device, if the job's NCCL group is bound to it."""
        if (group := ranks.members()) is None or not compat.has_nccl(group):
            return None
        found = devices.with_streams(
            {part.device for one in tensors for part in kinds.local_tensors(one)}
        )
        return found[0] if len(found) == 1 and compat.may_use(group, found[0]) else None

    def memory(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with super().opened(), devices.made_current(self.device):
            # The group may have no communicator yet, and only all of its ranks can make one.
            dist.all_reduce(self.buffers[0][:1], group=self._group)
            yield
            devices.Fence.after([self.device]).wait_on_host()

    def pack(self, parcel: Parcel) -> None:
        with self.keeping_errors():
            for piece, start in parcel.buffered:
                copy_bits(typed(parcel.buffer, start, piece.dtype, piece.shape), piece)

    def unpack(self, parcel: Parcel) -> None:
        with self.keeping_errors():
            for piece, start in parcel.buffered:
                copy_bits(piece, typed(parcel.buffer, start, piece.dtype, piece.shape))

    @contextlib.contextmanager
    def exchanging(self, out: Parcel, to_rank: int, into: Parcel, from_rank: int) -> Iterator[None]:
        group = self._group
        assert group is not None
        # In one batch, since a send of NCCL's ends only once the other rank receives.
        batch = [
            dist.P2POp(operation, stretch, dist.get_global_rank(group, rank), group)
            for operation, parcel, rank in [
                (dist.isend, out, to_rank),
                (dist.irecv, into, from_rank),
            ]
            for stretch in parcel.stretches
        ]
        works = dist.batch_isend_irecv(batch) if batch else []
        yield
        for work in works:
            work.wait()
