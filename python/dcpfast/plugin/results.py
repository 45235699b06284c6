"""A rank's report of its writes: one packed table, which DCP sees as a list of `WriteResult`s."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.checkpoint.storage import WriteResult

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast.errors import CheckpointError, IncompleteCheckpoint
from dcpfast.plugin.lazy import LazyList, stored_items


class Report(NamedTuple):
    table: bytes
    records: int
    added: bytes
    """A packed table of the entries that the rank wrote besides the plan's, or nothing."""


class Results(LazyList):
    report: Report

    @classmethod
    def of(cls, report: Report) -> "Results":
        results = cls()
        results.report = report
        return results

    @collector_paused()
    def unpack(self) -> list[Any]:
        # The results hold only torch's classes, so that a stock coordinator would still commit a
        # valid checkpoint.
        report, results = tuple(self.report), []
        for index, info in stored_items(_native.Table(self.report.table)):
            info.dcpfast_report = report
            results.append(WriteResult(index, info.length, info))
        return results


def count_results(results: Sequence[Sequence[WriteResult]], path: Path | str) -> dict[Report, int]:
    """Returns each report, with the number of its results that reached the coordinator."""
    counts: dict[Report, int] = {}
    for rank, of_rank in enumerate(results):
        if isinstance(of_rank, Results) and of_rank.is_untouched:
            counts[of_rank.report] = of_rank.report.records
            continue
        for result in of_rank:
            if not hasattr(result.storage_data, "dcpfast_report"):
                raise CheckpointError(
                    f"{path}: rank {rank} did not write with FastWriter, so nothing was "
                    "committed. Use it, or dcpfast.patch, on every rank",
                    str(path),
                )
            report = Report(*result.storage_data.dcpfast_report)
            counts[report] = counts.get(report, 0) + 1
    return counts


def check_whole(counts: dict[Report, int], path: Path | str) -> None:
    if any(count < report.records for report, count in counts.items()):
        raise IncompleteCheckpoint(
            f"{path}: some written items have no result. Nothing was committed", str(path)
        )
