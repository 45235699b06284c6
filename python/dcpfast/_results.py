"""What a rank tells the coordinator of its writes: one packed table, seen as `WriteResult`s."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.checkpoint.storage import WriteResult

from . import _native
from ._lazy import LazyList, stored_items
from .errors import IncompleteCheckpoint


class Report(NamedTuple):
    table: bytes
    records: int


class _Stored(NamedTuple):
    """A `WriteResult.storage_data`. The results of one rank share one report."""

    relative_path: str
    offset: int
    length: int
    report: Report


class Results(LazyList):
    report: Report

    @classmethod
    def of(cls, report: Report) -> "Results":
        results = cls()
        results.report = report
        return results

    def unpack(self) -> list[Any]:
        return [
            WriteResult(i, at.length, _Stored(at.relative_path, at.offset, at.length, self.report))
            for i, at in stored_items(_native.Table(self.report.table))
        ]


def count_results(results: Sequence[Sequence[WriteResult]]) -> dict[Report, int]:
    """The reports, and how many of the results of each have arrived."""
    counts: dict[Report, int] = {}
    for of_rank in results:
        if isinstance(of_rank, Results) and of_rank.is_untouched:
            counts[of_rank.report] = of_rank.report.records
            continue
        for result in of_rank:
            counts[result.storage_data.report] = counts.get(result.storage_data.report, 0) + 1
    return counts


def check_whole(counts: dict[Report, int], path: Path) -> None:
    if any(count < report.records for report, count in counts.items()):
        raise IncompleteCheckpoint(
            f"{path}: some written items have no result. Nothing was committed", str(path)
        )
