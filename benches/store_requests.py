"""The requests of a large job's save and load, against S3's rates for a prefix. A simulation.

Each rank is a process that drives the real writer or reader, told that it is one of many. They take
turns, so each rank's requests are timed from its first, as if all had started at once.
"""

import bisect
import collections
import multiprocessing
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
from dcpfast import FastLoadPlanner, FastReader, FastSavePlanner, FastWriter
from dcpfast._compat import Boxed
from measure import print_table
from support.s3_proxy import Proxy
from support.s3_requests import READS
from support.s3_server import BUCKET

LIMITS = {"writes": 3500, "reads": 5500}
TENSORS, COLUMNS = 8, 1024
AT_ONCE = 32


class Job:
    """Rank 1 has `mib` MiB, and the others next to nothing."""

    def __init__(self, endpoint, ranks, mib):
        self.endpoint, self.ranks = endpoint, ranks
        self.rows = [1, (mib << 20) // (4 * COLUMNS * TENSORS), *[1] * (ranks - 2)]

    def state(self, rank):
        shape, start = torch.Size([sum(self.rows), COLUMNS]), torch.Size([sum(self.rows[:rank]), 0])
        shards = (torch.empty(self.rows[rank], COLUMNS) for _ in range(TENSORS))
        return {str(n): Boxed(shape, torch.float32, {start: s}) for n, s in enumerate(shards)}

    def storage(self, kind, rank):
        # The server ignores the region, so it can tell the proxy whose request this is.
        options = {"endpoint_url": self.endpoint, "client_kwargs": {"region_name": f"rank-{rank}"}}
        group = SimpleNamespace(rank=rank, world_size=self.ranks)
        return kind(f"s3://{BUCKET}/large-job", storage_options=options, process_group=group)

    def plan(self, rank):
        planner, writer = FastSavePlanner(), self.storage(FastWriter, rank)
        planner.set_up_planner(self.state(rank), None, rank == 0)
        writer.set_up_storage_writer(rank == 0, rank=rank)
        return planner, writer, writer.prepare_local_plan(planner.create_local_plan())

    def write(self, rank, reply):
        planner, writer, _ = self.plan(rank)
        return writer.write_data(planner.finish_plan(reply), planner).value()

    def save(self):
        plans = [pickle.dumps(self.plan(rank)[2]) for rank in range(1, self.ranks)]
        planner, writer, own = self.plan(0)
        plans, metadata = planner.create_global_plan([own, *map(pickle.loads, plans)])
        own, *replies = writer.prepare_global_plan(plans)
        others = _in_processes(self.write, enumerate(replies, 1))
        results = writer.write_data(planner.finish_plan(own), planner).value()
        writer.finish(metadata, [results, *others])

    def read(self, rank):
        planner, reader = FastLoadPlanner(), self.storage(FastReader, rank)
        metadata = reader.read_metadata()
        planner.set_up_planner(self.state(rank), metadata, rank == 0)
        reader.set_up_storage_reader(metadata, rank == 0)
        plan = planner.finish_plan(reader.prepare_local_plan(planner.create_local_plan()))
        reader.read_data(plan, planner).wait()

    def load(self):
        _in_processes(self.read, zip(range(self.ranks)))


def _in_processes(function, arguments):
    with multiprocessing.get_context("fork").Pool(AT_ONCE, maxtasksperchild=1) as pool:
        return pool.starmap(function, arguments, chunksize=1)


def _kinds(requests):
    counts = collections.Counter(request.kind for request in requests)
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())


def _rates(by_rank, copies=1):
    """The requests of the busiest second, and of the average one."""
    for name, limit in LIMITS.items():
        times = sorted(
            request.time - requests[0].time
            for requests in by_rank
            for request in requests
            if (request.kind in READS) == (name == "reads")
        )
        seconds = [bisect.bisect_left(times, time + 1) - n for n, time in enumerate(times)]
        peak, mean = max(seconds, default=0), len(times) / max([1, *times])
        yield f"{copies * peak:,}; {copies * mean:,.0f} (of {limit:,})"


def print_requests(server, ranks, mib):
    proxy, rows = Proxy(server), []
    job = Job(proxy.endpoint, ranks, mib)

    def the_group(group, *_, **__):
        return group

    with (
        mock.patch("dcpfast.plugin.writer.ranks_of", the_group),
        mock.patch("dcpfast.plugin.reader.ranks_of", the_group),
    ):
        for work, call in [("save", job.save), ("load", job.load)]:
            with proxy.recording() as requests:
                call()
            by_rank = [[] for _ in range(ranks)]
            for request in requests:
                by_rank[int(request.region.removeprefix("rank-"))].append(request)
            first, large, *small = by_rank
            busiest = max(small, key=len)
            rows += [
                [work, "rank 0", _kinds(first), "", ""],
                [work, "a small rank, at most", _kinds(busiest), "", ""],
                [work, f"the rank of {mib} MiB", _kinds(large), "", ""],
                [work, "all ranks", _kinds(requests), *_rates(by_rank)],
                [work, f"if all had {mib} MiB", _kinds(large * ranks), *_rates([large], ranks)],
            ]
    proxy.close()
    print(f"{ranks:,} simulated ranks. Rates are for the busiest second; and on average.\n")
    print_table(["", "", "Requests", "Writes a second", "Reads a second"], rows)
