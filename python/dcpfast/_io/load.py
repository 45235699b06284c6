"""One rank's load from one checkpoint: the checks before it, the reads, and how far they held."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dcpfast import _inert, _native
from dcpfast._compat import DTensor
from dcpfast._io.options import ReaderOptions, native_context
from dcpfast._io.reading import RankReader
from dcpfast._io.reads import Hooks, Read, Records, into_wrappers
from dcpfast._io.wrapper_reads import WrapperReader
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.casts import LossyCasts
from dcpfast._tensors.layouts import interleaved_dims
from dcpfast._tensors.shards import AnyBox, Shard
from dcpfast.errors import CheckpointError, CorruptCheckpoint, NotSupported
from dcpfast.stats import ReadStats, logger, timed

_LEAST_BATCH = 32 << 20


def open_checkpoint(
    location: _native.Location, options: ReaderOptions, rank: int, world_size: int, readers: int = 0
) -> _native.Checkpoint:
    """Where each rank stored its own copy of a key, `rank`'s is used.

    All `world_size` ranks share the store's rates, unless there are fewer `readers`.
    """
    context = native_context(options.thread_count)
    return _native.Checkpoint(
        options.applied_to(location, readers or world_size), context, rank, world_size
    )


def different_saves(path: Path | str, who: str, what: str = "saves") -> CheckpointError:
    return CheckpointError(
        f"{path}: {who} opened different {what}. Give every rank the same path; if another job "
        "has just saved to it, load again",
        str(path),
    )


class Load:
    def __init__(
        self,
        path: Path | str,
        checkpoint: _native.Checkpoint,
        options: ReaderOptions,
        stats: ReadStats,
        weights_only: bool = True,
    ) -> None:
        self.path, self.checkpoint, self.stats, self._options = path, checkpoint, stats, options
        self._table = checkpoint.table
        self._broken_keys: set[str] | None = None
        self._records = Records(checkpoint, self.read_record, path, weights_only)
        self.casts = LossyCasts()
        self._open: _native.Reader | None = None
        self.wrappers = WrapperReader(self._records, self._read)

    @contextlib.contextmanager
    def attributes(self) -> Iterator[tuple[Any, Any]]:
        """Yields the other attributes of torch's `Metadata`, and those of its entries by key.

        They can be anything, so an error in the block is taken for damage too.
        """
        pickled = self.checkpoint.attributes()
        try:
            yield _inert.loads(pickled, self._options.trusted_classes)
        except Exception as error:
            raise CorruptCheckpoint(
                f"{self.path}: its metadata holds objects that cannot be rebuilt ({error!r}). "
                "Restore .metadata from a copy, or use an earlier checkpoint",
                str(self.path),
            ) from None

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Executor]:
        """Yields a thread for the block's reads. Those that have not ended with it are cancelled.

        They share their buffers and open files, and so the kernel's readahead. Their lossy casts
        stay in `casts`, for the caller to warn of.
        """
        self._open = core = _native.Reader(self.checkpoint, bool(self._options.verify))
        thread = ThreadPoolExecutor(1, "dcpfast-read")
        try:
            yield thread
        finally:
            core.cancel()
            thread.shutdown(cancel_futures=True)
            self._open = None

    @functools.cached_property
    def least_batch(self) -> int:
        """The bytes that one `read` needs to keep its storage busy."""
        in_flight = _native.Reader(self.checkpoint, False).bytes_in_flight
        return _LEAST_BATCH if in_flight is None else 4 * in_flight

    def reads_into(self, key: str, entry: int, shards: list[Shard]) -> list[Read]:
        """Lists the reads that fill the shards from the checkpoint's entry of that number."""
        reads = []
        for overlap in self._table.overlaps(entry, [shard.box for shard in shards]):
            box, target = shards[overlap.wanted]
            place, sizes = overlap.in_wanted, overlap.sizes
            if sizes != box.sizes and not kinds.is_wrapper(target):
                target = arrays.narrow(kinds.unwrapped(target), place, sizes)
            reads.append(Read(key, overlap.row, overlap.in_stored, sizes, target, None, place))
        return reads

    def check_order(self, key: str, stored: Iterable[AnyBox], target: DTensor) -> None:
        """Raises if the rows that an interleaved target would get may be stored out of order."""
        dims = [] if self.checkpoint.is_ours else interleaved_dims(target)
        if any(box.sizes[dim] != target.size(dim) for box in stored for dim in dims):
            raise NotSupported(
                f"{self.path}: key {key!r} is interleaved here, and stock torch saved it in "
                "shards. If those were interleaved too, it stored their rows out of order: on the "
                "mesh that saved it, load into the same local tensors placed as plain Shards. If "
                "they were not, load what `reshard --world-size 1` makes of it",
                str(self.path),
                key,
            )

    def check_keys(self, keys: Iterable[str | None]) -> None:
        """Raises if the chunks of one of the keys do not make up its tensor."""
        # Our own were checked at their commit too, but only this check does not trust the writer.
        if self._broken_keys is None:
            self._broken_keys = set(self.checkpoint.broken_keys())
        if self._broken_keys:
            for key in sorted(self._broken_keys.intersection(keys)):
                self.checkpoint.check_key(key)

    def read(
        self,
        tensors: list[Read],
        values: Sequence[Read] = (),
        take_value: Callable[[Read, bytes], None] = lambda read, record: None,
        hooks: Hooks | None = None,
    ) -> None:
        """Does the reads. Nothing that they gave may be trusted unless this returns."""
        stats = self.stats
        with timed(stats, "read"):
            if wrapped := into_wrappers(tensors):
                self.wrappers.read(wrapped, self.casts)
                tensors = [read for read in tensors if not kinds.is_wrapper(read.target)]
            with self._core(self.checkpoint, tensors) as core:
                reader = RankReader(core, self._records, self.casts, hooks)
                for read, record in reader.read_values(values):
                    take_value(read, record)
                reader.read_tensors(tensors)
        stats.bytes += reader.bytes
        if self._options.verify:
            stats.verified = "checkpoint" if self.checkpoint.is_ours else "records"
        if stats.unverifiable:
            stats.verified = "partly"
        if self._open is None:
            self.casts.warn(self.path)

    def _read(self, checkpoint: _native.Checkpoint, reads: list[Read]) -> None:
        with self._core(checkpoint, reads) as core:
            reader = RankReader(core, self._records, self.casts, None)
            reader.read_tensors(reads)
        self.stats.bytes += reader.bytes

    def read_record(self, row: int) -> bytes:
        with self._core(self.checkpoint, []) as core:
            return core.read_records([row])[0]

    @contextlib.contextmanager
    def _core(self, checkpoint: _native.Checkpoint, reads: list[Read]) -> Iterator[_native.Reader]:
        """Yields a reader, and finishes its checks."""
        if self._open is not None and checkpoint is self.checkpoint:
            core = self._open.successor()
        else:
            core = _native.Reader(checkpoint, bool(self._options.verify))
        core.announce([read.row.number for read in reads])
        yield core
        summary = core.finish()
        self.stats.io_mode = summary.io_mode
        self.stats.bytes_read += summary.bytes_read
        self.stats.unverifiable += summary.unverifiable

    def log(self) -> None:
        logger.info("loaded from %s: %s", self.path, self.stats)
