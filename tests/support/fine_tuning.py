"""A run with a frozen backbone and a small head, large enough for its bytes to be counted."""

import torch
import torch.distributed as dist
from torch import nn

from .training import adamw, wrap

WIDTH = 512
FROZEN_BYTES = 2 * WIDTH * WIDTH * 4


class Tuned(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.backbone = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
        self.teacher = nn.Linear(WIDTH, WIDTH, bias=False) if teacher else nn.Identity()
        self.requires_grad_(False)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.backbone(x))


class FineTune:
    def __init__(self, kind="plain", seed=0, teacher=False, is_frozen=True):
        torch.manual_seed(seed)
        model = Tuned(teacher)
        model.backbone.requires_grad_(not is_frozen)
        self.model = wrap(model, kind)
        self.optimizer = adamw([it for it in self.model.parameters() if it.requires_grad])

    def step(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        self.model(torch.full((2, WIDTH), rank + 1.0)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self
