"""One rank's part in one save: it writes its share, and the coordinator then commits."""

import contextlib
import functools
import pickle
import secrets
import time
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from dcpfast import _native
from dcpfast._io.native import Entry
from dcpfast._io.options import WriterOptions, native_context
from dcpfast._io.writing import Audit, Fetch, RankWriter, Write, audit_live, most_bytes_of
from dcpfast.errors import CheckpointError
from dcpfast.stats import WriteStats, logger

DCP_VERSION = "1.0.0"
"""What torch calls the version of the checkpoints that we write."""


def new_token() -> str:
    """Makes the part of the data files' names by which a save that fails can be cleared away."""
    return secrets.token_hex(8)


def pickled_attributes(of_metadata: dict[str, Any], of_entries: dict[str, Any]) -> bytes:
    """Packs all of torch's `Metadata` that is not a key, a chunk or a place in a file."""
    try:
        return pickle.dumps((of_metadata, of_entries), protocol=4)
    except Exception as error:
        raise CheckpointError(
            f"the planner put something in the metadata that cannot be pickled ({error!r})"
        ) from None


def _no_fetch(write: Write) -> NoReturn:
    raise CheckpointError(f"key {write.key!r} is no tensor that is at hand", key=write.key)


class Save:
    """Attributes:

    destination: Checks the folder, and removes the files of a save that will not be committed.
    non_finite: The keys of the trained weights that this rank wrote with a NaN or an infinity.
    """

    def __init__(
        self,
        location: _native.Location,
        options: WriterOptions,
        *,
        save_id: str,
        world_size: int,
        is_beside_training: bool,
        alone_as: int | None = None,
    ) -> None:
        """In a rank-local save, each rank commits its own part, `alone_as` that rank."""
        self.save_id, self.shown_path = save_id, str(location.path)
        location = options.applied_to(location, world_size)
        self.path, self.stats = location.path, WriteStats()
        self.shared_bytes, self.non_finite = 0, list[str]()
        self._options, self._started = options, time.perf_counter()
        self.destination = _native.Destination(
            location,
            native_context(options.thread_count, is_beside_training),
            save_id=save_id,
            world_size=world_size,
            alone_as=alone_as,
            overwrite=bool(options.overwrite),
            shared_filesystem=bool(options.shared_filesystem),
            visibility_timeout=options.visibility_timeout,
            stock_file_names=bool(options.stock_file_names),
        )

    def write(
        self,
        rank: int,
        token: str | None,
        writes: Sequence[Write],
        fetch: Fetch,
        audit: Audit | None = audit_live,
    ) -> bytes:
        """Writes this rank's files, and returns the report that the coordinator needs of them."""
        self.stats.seconds["plan"] = time.perf_counter() - self._started
        core = _native.Writer(
            self.destination,
            rank=rank,
            token=token,
            file_per_record=not self._options.single_file_per_rank,
            planned_bytes=most_bytes_of(writes),
        )
        return self._run(core, writes, fetch, audit)

    def write_group(
        self,
        rank: int,
        token: str,
        writes: Sequence[Write],
        file: _native.GroupFile,
        earlier: _native.Location | None,
    ) -> bytes:
        """Adds one file of staged tensors. It is shared with `earlier`, if that has it intact."""
        size = most_bytes_of(writes)
        start = functools.partial(
            _native.Writer.of_group,
            self.destination,
            rank=rank,
            token=token,
            planned_bytes=size,
            file=file,
        )
        if earlier is not None and file.has_earlier:
            try:
                return self._run(start(earlier=earlier), writes, _no_fetch, is_shared=True)
            except (CheckpointError, OSError) as error:
                logger.info("a file of %s is written afresh: %s", earlier.path, error)
        return self._run(start(earlier=None), writes, _no_fetch)

    def _run(
        self,
        core: _native.Writer,
        writes: Sequence[Write],
        fetch: Fetch,
        audit: Audit | None = None,
        is_shared: bool = False,
    ) -> bytes:
        stats, started = self.stats, time.perf_counter()
        with contextlib.closing(core):
            writer = RankWriter(core, audit)
            writer.write(writes, fetch)
            summary = core.finish()
        self.non_finite += writer.non_finite()
        stats.seconds["write"] = stats.seconds.get("write", 0) + time.perf_counter() - started
        stats.files, stats.io_mode = stats.files + summary.files, summary.io_mode
        if is_shared:
            self.shared_bytes += writer.bytes
        else:
            stats.bytes += writer.bytes
        if not summary.is_synced:
            warnings.warn(
                "this file system cannot fsync, so a checkpoint may not survive a power cut",
                RuntimeWarning,
                stacklevel=1,
            )
        return summary.report

    def commit(
        self, entries: list[Entry], attributes: bytes, reports: list[bytes]
    ) -> _native.Table:
        """Makes the ranks' files the checkpoint, if they hold all that was planned."""
        return self.destination.commit(entries, attributes, reports)

    def log(self) -> None:
        logger.info("saved to %s: %s", self.path, self.stats)
