"""Compares what a rank is about to save with a checkpoint, bit for bit and in bounded memory."""

from collections.abc import Iterator

import torch

from dcpfast import _native
from dcpfast._io.load import Load, open_checkpoint
from dcpfast._io.options import ReaderOptions, WriterOptions
from dcpfast._io.ranks import Ranks
from dcpfast._io.reads import Read
from dcpfast._io.writing import Write, is_record_of, serialized
from dcpfast._pickles import unpickled
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.digest import digest_of, exact_digest_of
from dcpfast._tensors.shards import Box, Shard
from dcpfast.stats import ReadStats, logger
from dcpfast.training.state import schema

_BATCH_BYTES = 32 << 20


def forms_if_stored(
    location: _native.Location, options: WriterOptions, ranks: Ranks, writes: list[Write]
) -> bytes | None:
    """Returns the `forms_of` the checkpoint, if it holds all of `writes` exactly."""
    reading = ReaderOptions(thread_count=options.thread_count, direct_io=options.direct_io)
    try:
        checkpoint = open_checkpoint(location, reading, ranks.rank, ranks.size)
        load = Load(location.path, checkpoint, reading, ReadStats())
        stored = _Stored(load)
        values = [write for write in writes if write.box is None and _is_state(write.key)]
        tensors = [write for write in writes if write.box is not None]
        # A change usually shows in the values, which are quick to read.
        is_same = stored.has_values(values) and stored.has_tensors(tensors)
    except Exception as error:
        logger.debug("%s is saved again, since it cannot be compared: %r", location, error)
        return None
    return forms_of(checkpoint.table) if is_same else None


def forms_of(table: _native.Table) -> bytes:
    """Returns a digest of its keys, with their dtypes and shapes."""
    entries = (entry for entry in table.entries() if _is_state(entry.key))
    return digest_of({e.key: repr(e.properties and (e.properties.dtype, e.shape)) for e in entries})


def _is_state(key: str) -> bool:
    """A resume does not bring used gradients back, and the run is the same without them."""
    return not key.endswith(schema.USED_GRADIENTS)


class _Stored:
    def __init__(self, load: Load) -> None:
        self._load = load
        self.entries = {
            entry.key: (n, entry) for n, entry in enumerate(load.checkpoint.table.entries())
        }

    def has_values(self, writes: list[Write]) -> bool:
        load, records = self._load, {}
        if any(self.entries[write.key][1].properties is not None for write in writes):
            return False
        reads = [Read(write.key, load.checkpoint.find(write.key, None, None)) for write in writes]
        load.read([], reads, lambda read, record: records.update({read.key: record}))
        # Equal values can have different pickles, by which of their parts are one object.
        return all(
            records[key] == serialized(value).getvalue()
            or exact_digest_of(value)
            == exact_digest_of(unpickled(records[key], True, load.path, key, on_cpu=True))
            for key, value in ((write.key, write.source) for write in writes)
        )

    def has_tensors(self, writes: list[Write]) -> bool:
        self._load.check_keys(write.key for write in writes)
        reads: list[Read] = []
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        size, not_plain = 0, self._load.checkpoint.archived_keys()
        for write in writes:
            assert write.tensor is not None and write.box is not None
            number, _ = self.entries[write.key]
            tensor = kinds.unwrapped(write.tensor)
            if not kinds.is_array(tensor):
                row = self._load.checkpoint.find(write.key, write.box.offsets, None)
                if not is_record_of(self._load.read_record(row.number), tensor):
                    return False
                continue
            if write.key in not_plain:
                return False
            for box, live in _pieces(tensor, write.box.offsets):
                room = torch.empty(live.shape, dtype=live.dtype, device="cpu")
                reads += self._load.reads_into(write.key, number, [Shard(box, room)])
                pairs.append((live, room))
                size += live.numel() * live.itemsize
                if size >= _BATCH_BYTES:
                    if not self._match(reads, pairs):
                        return False
                    reads, pairs, size = [], [], 0
        return self._match(reads, pairs)

    def _match(self, reads: list[Read], pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
        self._load.read(reads)
        return all(kinds.have_equal_bits(*pair) for pair in pairs)


def _pieces(array: torch.Tensor, start: torch.Size) -> Iterator[tuple[Box, torch.Tensor]]:
    for offsets, sizes in arrays.pieces(array.shape, _BATCH_BYTES // array.itemsize):
        if 0 not in sizes:
            at = torch.Size(a + b for a, b in zip(start, offsets, strict=True))
            yield Box(at, torch.Size(sizes)), arrays.narrow(array, offsets, sizes)
