"""All that one rank saves, taken with no collective."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import training as compat
from .._staging import Stager
from ..errors import CheckpointError
from . import _keys, _optimizers, _rng, _trees
from ._entries import copied, state_of
from ._model import Model
from ._trees import Path, Tree


@dataclasses.dataclass(frozen=True)
class Run:
    """The live objects that make up a training run, as the caller gave them."""

    model: nn.Module | Sequence[nn.Module]
    optimizer: _optimizers.Optimizers
    state: Any
    per_rank: Any
    rng: bool

    @classmethod
    def of(cls, model: Any, optimizer: Any, state: Any, per_rank: Any, rng: bool) -> "Run":
        state, per_rank = ({} if entries is None else entries for entries in (state, per_rank))
        return cls(model, optimizer, state, per_rank, rng)

    def check(self) -> None:
        for argument, entries in (("state", self.state), ("per_rank", self.per_rank)):
            if not isinstance(entries, Mapping) or not all(type(n) is str and n for n in entries):
                raise CheckpointError(f"{argument} must be a dict whose keys are names")

    def take_state(self) -> dict[str, Tree]:
        for name in self.state:
            if (first := name.partition(".")[0]) in _keys.TAKEN:
                raise CheckpointError(
                    f"state has an entry {name!r}, but {first!r} is taken. Rename it", key=name
                )
        return {name: _trees.split(state_of(entry)) for name, entry in self.state.items()}

    def take_own(self) -> dict[str, Any]:
        """What is this rank's alone. It is copied, so that it may be written later."""
        own = {}
        for name, entry in self.per_rank.items():
            state = state_of(entry)
            if any(map(compat.is_distributed, _trees.split(state).leaves.values())):
                raise CheckpointError(
                    f"per_rank[{name!r}] holds a distributed tensor. Put it in `state`", key=name
                )
            own[_keys.per_rank(name)] = copied(state, f"per_rank[{name!r}]")
        # Last, since an entry's state_dict may draw numbers.
        return own | {_keys.RNG: _rng.capture()} if self.rng else own


@dataclasses.dataclass
class Snapshot:
    weights: dict[str, torch.Tensor]
    ties: dict[str, str]
    """The other names of tied weights."""
    varying: dict[Path, Tree]
    """Buffers and extra state, which may differ between ranks."""
    optimizer_state: dict[str, Tree]
    groups: list[dict[str, Any]]
    state: dict[str, Tree]
    own: dict[str, Any]
    step: int | None = None

    @classmethod
    def of_weights(
        cls, model: Model, tensors: dict[str, torch.Tensor], optimizers: list[_optimizers.Named]
    ) -> "Snapshot":
        """The model, with these as its tensors, and its optimizers."""
        snapshot = cls({}, {}, {}, {}, [], {}, {})
        first_names: dict[int, str] = {}
        for name, tensor in tensors.items():
            if name in model.buffers and not compat.is_distributed(tensor):
                snapshot.varying[_keys.MODEL, name] = Tree({(): tensor}, ("tensor", None))
            elif (first := first_names.setdefault(id(tensor), name)) == name:
                snapshot.weights[name] = tensor
            else:
                snapshot.ties[name] = first
        for name, extra in model.extras.items():
            snapshot.varying[_keys.MODEL, name] = _trees.split(extra)
        for position, optimizer in enumerate(optimizers):
            states, groups, extras = optimizer.take()
            snapshot.optimizer_state |= states
            snapshot.groups += copied(groups, "the optimizer's param_groups")
            if extras:
                path = tuple(_keys.optimizer_extras(position).split("."))
                snapshot.varying[path] = _trees.split(extras)
        return snapshot

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> "Snapshot":
        """Its tensors are the live ones."""
        run.check()
        model = Model(run.model)
        snapshot = cls.of_weights(model, model.tensors(), _optimizers.named(run.optimizer, model))
        snapshot.state, snapshot.own = run.take_state(), run.take_own()
        snapshot.step = step
        return snapshot

    def staged(self, stager: Stager) -> "Snapshot":
        """A copy in host memory, which training may go on beside."""
        tables: dict[str, Mapping[Any, Tree]] = {
            "varying": self.varying,
            "optimizer_state": self.optimizer_state,
            "state": self.state,
        }
        leaves = {f: {key: tree.leaves for key, tree in t.items()} for f, t in tables.items()}
        copies = stager.stage(leaves | {"weights": self.weights})
        trees: dict[str, Any] = {
            field: {key: Tree(copies[field][key], tree.layout) for key, tree in table.items()}
            for field, table in tables.items()
        }
        return dataclasses.replace(self, weights=copies["weights"], **trees)
