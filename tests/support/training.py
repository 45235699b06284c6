"""A small model under every wrapper, and training that is the same each time."""

import copy
import warnings

import torch
import torch._dynamo  # Imported here, once, and not in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from .checkpoints import assert_same

WIDTH = 6
FAMILIES = ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"]
# Older versions of torch's recipe cannot give FSDP1 a parameter with fewer rows than ranks.
RECIPE_OUTPUTS = 1 if torch.__version__ >= "2.13" else 2

# On the CPU, older versions of FSDP2 need these methods, cannot gather again for backward, and
# cannot train under HSDP.
OLD_FSDP2 = not hasattr(torch.cpu.Stream, "record_event")
if OLD_FSDP2:
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up = nn.Linear(WIDTH, 12)
        self.down = nn.Linear(12, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).tanh()))


class Net(nn.Module):
    """`head` has fewer rows than there are ranks, and `expert` is used only when asked for."""

    def __init__(self, dropout=0.0, norm=False, tied=False, expert=False, outputs=1):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.norm = nn.BatchNorm1d(WIDTH) if norm else nn.Identity()
        self.last = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, outputs)
        self.expert = Block(dropout) if expert else None
        if tied:
            self.last.weight = self.first.weight

    def forward(self, x, use_expert=False):
        x = self.first(x)
        for block in [*self.blocks, *([self.expert] if use_expert else [])]:
            x = block(x)
        return self.head(self.last(self.norm(x)))


def build(kind, seed=0, frozen=False, **options):
    torch.manual_seed(seed)
    model = Net(**options)
    set_frozen(model, frozen)
    return wrap(model, kind)


def set_frozen(model, frozen):
    """The first block, which is a whole unit under FSDP."""
    for name, parameter in model.named_parameters():
        if "blocks.0." in name:
            parameter.requires_grad_(not frozen)


_meshes = {}


def mesh(*shape, names=None):
    if (shape, names) not in _meshes:
        _meshes[shape, names] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return _meshes[shape, names]


def wrap(model, kind):
    for step in kind.split("+"):
        model = _wrap(model, step)
    return model


def _wrap(model, kind):
    size = dist.get_world_size() if dist.is_initialized() else 1
    if kind == "compiled":
        return torch.compile(model, backend="eager")
    if kind == "checkpointed":
        model.blocks = nn.ModuleList(checkpoint_wrapper(block) for block in model.blocks)
    elif kind == "ddp":
        # This also keeps its buckets, and so its rounding, the same from the first step on.
        return DDP(model, find_unused_parameters=True)
    elif kind.startswith("fsdp1"):
        options = {}
        if "hybrid" in kind:
            options["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
            options["device_mesh"] = mesh(2, size // 2, names=("replicate", "shard"))
        elif "zero2" in kind:
            options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
        elif "mixed" in kind:
            options["mixed_precision"] = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        elif "unsharded" in kind:
            options["sharding_strategy"] = ShardingStrategy.NO_SHARD
        return FSDP(
            model,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            use_orig_params="flat" not in kind,
            device_id=torch.device("cpu"),
            **options,
        )
    elif kind != "plain":
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        if kind == "tp":
            both = mesh(size // 2, 2, names=("dp", "tp"))
            for block in blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, both["tp"], plan)
            over = both["dp"]
        elif kind == "hsdp":
            over = mesh(2, size // 2, names=("replicate", "shard"))
        else:
            assert kind == "fsdp2", kind
            over = mesh(size)
        for module in [*blocks, model]:
            fully_shard(module, mesh=over, **{"reshard_after_forward": False} if OLD_FSDP2 else {})
    return model


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def dampened(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, dampening=0.5)


def nadam(parameters):
    return torch.optim.NAdam(parameters, lr=0.05)


def adafactor(parameters):
    return torch.optim.Adafactor(parameters, lr=0.05)


def data_rank(model):
    """The ranks of one tensor-parallel group take the same batch."""
    if not dist.is_initialized():
        return 0
    meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    return dist.get_rank() // (2 if any("tp" in (m.mesh_dim_names or ()) for m in meshes) else 1)


def loss_of(model, step, **options):
    generator = torch.Generator().manual_seed(1000 * step + data_rank(model))
    batch = torch.randn(4, WIDTH, generator=generator)
    return (model(batch, **options) - batch.sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps, after_step=lambda: None, **options):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, **options).backward()
        optimizer.step()
        after_step()
    optimizer.zero_grad()


def weights(model):
    """The whole weights and this rank's buffers, as stock torch gathers them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = StateDictOptions(full_state_dict=dist.is_initialized())
        return copy.deepcopy(dict(get_model_state_dict(model, options=options)))


def optimizer_state(model, optimizer):
    """The whole state by name, as stock torch gathers it. It steps an optimizer that is fresh."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = StateDictOptions(full_state_dict=dist.is_initialized())
        return copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options)["state"])


def recipe_state(model, optimizer, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model_state, optim_state = get_state_dict(model, optimizer, options=options)
    return {"model": model_state, "optim": optim_state}


def set_recipe_state(model, optimizer, state):
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )


def started(kind, make=adamw, seed=0, steps=0, **options):
    """A model and its optimizer, after some steps."""
    model = build(kind, seed, **options)
    optimizer = make(model.parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


def assert_same_weights(model, expected, case=""):
    assert_same(weights(model), expected, str(case))
