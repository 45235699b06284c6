"""The states that are saved, and a check of their values."""

import functools
import math

import torch
from torch import nn

# A weight and its two moments, in float32.
BYTES_PER_WEIGHT = 12
SMALL_SHAPE = 60, 128


class Block(nn.Module):
    def __init__(self, width, device):
        super().__init__()
        linear = functools.partial(nn.Linear, device=device)
        self.norms = nn.ModuleList(nn.LayerNorm(width, device=device) for _ in range(2))
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norms[0](x)).chunk(3, dim=-1)
        x = x + self.out((query @ key.t() / math.sqrt(x.shape[-1])).softmax(-1) @ value)
        return x + self.down(self.up(self.norms[1](x)).relu())


class Transformer(nn.Module):
    def __init__(self, width, layers, vocabulary, device):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width, device=device)
        self.blocks = nn.Sequential(*(Block(width, device) for _ in range(layers)))

    def forward(self, tokens):
        return self.blocks(self.embedding(tokens))


class Workload:
    """A model and an optimizer, which may be None."""

    def tensors(self):
        """Found anew each time, since a load may replace the optimizer's."""
        found = {}
        for name, weight in self.model.named_parameters():
            found[name] = weight.detach()
            for key, tensor in (self.optimizer.state[weight] if self.optimizer else {}).items():
                found[f"{name}_{key}"] = tensor
        return found

    @property
    def size(self):
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def __str__(self):
        return f"{self.size / 1e9:.3g} GB in {len(self.tensors()):,} tensors"

    def scramble(self):
        for tensor in self.tensors().values():
            tensor.uniform_()

    def digests(self):
        """A sum for each tensor, in which a word counts by its place. The host does not wait."""
        return {name: _digest(tensor) for name, tensor in self.tensors().items()}

    def check(self, digests):
        found = self.digests()
        if wrong := [name for name in digests if not torch.equal(found[name], digests[name])]:
            raise AssertionError(f"{len(wrong)} tensors have other values, such as {wrong[0]}")


def _digest(tensor):
    words = tensor.reshape(-1).view(torch.int32)
    return torch.arange(1, len(words) + 1, device=tensor.device).mul_(words).sum()


def transformer_of(weights, device):
    """One with at least so many weights."""
    width = 2048
    # A layer has 12 squares of the width. The embedding has the rest, and at least 16.
    while weights < (16 + 2 * 12) * width**2 and width > 16:
        width //= 2
    layers = max(int((weights / width**2 - 16) / 12), 1)
    vocabulary = max(math.ceil(weights / width - 12 * layers * width), width)
    return Transformer(width, layers, vocabulary, device)


class Weights(Workload):
    """A transformer alone."""

    def __init__(self, size, device):
        self.model, self.optimizer = transformer_of(size / 4, device), None


class Training(Workload):
    """A transformer under AdamW, with at least `size` bytes of state."""

    def __init__(self, size, device):
        self.model = transformer_of(size / BYTES_PER_WEIGHT, device)
        vocabulary, width = self.model.embedding.weight.shape
        self.tokens = torch.randint(vocabulary, [width // 2]).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.step()

    def backward(self, tokens=None):
        self.model(self.tokens[:tokens]).square().mean().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class SmallTensors(Workload):
    """6,000 of them, or as many as fit in `size` bytes."""

    def __init__(self, size, device):
        count = min(6000, math.ceil(size / 4 / math.prod(SMALL_SHAPE)))
        self.model = nn.ParameterList(torch.rand(SMALL_SHAPE, device=device) for _ in range(count))
        self.optimizer = None
