"""Has one rank read each tensor that several hold, and pass it on to the others."""

import itertools
from collections.abc import Iterator

import torch

from dcpfast._io.ranks import Ranks
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.copies import Downloads, Uploads, piece_limit
from dcpfast.training.load import rings
from dcpfast.training.load.rings import Held, Seat, Seats
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.state import schema

_MESSAGE_BYTES = 16 << 20

Targets = list[tuple[str, torch.Tensor]]
_Message = list[tuple[torch.Tensor, int]]
"""Pieces of arrays, and where each starts in the message."""


class ReplicatedTargets:
    """The tensors that a load fills. Any of a subclass is read by every rank that holds it."""

    def __init__(self, saved: Saved, targets: Targets, ranks: Ranks) -> None:
        self._targets, self._ranks = targets, ranks
        # Each rank of a rescue has its own copy of these.
        own = {*saved.under(f"{schema.OWN}.ranks"), *(saved.differing_keys or ())}
        # Stock torch's parts have no checksums that would show which of their copies differ.
        has_equal_copies = saved.differing_keys is None or saved.load.checkpoint.is_ours
        has_equal_copies &= not saved.has_own_copies
        self._sets = rings.sets_of(
            (key, None, tensor)
            for key, tensor in (targets if ranks.size > 1 and has_equal_copies else ())
            if key not in own
            and not rings.is_on_one_rank_only(tensor, ranks.size)
            and all(map(kinds.is_array, kinds.local_tensors(tensor)))
        )
        self._rings: list[tuple[Seat, list[list[Held[str]]]]] = []

    def digests(self) -> list[bytes]:
        return [*self._sets]

    def own_share(self, seats: Seats) -> Targets:
        """Returns the targets that this rank is to read."""
        self._rings = [(it, rings.divided(self._sets[at], it.size)) for at, it in seats.items()]
        others = {
            (held.label, id(held.tensor))
            for seat, shares in self._rings
            for position, share in enumerate(shares)
            for held in share
            if position != seat.position
        }
        return [(key, tensor) for key, tensor in self._targets if (key, id(tensor)) not in others]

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
