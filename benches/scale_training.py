"""`dcpfast.save`, `dcpfast.load` and the rescue for a large job. It is part of `scale.py`.

Each rank of a save is a thread that runs the real code, and only one runs at a time. What the
collectives would send is pickled. The coordinator's work between a gather and its reply is timed.
"""

import gc
import pickle
import threading
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from dcpfast._compat import Boxed
from dcpfast._io.options import ReaderOptions, WriterOptions, locate
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.digest import arrays_of_all, digests_of
from dcpfast.training.checkpointer.local import resuming
from dcpfast.training.checkpointer.local.nodes import errands_of
from dcpfast.training.checkpointer.resuming import examined
from dcpfast.training.load.phases import LoadOptions, load_run
from dcpfast.training.load.saved.contents import Source
from dcpfast.training.rescue.marks import WEIGHTS
from dcpfast.training.rescue.part import write_part
from dcpfast.training.save import writing
from dcpfast.training.save.listing import Differences
from dcpfast.training.save.plan import Planner
from dcpfast.training.save.sharing import Shares
from dcpfast.training.state import schema, trees
from dcpfast.training.state.contents import Item, Role, own_item
from dcpfast.training.state.run import Run
from measure import Cost, measure, warm_free_memory
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

ROWS, COLUMNS = 4, 8
WARMED = 1 << 30
"""The free memory that is touched before a coordinator's work, whoever's it is."""
PARTS = ("attention.wq", "attention.wk", "attention.wv", "attention.wo", "feed_forward.w1")


def names_of(tensors):
    return [f"layers.{n // 5}.{PARTS[n % 5]}.weight" for n in range(tensors)]


def shard_of(rank, ranks):
    """The rank's rows of a tensor. They are few, since only the number of chunks matters."""
    boxes = {torch.Size([ROWS * rank, 0]): torch.zeros(ROWS, COLUMNS)}
    return Boxed(torch.Size([ROWS * ranks, COLUMNS]), torch.float32, boxes)


def items_of(rank, ranks, names):
    shard = trees.single(shard_of(rank, ranks))
    weights = [Item((schema.MODEL, name), Role.WEIGHT, shard, (name,)) for name in names]
    return [*weights, own_item(schema.of_rank(rank, "seed"), rank)]


class Network:
    def __init__(self, size):
        self.turn, self.barrier = threading.Lock(), threading.Barrier(size)
        self.messages, self.planners = [b""] * size, [Planner() for _ in range(size)]

    def run(self, work):
        """Returns the coordinator's cost, and the MB that it received."""
        self.seconds = self.cpu_seconds = self.received = 0

        def run(rank):
            with self.turn:
                try:
                    work(Simulated(self, rank))
                except BaseException:
                    self.barrier.abort()
                    raise

        # The other ranks' objects would not be in the coordinator's heap.
        gc.disable()
        threads = [threading.Thread(target=run, args=[rank]) for rank in range(len(self.messages))]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert not self.barrier.broken
        return Cost(self.seconds, self.cpu_seconds, float("nan")), self.received / 1e6

    def wait_for_all(self):
        self.turn.release()
        self.barrier.wait()
        self.turn.acquire()


class Simulated(Ranks):
    def __init__(self, network, rank):
        self.network, self.rank, self.size, self.group = network, rank, len(network.messages), None

    def settled(self, items):
        """Returns what was planned, with the plan that the comparison of replicas gives."""
        planned = self.network.planners[self.rank].plan(lambda: items, self, step=1)
        return planned._replace(plan=planned.plan.settled(lambda: planned.snapshot, self))

    def _gather(self, said):
        network = self.network
        network.messages[self.rank] = pickle.dumps(said)
        network.wait_for_all()
        if self.rank:
            return []
        network.turn.release()
        while network.barrier.n_waiting < self.size - 1:
            time.sleep(0.01)
        network.turn.acquire()
        network.received += sum(map(len, network.messages))
        warm_free_memory(WARMED)
        self._started = time.perf_counter(), time.process_time()
        return [*map(pickle.loads, network.messages)]

    def _scatter(self, verdicts):
        return self._reply(lambda: [*map(pickle.dumps, verdicts)])

    def _broadcast(self, verdict):
        return self._reply(lambda: [pickle.dumps(verdict)] * self.size)

    def _reply(self, pickled):
        network = self.network
        if not self.rank:
            network.replies = pickled()
            network.seconds += time.perf_counter() - self._started[0]
            network.cpu_seconds += time.process_time() - self._started[1]
        network.wait_for_all()
        return pickle.loads(network.replies[self.rank])


