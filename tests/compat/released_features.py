"""The runs whose folders are in `tests/corpus/dcpfast-71f6fa0`, one for each part of the format.

`python tests/compat/released_features.py FOLDER [RUN ...]` writes them with the installed dcpfast.
A run must stay as it is, since its folder describes it. A new feature gets a new run.
"""

import collections
import contextlib
import hashlib
import json
import os
import random
import sys
import warnings
from pathlib import Path

import dcpfast
import numpy
import torch
import torch.distributed as dist
from released_runs import Loader
from support import optimizers
from support.ranks import run_ranks
from support.subclasses import LowBitMomentum, Quantized, local_of
from support.training import adamw, mesh, wrap
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard


def ramp(*shape):
    """Values that depend on no generator, for what a script must build the same each time."""
    return (torch.arange(torch.Size(shape).numel()) % 251 / 256).view(shape)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, batch):
        return self.last(self.first(batch.to(self.last.weight.dtype)).tanh())


class Run:
    """A periodic save of step 1, and a rescue of step 2."""

    world_size, wrapper, options = 2, "fsdp2", ()
    make_optimizer = staticmethod(adamw)
    lost_ranks = ()

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.state, self.per_rank = {"total": torch.zeros(2)}, {"loader": Loader()}
        self.model = wrap(self.build(), self.wrapper)
        trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = self.make_optimizer(trained)
        for generator in (random.seed, numpy.random.seed, torch.manual_seed):
            generator(10 * seed + dist.get_rank())

    def build(self):
        return Net()

    def backward(self):
        self.model(torch.randn(4, 3)).square().mean().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["total"] += 1
        self.per_rank["loader"].position += 1 + dist.get_rank()

    def checkpointer(self, root, **options):
        options |= {"state": self.state, "per_rank": self.per_rank, **dict(self.options)}
        return dcpfast.Checkpointer(root, self.model, self.optimizer, **options)

    def values(self):
        """This rank's part of the run, read from the live objects, as JSON holds it."""
        states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]
        random.setstate(states[0]), numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {
            "model": _plain(dict(tensors)),
            "optimizer": _plain(self.optimizer_state()),
            "state": _plain(self.state),
            "per_rank": _plain(self.per_rank),
            "draws": draws,
        }

    def optimizer_state(self):
        return self.optimizer.state_dict()

    def write(self, root):
        """Returns the values of each checkpoint, by its name with no token."""
        with _crashing(self.checkpointer(root)) as checkpointer:
            values = {"step-000001": self.advance(checkpointer)}
            checkpointer.save()
            checkpointer.wait()
            values["rescue-000002"] = self.advance(checkpointer)
        return values

    def advance(self, checkpointer):
        self.step()
        checkpointer.step()
        return self.values()


@contextlib.contextmanager
def _crashing(checkpointer):
    checkpointer.resume()
    with contextlib.suppress(MemoryError), checkpointer:
        yield checkpointer
        dist.barrier()
        raise MemoryError
    dist.barrier()


