"""What a save or a load did on this rank."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

__all__ = ["ReadStats", "SaveStats", "WriteStats"]

logger = logging.getLogger("dcpfast")


@dataclasses.dataclass
class _Stats:
    bytes: int = 0
    """The size of the tensors and values, without headers and padding."""
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """The time spent in each phase."""
    io_mode: Literal["direct", "buffered"] | None = None

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in self.seconds.items())
        return f"{self.bytes / 1e6:,.1f} MB, {self.io_mode} I/O; {phases}"


@dataclasses.dataclass
class WriteStats(_Stats):
    """Statistics of a save. Its phases are "plan", "write" and, if the rank commits, "commit"."""

    files: int = 0


@dataclasses.dataclass
class ReadStats(_Stats):
    """Statistics of a load. Its phases are "metadata", "plan" and "read"."""

    bytes_read: int = 0
    """The bytes read from storage, with headers and the unused parts of checksummed blocks."""
    verified: Literal["checkpoint", "records", "partly", "no"] = "no"
    """How far the load was verified.

    "checkpoint": every byte used is the one that this very save wrote.
    "records": every record used is intact; a stock checkpoint cannot show that all are of one save.
    "partly": like "records", but `unverifiable` records, which may be all, had no checksum.
    """
    unverifiable: int = 0

    def __str__(self) -> str:
        return f"{super().__str__()}; verified: {self.verified}"


@dataclasses.dataclass(frozen=True)
class SaveStats:
    """The figures of one of a Checkpointer's saves. The times are this rank's, in seconds."""

    step: int
    path: Path | str
    bytes: int
    """What all ranks wrote together, without headers and padding."""
    stall: float
    """How long training was held up: for the save before this one, and for the snapshot."""
    time_to_commit: float
    """From the start of the stall until the checkpoint was whole and durable."""
    shared_bytes: int = 0
    """What was unchanged, and so is shared with an earlier checkpoint. It is not in `bytes`."""

    def __str__(self) -> str:
        shared = f" and {self.shared_bytes / 1e6:,.1f} MB shared" * bool(self.shared_bytes)
        return (
            f"step {self.step}, {self.bytes / 1e6:,.1f} MB{shared}, stall {self.stall:.3f} s, "
            f"committed after {self.time_to_commit:.3f} s"
        )


@contextlib.contextmanager
def timed(stats: _Stats, phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    stats.seconds[phase] = time.perf_counter() - started