class Echoed(Ranks):
    """The first rank of a job whose other ranks all say what it says."""

    def __init__(self, size, rank=0):
        self.rank, self.size, self.group = rank, size, None

    def _gather(self, said):
        return [*map(pickle.loads, [pickle.dumps(said)] * self.size)]

    def _scatter(self, verdicts):
        own, *_ = map(pickle.dumps, verdicts)
        return pickle.loads(own)

    def _broadcast(self, verdict):
        return verdict


def destination(folder, rank):
    options = WriterOptions(sync_files=rank == 0, thread_count=None if rank == 0 else 1)
    return writing.Destination(locate(folder, None), options)


def saves(folder, ranks, tensors):
    def save(own):
        snapshot, plan, token = own.settled(items_of(own.rank, ranks, names))
        shares = Shares(writing.writes_of(snapshot, plan), plan)
        opened = destination(folder, own.rank).opened(ranks, is_blocking=True)
        writing.write(opened, plan, token, own, shares, audit=None)

    names, network = names_of(tensors), Network(ranks)
    return [network.run(save) for _ in range(2)]


def local_tier(folder, ranks):
    """What it adds to the save in `folder`, and to a load. Eight ranks are a node."""
    nodes = [{} for _ in range(0, ranks, 8)]
    for file in folder.iterdir():
        rank = 0 if file.name == ".metadata" else int(file.name.split("_")[2])
        nodes[rank // 8][file.name] = file.stat().st_size

    class Step(resuming._Step):
        def _holding(self, *_):
            node = self.tier.ranks.rank // 8
            return resuming._Holding(nodes[node] | nodes[node - 1], str(node))

        def _read(self, _holder, name, _size):
            return (folder / name).read_bytes()

    def copy(own):
        own.decide_for_each(lambda: (str(own.rank // 8), nodes[own.rank // 8]), errands_of)

    def place(own):
        tier = SimpleNamespace(ranks=own, local=locate(folder))
        Step(tier, None, "", 1).placement(ReaderOptions())

    return [Network(ranks).run(work) for work in (copy, place)]


def rescue(folder, ranks, tensors):
    """Returns what the last rank's part cost."""
    names = names_of(tensors)

    def write(rank):
        save, items = (
            destination(folder, rank).opened(ranks, "id", rank, is_blocking=True),
            items_of(rank, ranks, names),
        )
        shard, _ = arrays_of_all([items[0].tree.leaves[()]])
        marked = {WEIGHTS: dict(zip(shard, digests_of(shard), strict=True))}
        write_part(save, items.copy, 1, Echoed(ranks, rank), Differences(), lambda: marked)

    list(map(write, range(ranks - 1)))
    return measure(lambda: write(ranks - 1))


def load(folder, ranks, tensors, is_rescue):
    """The whole of the first rank's load, which includes the coordinator's work."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh, model = init_device_mesh("cpu", (ranks,)), nn.Module()
    for name in names_of(tensors):
        module = model
        for part in name.split(".")[:-1]:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        shard = DTensor.from_local(torch.ones(ROWS, COLUMNS), mesh, [Shard(0)])
        module.weight = nn.Parameter(shard)

    def work():
        source = Source(locate(folder, None), ReaderOptions())
        if is_rescue:
            source = source._replace(union=examined(source, False)[1])
        load_run(lambda: source, Run.of(model, None, None, None, False), LoadOptions(), own)

    own = Echoed(ranks)
    # `measure` would gather over the fake group.
    started = time.perf_counter(), time.process_time()
    work()
    cost = Cost(time.perf_counter() - started[0], time.process_time() - started[1], float("nan"))
    assert not any(parameter.to_local().any() for parameter in model.parameters())
    return cost
