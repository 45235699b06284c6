"""Has one rank read each tensor that several hold, and pass it on to the others."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch.distributed.tensor import Replicate

from dcpfast._compat import DTensor
from dcpfast._io.ranks import Ranks
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.copies import Downloads, Uploads, piece_limit
from dcpfast.training.load import rings
from dcpfast.training.load.keymap import Target
from dcpfast.training.load.rank_copies import RankCopies
from dcpfast.training.load.rings import Held, Seat, Seats

_MESSAGE_BYTES = 16 << 20

_Message = list[tuple[torch.Tensor, int]]
"""Pieces of arrays, and where each starts in the message."""


class Replicas:
    """Attributes:

    unshared: The targets that this rank reads for itself, whatever the others hold.
    """

    def __init__(self, copies: RankCopies, targets: Iterable[Target], ranks: Ranks) -> None:
        self._ranks, targets = ranks, list(targets)
        common = [
            (key, None, tensor)
            for key, tensor in _maybe_replicated(targets, ranks.size)
            if copies.is_common(key)
        ]
        most = sum(tensor.shape.numel() * tensor.dtype.itemsize for *_, tensor in common)
        self._sets = rings.sets_of(
            member
            for member in (common if most >= rings.LEAST_BYTES else ())
            if all(map(kinds.is_array, kinds.local_tensors(member[2])))
        )
        shared = {(held.label, id(held.tensor)) for found in self._sets.values() for held in found}
        self.unshared = [(key, live) for key, live in targets if (key, id(live)) not in shared]
        self._rings: list[tuple[Seat, list[list[Held[str]]]]] = []

    def digests(self) -> list[bytes]:
        return [*self._sets]

    def own_share(self, seats: Seats) -> list[Target]:
        """Returns those of the other targets that this rank is to read."""
        sets = self._sets
        self._rings = [(seat, rings.divided(sets[name], seat.size)) for name, seat in seats.items()]
        shares = [shares[seat.position] for seat, shares in self._rings]
        shares += (members for name, members in sets.items() if name not in seats)
        return [(held.label, held.tensor) for share in shares for held in share]

    @torch.inference_mode()
    def pass_on(self) -> None:
        """A collective, for when every rank has read its share. It holds two messages at a time."""
        copier = _Copier()
        for seat, shares in self._rings:
            for messages in itertools.zip_longest(*map(_messages, shares), fillvalue=[]):
                self._circulate(seat, messages, copier)
        if copier.error is not None:
            raise copier.error

    def _circulate(self, seat: Seat, messages: tuple[_Message, ...], copier: "_Copier") -> None:
        """Takes one message from each rank around the ring."""
        sending, receiving = copier.buffers
        copier.pack(message := messages[seat.position], sending)
        for hop in range(1, seat.size):
            coming = messages[seat.position - hop]
            out, into = sending[: _length(message)], receiving[: _length(coming)]
            with self._ranks.exchanging(out, seat.next_rank, into, seat.previous_rank):
                copier.unpack(message if hop > 1 else [], sending)
            message, sending, receiving = coming, receiving, sending
        copier.unpack(message, sending)


def _maybe_replicated(targets: list[Target], world_size: int) -> Iterator[Target]:
    """Leaves out a DTensor of which every rank has another part."""
    is_whole_world: dict[int, bool] = {}
    for key, tensor in targets if world_size > 1 else ():
        if isinstance(tensor, DTensor) and Replicate not in map(type, tensor.placements):
            if id(mesh := tensor.device_mesh) not in is_whole_world:
                is_whole_world[id(mesh)] = mesh.size() == world_size
            if is_whole_world[id(mesh)]:
                continue
        yield key, tensor


def _messages(share: list[Held[str]]) -> Iterator[_Message]:
    message: _Message = []
    for array in (it for held in share for it in kinds.local_tensors(held.tensor) if it.numel()):
        limit = min(piece_limit(array.dtype), _MESSAGE_BYTES // array.itemsize)
        for offsets, sizes in arrays.pieces(array.shape, limit):
            piece, end = arrays.narrow(array, offsets, sizes), _length(message)
            if (start := end + -end % piece.itemsize) + piece.nbytes > _MESSAGE_BYTES:
                yield message
                message, start = [], 0
            message.append((piece, start))
    yield message


def _length(message: _Message) -> int:
    return message[-1][1] + message[-1][0].nbytes if message else 0


class _Copier:
    """A rank whose copy fails must stay in the ring, so it keeps the error until the end."""

    def __init__(self) -> None:
        # They cost memory only where they are touched.
        self.buffers = torch.empty(2, _MESSAGE_BYTES, dtype=torch.uint8, device="cpu").unbind()
        self._downloads, self._uploads = Downloads(), Uploads()
        self.error: Exception | None = None

    def pack(self, message: _Message, buffer: torch.Tensor) -> None:
        try:
            for piece, start in message:
                self._downloads.start(piece, buffer, start)
            self._downloads.fence().wait_on_host()
        except Exception as error:
            self.error = self.error or error

    def unpack(self, message: _Message, buffer: torch.Tensor) -> None:
        try:
            for piece, start in message:
                self._uploads.start(piece, buffer, start, piece.dtype)
            self._uploads.fence().wait_on_host()
        except Exception as error:
            self.error = self.error or error
