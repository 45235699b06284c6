"""A training job whose wrapper, optimizer, tensors and loader are those of real libraries."""

import functools
from typing import NamedTuple

import bitsandbytes as bnb
import peft
import torch
import torch.distributed as dist
import torchao.optim
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.quantized_training import (
    Int8QuantizedTrainingLinearWeight,
    int8_weight_only_quantized_training,
)
from torchao.quantization import quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from . import optimizers
from .subclasses import opened
from .training import mesh

# Two, three and four ranks divide a matrix into whole blocks of every quantizer here.
WIDTH = 96
BATCH = 16
BATCHES = 3
"""In one epoch of one rank."""

# With no device, each seed, as of a loader's worker, is queued for it with a formatted stack.
torch.cuda.manual_seed_all = torch.xpu.manual_seed_all = lambda seed: None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).tanh()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.head = nn.Linear(WIDTH, 16)

    def forward(self, x):
        return self.head(self.block(x))


class Nf4Linear(nn.Module):
    """A frozen NF4 weight with an adapter, as torchtune has it."""

    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(linear.weight.detach(), 32, 8), requires_grad=False)
        self.a = nn.Linear(WIDTH, 12, bias=False, dtype=linear.weight.dtype)
        self.b = nn.Linear(12, WIDTH, bias=False, dtype=linear.weight.dtype)

    def forward(self, x):
        return linear_nf4(x, self.weight) + self.b(self.a(x))


def float8(model):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config)


# The first conversion imports much of torch's compiler. That happens here, and not in every rank.
float8(nn.Sequential(nn.Linear(16, 16)))


def nf4(model):
    model.block.down = Nf4Linear(model.block.down)
    return model


def int8(model):
    # torchao allows its other classes itself.
    torch.serialization.add_safe_globals([Int8QuantizedTrainingLinearWeight])
    quantize_(model.block, int8_weight_only_quantized_training())
    return model


def lora(model):
    config = peft.LoraConfig(r=12, target_modules=["up", "down"], lora_dropout=0.1)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def qlora(model):
    packed = bnb.nn.Linear4bit(WIDTH, WIDTH, False, model.head.weight.dtype, quant_type="nf4")
    packed.load_state_dict(model.block.down.state_dict())
    model.block.down, model.is_loaded_in_4bit = packed.to("cpu"), True
    return lora(model)


TENSORS = {
    "float32": lambda model: model,
    "bfloat16": lambda model: model,
    "float8": float8,
    "nf4": nf4,
    "int8": int8,
    "lora": lora,
    "qlora": qlora,
}


def fsdp1(model, use_orig_params):
    policy, cpu = ModuleWrapPolicy({Block}), torch.device("cpu")
    return FSDP(model, auto_wrap_policy=policy, use_orig_params=use_orig_params, device_id=cpu)


def fsdp2(model, replicas=None):
    size = dist.get_world_size()
    over = mesh(replicas, size // replicas, names=("copy", "shard")) if replicas else mesh(size)
    for module in [*(it for it in model.modules() if isinstance(it, Block)), model]:
        fully_shard(module, mesh=over)
    return model


WRAPPERS = {
    # With several ranks, each trains a copy of its own, as between two rounds of local SGD.
    "none": lambda model: model,
    "ddp": lambda model: DDP(model, find_unused_parameters=True),
    "fsdp1": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1-flat": functools.partial(fsdp1, use_orig_params=False),
    "fsdp2": fsdp2,
    "hsdp": functools.partial(fsdp2, replicas=2),
}
OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.02),
    "adamw8bit": functools.partial(torchao.optim.AdamW8bit, lr=0.02),
    "adamw4bit": functools.partial(torchao.optim.AdamW4bit, lr=0.02),
    "adamwfp8": functools.partial(torchao.optim.AdamWFp8, lr=0.02),
    "bnb8bit": functools.partial(bnb.optim.AdamW8bit, lr=0.02),
    "muon": lambda own: optimizers.Combined(own, functools.partial(torch.optim.Muon, lr=0.02)),
    "lookahead": optimizers.Lookahead,
    "masters": optimizers.OverMasters,
    "hooked": optimizers.Hooked,
    "zero": optimizers.zero,
}

TORCHAO = ["adamw8bit", "adamw4bit", "adamwfp8"]


def loader_of(kind):
    size, rank = dist.get_world_size(), dist.get_rank()
    rows = torch.randn(BATCHES * BATCH * size, WIDTH, generator=torch.Generator().manual_seed(0))
    if kind == "shuffled":
        return StatefulDataLoader(rows[rank::size], BATCH, shuffle=True)
    sampler = StatefulDistributedSampler(rows, seed=5)
    return StatefulDataLoader(rows, BATCH, sampler=sampler, num_workers=2)


LOADERS = ["shuffled", "workers"]


class Recipe(NamedTuple):
    wrapper: str = "none"
    optimizer: str = "adamw"
    tensors: str = "float32"
    loader: str = "shuffled"

    def trains(self, world_size):
        """Whether the libraries can train it at all."""
        wrapper, optimizer, tensors, _ = self
        is_flat, is_dtensor = wrapper.startswith("fsdp1"), wrapper in ("fsdp2", "hsdp")
        return not (
            (wrapper == "hsdp" and world_size % 2)
            or (is_flat and tensors in ("float8", "nf4", "int8", "qlora"))
            or (wrapper == "fsdp1-flat" and tensors == "lora")
            or (tensors == "int8" and (wrapper == "ddp" or optimizer not in TORCHAO))
            or (optimizer == "zero" and (is_flat or is_dtensor))
            or (optimizer == "bnb8bit" and is_dtensor)
            or (optimizer in TORCHAO and tensors == "bfloat16" and is_dtensor)
            # The float8 all-gather needs even shards.
            or (tensors == "float8" and is_dtensor and world_size == 3)
            or (optimizer == "masters" and tensors == "float32")
        )


class Job:
    """The loop of the manual, over a model with dropout."""

    def __init__(self, recipe, seed):
        torch.manual_seed(seed)
        is_narrow = recipe.tensors == "bfloat16" or recipe.optimizer == "masters"
        self.dtype = torch.bfloat16 if is_narrow else torch.float32
        self.model = WRAPPERS[recipe.wrapper](TENSORS[recipe.tensors](Net().to(self.dtype)))
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = OPTIMIZERS[recipe.optimizer](trained)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.state = {"scheduler": self.scheduler, "step": 0, "epoch": 0}
        torch.manual_seed(100 * seed + dist.get_rank())
        self.loader = loader_of(recipe.loader)
        self.losses = []

    def call(self, function, path, **options):
        entries = {"state": self.state, "per_rank": {"loader": self.loader}}
        return function(path, self.model, self.optimizer, **entries, **options)

    def run(self, until, after_step=lambda: None):
        state = self.state
        while state["step"] < until:
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(state["epoch"])
            for batch in self.loader:
                self.update(batch.to(self.dtype))
                state["step"] += 1
                after_step()
                if state["step"] == until:
                    return self
            state["epoch"] += 1
        return self

    def update(self, batch):
        loss = (self.model(batch) - batch[:, :16]).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.losses.append(loss.item())

    def bits(self):
        """This rank's weights and optimizer state, with no help from dcpfast."""
        inner = [getattr(self.optimizer, name, None) for name in ("optim", "inner")]
        within = [self.optimizer, *filter(None, inner), *getattr(self.optimizer, "optimizers", ())]
        states = [
            [it.state.get(p, {}) for group in it.param_groups for p in group["params"]]
            for it in within
        ]
        return opened({"weights": list(self.model.parameters()), "states": states})
