"""All that one rank saves, taken with no collective."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast._tensors.staging import Stager
from dcpfast.training._state import schema, trees
from dcpfast.training._state.model import Model
from dcpfast.training._state.optimizers import NamedOptimizer, name_optimizers
from dcpfast.training._state.run import Run
from dcpfast.training._state.trees import Path, Tree
from dcpfast.training._state.user_state import copied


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
        cls, model: Model, tensors: dict[str, torch.Tensor], optimizers: list[NamedOptimizer]
    ) -> "Snapshot":
        """The model, with these as its tensors, and its optimizers."""
        snapshot = cls({}, {}, {}, {}, [], {}, {})
        first_names: dict[int, str] = {}
        for name, tensor in tensors.items():
            if name in model.buffers and not compat.is_distributed(tensor):
                snapshot.varying[schema.MODEL, name] = Tree({(): tensor}, ("tensor", None))
            elif (first := first_names.setdefault(id(tensor), name)) == name:
                snapshot.weights[name] = tensor
            else:
                snapshot.ties[name] = first
        for name, extra in model.extras.items():
            snapshot.varying[schema.MODEL, name] = trees.split(extra)
        for position, optimizer in enumerate(optimizers):
            states, groups, extras = optimizer.take()
            snapshot.optimizer_state |= states
            snapshot.groups += copied(groups, "the optimizer's param_groups")
            if extras:
                path = tuple(schema.optimizer_extras(position).split("."))
                snapshot.varying[path] = trees.split(extras)
        return snapshot

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> "Snapshot":
        """Its tensors are the live ones."""
        run.check()
        model = Model(run.model)
        snapshot = cls.of_weights(model, model.tensors(), name_optimizers(run.optimizer, model))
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
