"""Planning and metadata for a large job, beside stock. A simulation.

One process drives the real planner, writer and reader objects for each rank in turn, and pickles
what DCP would send. Only the coordinator's work and one rank's load preparation are timed.
Stock has its plan caching on, and writes no data files. `scale_training.py` has the training layer.
"""

import gc
import pickle
import shutil

import scale_training as training
import torch.distributed.checkpoint as dcp
from dcpfast import FastLoadPlanner, FastReader, FastSavePlanner, FastWriter
from measure import Cost, measure, on_ranks, typical
from report import OURS, timed
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

RANKS, TENSORS = 1024, 500


def state_of(rank, ranks, tensors):
    return {"model": dict.fromkeys(training.names_of(tensors), training.shard_of(rank, ranks))}


def on_other_ranks(work):
    """What they keep, such as cached plans, is hidden from the coordinator's garbage collector."""
    gc.disable()
    result = work()
    gc.freeze()
    gc.enable()
    return result


class Job:
    def __init__(self, side, folder, ranks, tensors):
        self.is_stock = side == "stock"
        self.folder, self.ranks, self.tensors = folder, ranks, tensors
        self.results = None

    def set_up(self, rank):
        if self.is_stock:
            # The stock cache is kept by class name, and each rank needs its own.
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            planner._cached_plans_key = f"rank {rank}"
            writer = dcp.FileSystemWriter(self.folder)
        else:
            planner = FastSavePlanner()
            writer = FastWriter(
                self.folder, sync_files=rank == 0, thread_count=None if rank == 0 else 1
            )
        planner.set_up_planner(state_of(rank, self.ranks, self.tensors), None, rank == 0)
        writer.set_up_storage_writer(rank == 0, rank=rank)
        return planner, writer

    def local_plan(self, rank):
        planner, writer = self.set_up(rank)
        return pickle.dumps(writer.prepare_local_plan(planner.create_local_plan()))

    def write(self, rank, reply):
        planner, writer = self.set_up(rank)
        planner.create_local_plan()
        plan = planner.finish_plan(pickle.loads(reply))
        if not self.is_stock:
            return pickle.dumps(writer.write_data(plan, planner).value())
        # The stock writer would need minutes, and its data files are never read here.
        file, size = f"__{rank}_0.distcp", 1705
        places = (_StorageInfo(file, n * size, size) for n in range(len(plan.items)))
        return pickle.dumps(
            [WriteResult(i.index, size, at) for i, at in zip(plan.items, places, strict=True)]
        )

    def save(self):
        """The coordinator's cost, and the bytes that it receives and broadcasts."""
        plans = on_other_ranks(lambda: [self.local_plan(rank) for rank in range(self.ranks)])
        planner, writer = self.set_up(0)
        replies, metadata, broadcast = [], [], []

        def plan():
            global_plans, planned = planner.create_global_plan([*map(pickle.loads, plans)])
            replies.extend(map(pickle.dumps, writer.prepare_global_plan(global_plans)))
            metadata.append(planned)

        def finish():
            writer.finish(metadata[0], [*map(pickle.loads, self.results)])
            broadcast.append(pickle.dumps(metadata[0]))

        planning = measure(plan, training.WARMED)
        # A repeated save commits the same files again, which is all the same to the coordinator.
        self.results = self.results or on_other_ranks(
            lambda: [self.write(*reply) for reply in enumerate(replies)]
        )
        finishing = measure(finish, training.WARMED)
        seconds, cpu_seconds, _ = map(sum, zip(planning, finishing, strict=True))
        cost = Cost(seconds, cpu_seconds, max(planning.extra_mib, finishing.extra_mib))
        return cost, [sum(map(len, sent)) / 1e6 for sent in (plans, self.results, broadcast)]


def save(side, folder, ranks, tensors, saves):
    shutil.rmtree(folder, ignore_errors=True)
    job = Job(side, folder, ranks, tensors)
    return [job.save() for _ in range(saves)]


