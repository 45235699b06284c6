"""A training run in which everything that a checkpoint holds bears on the final weights."""

import random

import numpy
import torch
from torch.optim import lr_scheduler

from .training import adamw, build, data_rank, loss_of

STEPS = 5


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Case:
    """AdamW under a scheduler, with dropout, batch norm, and data drawn from every generator."""

    save_at = 3
    make = staticmethod(adamw)
    net = (("dropout", 0.3), ("norm", True))

    def __init__(self, kind, seed=0, first_step=0):
        self.model = build(kind, seed, **dict(self.net))
        self.optimizer = self.make(self.model.parameters())
        self.scheduler = lr_scheduler.MultiStepLR(self.optimizer, [2, 4], 0.5)
        self.state = {"scheduler": self.scheduler, "step": 0}
        self.per_rank = {"loader": Loader(100 * data_rank(self.model))}
        for generator in (random.seed, numpy.random.seed, torch.manual_seed):
            generator(10 * seed + data_rank(self.model))
        self.prepare(first_step)

    def prepare(self, step):
        """What the script does before it runs this step, or loads the checkpoint of it."""

    def loss(self, **options):
        self.per_rank["loader"].position += 1
        scale = (0.5 + random.random() / 2) * (0.5 + numpy.random.rand() / 2)
        return loss_of(self.model, self.per_rank["loader"].position, **options) * scale

    def update(self, step):
        self.loss().backward()
        self.optimizer.step()

    def run(self, until, after_step=lambda: None):
        for step in range(self.state["step"], until):
            self.optimizer.zero_grad()
            self.prepare(step)
            self.update(step)
            self.scheduler.step()
            self.state["step"] = step + 1
            after_step()
        return self

    def call(self, function, path, **options):
        entries = {"state": self.state, "per_rank": self.per_rank}
        return function(path, self.model, self.optimizer, **entries, **options)
