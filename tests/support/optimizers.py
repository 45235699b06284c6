"""Optimizers as people write them."""

import collections

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW, Optimizer


class Combined(Optimizer):
    """One optimizer for the matrices and one for the rest, as with Muon and AdamW."""

    def __init__(self, parameters, for_matrices=None):
        parameters = list(parameters)
        for_matrices = for_matrices or (lambda own: SGD(own, lr=0.01, momentum=0.9))
        parts = [
            (for_matrices, [p for p in parameters if p.dim() == 2]),
            (lambda own: AdamW(own, lr=0.02), [p for p in parameters if p.dim() != 2]),
        ]
        self.optimizers = [make(own) for make, own in parts if own]
        super().__init__(parameters, {})
        self.param_groups = [group for it in self.optimizers for group in it.param_groups]

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state):
        for optimizer, own in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)


class Lookahead(Optimizer):
    """It has state by parameter, a counter, and the groups of the optimizer within it."""

    def __init__(self, parameters):
        self.inner = AdamW(parameters, lr=0.02)
        super().__init__(self.inner.param_groups[0]["params"], {})
        self.param_groups, self.state = self.inner.param_groups, collections.defaultdict(dict)
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        trained = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        for p in trained:
            if not self.state[p]:
                self.state[p]["slow"] = p.detach().clone()
        self.inner.step()
        self.count += 1
        for p in trained if self.count % 2 == 0 else ():
            p.copy_(self.state[p]["slow"].lerp_(p, 0.5))

    def state_dict(self):
        slow = super().state_dict()["state"]
        return {"inner": self.inner.state_dict(), "slow": slow, "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.count = self.inner.param_groups, state["count"]
        parameters = self.param_groups[0]["params"]
        self.state.update({parameters[n]: own for n, own in state["slow"].items()})


class OverMasters(AdamW):
    """Trains float32 copies of bfloat16 parameters."""

    def __init__(self, parameters):
        self.weights = list(parameters)
        self.masters = [p.detach().float().requires_grad_() for p in self.weights]
        super().__init__(self.masters, lr=0.02)

    @torch.no_grad()
    def step(self, closure=None):
        for p, master in zip(self.weights, self.masters, strict=True):
            master.grad = None if p.grad is None else p.grad.float()
        super().step()
        for p, master in zip(self.weights, self.masters, strict=True):
            p.copy_(master)

    def zero_grad(self, set_to_none=True):
        for p in [*self.weights, *self.masters]:
            p.grad = None


class Hooked(Optimizer):
    """Keeps float32 momentum whatever the parameter's dtype, and saves a counter by a hook."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.count = 0
        self.register_state_dict_post_hook(lambda _, state: state | {"count": self.count})
        self.register_load_state_dict_pre_hook(
            lambda _, state: setattr(self, "count", state["count"])
        )

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state["momentum"] = torch.zeros_like(p, dtype=torch.float32)
                state["momentum"].mul_(0.9).add_(p.grad.float() / 3)
                p.sub_((state["momentum"] * group["lr"] / self.count).to(p.dtype))


def zero(parameters):
    return ZeroRedundancyOptimizer(list(parameters), AdamW, lr=0.02)