def _plain(value):
    if hasattr(value, "state_dict"):
        return _plain(value.state_dict())
    if isinstance(value, dict):
        # Each version of torch has other settings in its groups.
        if "params" in value and "lr" in value:
            return {"lr": value["lr"]}
        return {repr(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [type(value).__name__, *map(_plain, value)]
    if isinstance(value := local_of(value), Quantized):
        return {"codes": _plain(value.codes), "scales": _plain(value.scales)}
    if isinstance(value, torch.Tensor):
        elements = value.tolist()
        if value.numel() > 64:
            elements = hashlib.sha256(repr(elements).encode()).hexdigest()
        return [str(value.dtype), elements]
    return repr(value)


class Lines(Run):
    """It goes back to step 1, which sets steps 2 and 3 aside. Each line has a tag."""

    world_size, wrapper = 1, "plain"

    def write(self, root):
        values = {}
        with self.checkpointer(root) as checkpointer:
            for step, tag in enumerate([None, "best", None], 1):
                values[f"step-{step:06}"] = self.advance(checkpointer)
                checkpointer.save(tag=tag)
        with contextlib.suppress(MemoryError), contextlib.ExitStack() as stack:
            checkpointer.resume(at=1)
            stack.enter_context(checkpointer)
            torch.manual_seed(99)
            values["step-000002-line2"] = self.advance(checkpointer)
            checkpointer.save(tag="after the spike")
            checkpointer.wait()
            values["rescue-000003-line2"] = self.advance(checkpointer)
            raise MemoryError
        return values


class SharedFiles(Run):
    """Step 3 takes its frozen weight's file from step 1. git keeps a copy, and not the link."""

    world_size, wrapper = 1, "plain"
    shared_bytes = 128 * 128 * 4

    def build(self):
        model = Net()
        model.backbone = nn.Linear(128, 128, bias=False).requires_grad_(False)
        model.backbone.weight.copy_(ramp(128, 128) + torch.initial_seed())
        return model

    def write(self, root):
        values = {}
        with self.checkpointer(root, every=1) as checkpointer:
            for step in (1, 2, 3):
                values[f"step-{step:06}"] = self.advance(checkpointer)
        assert checkpointer.stats.shared_bytes == self.shared_bytes
        return values


class SkipFrozen(Run):
    options = (("skip_frozen", True),)

    def build(self):
        model = Net()
        model.first.requires_grad_(False)
        model.first.weight.copy_(ramp(4, 3))
        model.first.bias.copy_(ramp(4))
        return model


class SubclassWeights(Run):
    wrapper = "plain"

    def build(self):
        model = Net()
        model.table = nn.Parameter(Quantized.of(torch.randn(4, 3)), requires_grad=False)
        self.state["average"] = Quantized.of(torch.randn(2, 3), by_row=False)
        return model

    def backward(self):
        super().backward()
        for param in self.optimizer.param_groups[0]["params"]:
            dist.all_reduce(param.grad)


class SubclassMoments(Run):
    make_optimizer = LowBitMomentum


class FlatSubclassMoments(SubclassMoments):
    wrapper = "fsdp1-flat"


class Replicas(Run):
    """Nothing synchronizes the ranks, so each has weights and moments of its own."""

    wrapper = "plain"


class ShardReplicas(Run):
    """The same for the two replicas of each of two shards."""

    world_size, wrapper = 4, "plain"

    def build(self):
        self.mesh = mesh(2, 2, names=("replicate", "shard"))
        local = torch.randn(2, 3) + dist.get_rank() / 64
        return nn.ParameterDict({"weight": self.sharded(local)})

    def sharded(self, local):
        return DTensor.from_local(local, self.mesh, [Replicate(), Shard(0)])

    def backward(self):
        self.model["weight"].grad = self.sharded(torch.randn(2, 3))


class PartialRescue(Run):
    wrapper, lost_ranks = "ddp", (0,)


class PartialShardedRescue(Run):
    world_size, wrapper, lost_ranks = 4, "fsdp1-hybrid-flat", (0, 3)


class Masters(Run):
    make_optimizer = optimizers.OverMasters

    def build(self):
        return Net().bfloat16()

    def optimizer_state(self):
        return super().optimizer_state() | {"masters": self.optimizer.masters}


class FlatMasters(Masters):
    wrapper = "fsdp1-flat"


class WrapperOptimizer(Run):
    make_optimizer = optimizers.Lookahead


class TwoOptimizersInOne(Run):
    make_optimizer = optimizers.Combined


class OptimizerExtras(Run):
    world_size, wrapper, make_optimizer = 1, "plain", optimizers.Hooked


class Zero(Run):
    wrapper, make_optimizer = "ddp", staticmethod(optimizers.zero)

    def optimizer_state(self):
        return self.optimizer.optim.state_dict()


class Stages(Run):
    """Each rank has other parameters, so the groups' settings are saved by parameter."""

    wrapper = "plain"

    def build(self):
        return nn.ModuleDict({f"stage{dist.get_rank()}": Net()})

    def backward(self):
        (stage,) = self.model.values()
        stage(torch.randn(4, 3)).square().mean().backward()
        self.optimizer.param_groups[0]["lr"] /= 2 + dist.get_rank()


class Described(Run):
    """A tie, a buffer that is not persistent, one that starts as None, and awkward entries."""

    world_size, wrapper = 1, "plain"

    def build(self):
        model = Net()
        model.tied = nn.Linear(3, 4)
        model.tied.weight, model.tied.bias = model.first.weight, model.first.bias
        model.register_buffer("rotary", ramp(5, 20), persistent=False)
        model.register_buffer("scale", None)
        self.state |= {"average": Net(), "history": {}, "recent": collections.deque(maxlen=3)}
        return model

    def backward(self):
        super().backward()
        self.model.scale = torch.randn(2)
        self.state["history"][len(self.state["history"])] = ({"a.b": None}, [], {1.5}, b"\xff")
        self.state["recent"].append(numpy.float32(len(self.state["recent"])))


RUNS = {
    "lines": Lines,
    "shared-files": SharedFiles,
    "skip-frozen": SkipFrozen,
    "subclass-weights": SubclassWeights,
    "subclass-moments": SubclassMoments,
    "flat-subclass-moments": FlatSubclassMoments,
    "replicas": Replicas,
    "shard-replicas": ShardReplicas,
    "partial-rescue": PartialRescue,
    "partial-sharded-rescue": PartialShardedRescue,
    "masters": Masters,
    "flat-masters": FlatMasters,
    "wrapper-optimizer": WrapperOptimizer,
    "two-optimizers-in-one": TwoOptimizersInOne,
    "optimizer-extras": OptimizerExtras,
    "zero": Zero,
    "stages": Stages,
    "described": Described,
}


def write(name):
    # A checkpoint records its absolute path, and this one says nothing of the machine.
    kind, root = RUNS[name], Path("/proc/self/cwd", name, "run")
    by_rank = run_ranks(kind.world_size, lambda rank: kind(seed=0).write(root))
    for rank in kind.lost_ranks:
        for file in root.glob(f"rescue-*/__{rank}[._]*"):
            file.unlink()
    expected = {checkpoint: [values[checkpoint] for values in by_rank] for checkpoint in by_rank[0]}
    Path(name, "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*ranks hold different values")
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    for name in sys.argv[2:] or RUNS:
        write(name)
