"""The shapes of three published models, and states and training runs that have them."""

import functools
import itertools
import math
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from contenders import local, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

LORA_RANK = 16
_seeds = itertools.count()


class Model(NamedTuple):
    """The fields after the first three are those of its `config.json`."""

    name: str
    model_type: str
    dtype: torch.dtype
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = False
    num_experts: int = 0

    def cut(self, layers):
        """So many layers, and that part of the vocabulary. Less than one is a narrower layer."""

        def part(size, factor):
            return max(round(size * factor / 8), 1) * 8

        narrowing, heads = math.sqrt(min(layers, 1)), self.num_attention_heads
        return self._replace(
            num_hidden_layers=max(round(layers), 1),
            hidden_size=part(self.hidden_size // heads, narrowing) * heads,
            intermediate_size=part(self.intermediate_size, narrowing),
            vocab_size=part(self.vocab_size, min(layers / self.num_hidden_layers, 1)),
        )

    def config(self):
        from transformers import AutoConfig

        fields = {name: value for name, value in [*self._asdict().items()][1:] if value}
        return AutoConfig.for_model(**fields, eos_token_id=2)

    def blanks(self):
        """Tensors by their published names. They take no memory until their shards are filled."""
        width, inner = self.hidden_size, self.intermediate_size
        keys = width // self.num_attention_heads * self.num_key_value_heads
        rows = {"q": width, "k": keys, "v": keys, "o": width}
        layer = {f"self_attn.{name}_proj": (rows[name], width) for name in rows}
        layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        for mlp in [f"mlp.experts.{n}" for n in range(self.num_experts)] or ["mlp"]:
            layer |= {f"{mlp}.gate_proj": (inner, width), f"{mlp}.up_proj": (inner, width)}
            layer[f"{mlp}.down_proj"] = (width, inner)
        shapes = {"model.embed_tokens": (self.vocab_size, width), "model.norm": (width,)}
        for n in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
        if not self.tie_word_embeddings:
            shapes["lm_head"] = (self.vocab_size, width)
        return {f"{name}.weight": torch.empty(shapes[name], dtype=self.dtype) for name in shapes}

    def size(self):
        return sum(blank.nbytes for blank in self.blanks().values())

    def state(self, place=lambda tensor: tensor):
        return {key: filled(place(blank)) for key, blank in self.blanks().items()}

    def module(self, wrap, has_lora=False):
        model = module_of(self.blanks())
        model = wrap(with_lora(model) if has_lora else model)
        for parameter in model.parameters():
            filled(parameter.detach())
        return model


DENSE = Model("SmolLM2-135M", "llama", torch.float32, 30, 576, 1536, 9, 3, 49152, True)
EXPERTS = Model("OLMoE-1B-7B", "olmoe", torch.bfloat16, 16, 2048, 1024, 16, 16, 50304, False, 64)
BASE = Model("Mistral-7B", "mistral", torch.bfloat16, 32, 4096, 14336, 32, 8, 32000)


class Run(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    def update(self):
        """Changes all that is trained. These modules have no forward pass."""
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = parameter.detach().clone()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self


def module_of(state):
    root = nn.Module()
    for key, tensor in state.items():
        module, (*path, leaf) = root, key.split(".")
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, nn.Parameter(tensor))
    return root


def with_lora(model):
    for name, module in [*model.requires_grad_(False).named_modules()]:
        if name.endswith("_proj"):
            (rows, columns), dtype = module.weight.shape, module.weight.dtype
            module.lora_A = module_of({"weight": noise((LORA_RANK, columns), dtype)})
            module.lora_B = module_of({"weight": noise((rows, LORA_RANK), dtype)})
    return model


def trained(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Run(model, torch.optim.AdamW(parameters)).update()


@functools.cache
def mesh():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model):
    """Under FSDP2."""
    for module in (*model.model.layers.children(), model):
        fully_shard(module, mesh=mesh())
    return model


def dense_run(scale):
    """The usual training run: 540 MB of weights and AdamW's state under FSDP2."""
    return trained(DENSE.cut(10 * scale).module(sharded))


def by_dimension(tensor, dimension=0):
    return distribute_tensor(tensor, mesh(), [Shard(dimension)], src_data_rank=None)


def filled(tensor):
    """Replicas are alike, and shards differ. Random numbers are slow, so a short run repeats."""
    own = local(tensor)
    seed = next(_seeds) * 1000 + (0 if own is tensor else rank())
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(min(own.numel(), 100_003), generator=generator).to(own.dtype)
    for piece in own.view(-1).split(len(values)):
        piece.copy_(values[: len(piece)])
    return tensor


def noise(shape, dtype=torch.float32):
    return filled(torch.empty(shape, dtype=dtype))


def tensors_of(subject):
    """This rank's plain tensors of a state, or of what a run trains."""
    if isinstance(subject, Run):
        model, optimizer = subject
        found = [parameter for parameter in model.parameters() if parameter.requires_grad]
        states = [optimizer.state[parameter] for parameter in found] if optimizer else []
        found += [state[key] for state in states for key in sorted(state)]
    else:
        found = subject.values()
    for tensor in (local(tensor.detach()) for tensor in found):
        inner = tensor.__tensor_flatten__()[0] if type(tensor) is not torch.Tensor else None
        yield from (getattr(tensor, name) for name in inner) if inner else [tensor]


def checksum_of(tensor):
    return zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy())


def checksums_of(subject):
    return [*map(checksum_of, tensors_of(subject))]


def erase(subject):
    """Leaves it as a resume finds it, with other values and an optimizer that has not stepped."""
    for tensor in tensors_of(subject):
        tensor.zero_()
    if isinstance(subject, Run) and subject.optimizer:
        subject.optimizer.state.clear()