def prepare_load(reader, planner, folder, ranks, tensors):
    def prepare():
        metadata = reader.read_metadata()
        planner.set_up_planner(state, metadata, False)
        reader.set_up_storage_reader(metadata, False)
        plan = reader.prepare_local_plan(planner.create_local_plan())
        items.extend(planner.finish_plan(pickle.loads(pickle.dumps(plan))).items)

    state, items = state_of(ranks // 2, ranks, tensors), []
    reader, planner = reader(folder), planner()
    cost = measure(prepare)
    assert len(items) == tensors
    return cost


def read_metadata(folder, with_pickle):
    # Either takes less than this.
    kept, memory = [], 12 * (folder / ".metadata").stat().st_size
    if not with_pickle:
        return measure(lambda: kept.append(FastReader(folder).read_metadata()), memory)
    gc.disable()
    with open(folder / ".metadata", "rb") as stream:
        return measure(lambda: kept.append(pickle.load(stream)), memory)


def measurements(side, folder, size):
    """The work, who did it, its cost, and a note."""
    costs = on_ranks(1, save, side, folder, *size, 2)
    for work, (cost, sent) in zip(["first save", "repeated save"], costs, strict=False):
        yield work, side, cost, "plans {:.1f}, results {:.1f}, broadcast {:.1f} MB".format(*sent)
    note = f".metadata {(folder / '.metadata').stat().st_size / 1e6:.0f} MB"
    loaders = FastReader, FastLoadPlanner
    if side == "stock":
        loaders = dcp.FileSystemReader, dcp.DefaultLoadPlanner
        for who, with_pickle in [("pickle.load, no gc", True), ("dcpfast", False)]:
            costs = [on_ranks(1, read_metadata, folder, with_pickle) for _ in range(3)]
            yield "read stock metadata", who, typical(costs), note
    rounds = range(1 if side == "stock" else 3)
    costs = [on_ranks(1, prepare_load, *loaders, folder, *size) for _ in rounds]
    yield "prepare a load", side, typical(costs), note


def training_measurements(folder, size):
    saves = on_ranks(1, training.saves, folder / "save", *size)
    for work, (cost, received) in zip(["first save", "repeated save"], saves, strict=True):
        yield work, "dcpfast.save", cost, f"received {received:.1f} MB"
    added = on_ranks(1, training.local_tier, folder / "save", size[0])
    for work, (cost, received) in zip(["share out the copies", "find a step"], added, strict=True):
        yield work, "the local tier", cost, f"received {received:.2f} MB"
    yield (
        "whole load",
        "dcpfast.load",
        on_ranks(1, training.load, folder / "save", *size, False),
        "",
    )


def rescue_measurements(folder, size):
    cost = on_ranks(1, training.rescue, folder / "rescue", *size)
    metadata = sum(part.stat().st_size for part in folder.glob("rescue/*.metadata"))
    yield (
        "one part of a rescue",
        "Checkpointer",
        cost,
        f"all parts' metadata {metadata / 1e6:.0f} MB",
    )
    yield "whole load", "a rescue", on_ranks(1, training.load, folder / "rescue", *size, True), ""


def rows(options):
    def costs_of(found):
        return {(work, who): cost for work, who, cost, _note in found}

    def row(title, work, who, peers, target=None):
        named = {name: costs[key] for name, key in peers.items()}
        place = "simulated, {:,} ranks x {:,} tensors".format(*size)
        return timed(title, place, named | {OURS: costs[work, who]}, target=target)

    def stock(work):
        return {"stock": (work, "stock")}

    # A small scale has fewer ranks, and a large one has more tensors.
    ranks = max(round(RANKS * min(options.scale, 1) / 8), 2) * 8
    size, costs = (ranks, round(TENSORS * max(options.scale, 1))), {}
    for side in ("stock", "dcpfast"):
        costs |= costs_of(measurements(side, options.tmpfs / side, size))
    for work in ("first save", "repeated save"):
        yield row(f"`dcp.save`, the coordinator of a {work}", work, "dcpfast", stock(work))
    work = "prepare a load"
    yield row("`dcp.load`, one rank's planning", work, "dcpfast", stock(work))
    work = "read stock metadata"
    peer = {"pickle.load with no collector": (work, "pickle.load, no gc")}
    yield row("Reading stock's metadata", work, "dcpfast", peer, target=10)
    costs |= costs_of(training_measurements(options.tmpfs / "training", size))
    work = "repeated save"
    yield row(f"`save`, the coordinator of a {work}", work, "dcpfast.save", stock(work), target=100)
    peer = {"stock's planning alone": ("prepare a load", "stock")}
    yield row("`load`, the first rank", "whole load", "dcpfast.load", peer)
    yield row("Local tier, finding a step", "find a step", "the local tier", {})
    # Every rank writes its part for real, which takes long.
    size = ranks // 4, size[1]
    costs |= costs_of(rescue_measurements(options.tmpfs / "training", size))
    yield row("A rescue, one rank's part", "one part of a rescue", "Checkpointer", {})
    yield row("`load` of a rescue, the first rank", "whole load", "a rescue", {})
