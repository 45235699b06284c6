"""All that one rank saves, taken with no collective."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._tensors import kinds
from dcpfast._tensors.deferred import resolved
from dcpfast._tensors.staging import Staged, Stager
from dcpfast.training.state import generators, schema, trees
from dcpfast.training.state.description import Description
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.optimizer_state import Taken
from dcpfast.training.state.optimizers import NamedOptimizer, Settings
from dcpfast.training.state.run import Run
from dcpfast.training.state.trees import Path, Tree
from dcpfast.training.state.user_state import copied


@dataclasses.dataclass(frozen=True)
class Elsewhere:
    """Stands in for a tensor whose replica another rank stages and writes."""

    shape: torch.Size
    dtype: torch.dtype
    is_distributed: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Any:
        return cls(tensor.shape, tensor.dtype, kinds.is_distributed(tensor))


@dataclasses.dataclass
class Snapshot:
    """Taking one makes the host wait for no device, so it must be `resolved` before it is used."""

    weights: dict[str, torch.Tensor]
    ties: dict[str, str]
    """The other names of tied weights."""
    varying: dict[Path, Tree]
    """Buffers, extra state and the description, which may differ between ranks."""
    optimizer_state: dict[str, Tree]
    flat_states: dict[str, Tree]
    """Optimizer state that cannot be cut by parameter, and so is this rank's alone."""
    groups: list[dict[str, Any]]
    state: dict[str, Tree]
    own: dict[str, Any]
    step: int | None = None
    written_early: set[str] = dataclasses.field(default_factory=set)
    """The `weights` that are no parameters, so that a forward may change them."""
    shard_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """Over how many ranks FSDP1 has sharded each of the `weights`."""
    frozen: set[str] = dataclasses.field(default_factory=set)
    """The `weights` that need no gradient, and have no optimizer state."""
    idle: set[str] = dataclasses.field(default_factory=set)
    """The `weights` and `ties` that no optimizer seems to update."""
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    """The fingerprints of the weights that a load must find in the model, unless they are saved."""
    diverged: dict[str, Any] | None = None
    """The replicas that differ between the ranks, if they were compared before the staging."""
    holding: str | None = None
    """In a rescue, the key that says which other ranks this one can stand in for."""

    @classmethod
    def of_weights(
        cls,
        run: Run,
        model: Model,
        tensors: dict[str, torch.Tensor],
        optimizers: list[NamedOptimizer],
        settings: dict[int, list[Settings]] | None = None,
    ) -> "Snapshot":
        """The model, with these as its tensors, and its optimizers, with these settings if any."""
        taken = Taken(optimizers, model, settings)
        # A rescue's settings are copies already, and it may allocate nothing on a device.
        of_tensor = kinds.copy_of if settings is None else lambda tensor: tensor
        groups = copied(taken.groups, "the optimizer's param_groups", of_tensor)
        snapshot = cls({}, {}, {}, taken.states, taken.flat_states, groups, {}, {})
        first_names: dict[int, str] = {}
        for name, tensor in (tensors | model.master_tensors()).items():
            if name in model.buffers and not kinds.is_distributed(tensor):
                snapshot.varying[schema.MODEL, name] = Tree({(): tensor}, ("tensor", None))
            elif (first := first_names.setdefault(id(tensor), name)) == name:
                snapshot.weights[name] = tensor
            else:
                snapshot.ties[name] = first
        snapshot.written_early = {*model.buffers, *model.derived}
        snapshot.shard_counts = model.shard_counts()
        snapshot._note_untrained(model, optimizers)
        for name, extra in model.extras.items():
            snapshot.varying[schema.MODEL, name] = trees.split(extra)
        for key, extras in taken.extras.items():
            snapshot.varying[tuple(key.split("."))] = trees.split(extras)
        description = Description.of(run, model, optimizers)
        description.ties, description.keeps_dtypes = snapshot.ties, taken.keeps_dtypes
        path = tuple(schema.DESCRIPTION.split("."))
        snapshot.varying[path] = Tree({(): vars(description)}, trees.VALUE)
        return snapshot

    def _note_untrained(self, model: Model, optimizers: list[NamedOptimizer]) -> None:
        trained = {it for named in optimizers for group in named.groups for it in group}
        for name, weight in model.weights.items():
            has_state = weight.names[0] in self.optimizer_state or bool(self.flat_states)
            if not weight.holder.requires_grad:
                self.idle.add(name)
                self.frozen.update(() if weight.names[0] in self.optimizer_state else [name])
            elif optimizers and not model.masters and not has_state:
                # Plain SGD keeps no state for any parameter.
                self.idle.update([name] if self.optimizer_state or weight not in trained else ())

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> "Snapshot":
        """Its tensors are the live ones."""
        run.check()
        model, optimizers = run.mapped()
        snapshot = cls.of_weights(run, model, model.tensors(), optimizers)
        snapshot.state, snapshot.own = run.take_state(run.state), run.take_own()
        if run.rng:
            # Last, since an entry's state_dict may draw numbers.
            snapshot.own[schema.RNG] = generators.capture(generators.named_devices(model.devices()))
        snapshot.step = step
        return snapshot

    def staged(self, stager: Stager, overlaps: bool) -> tuple["Snapshot", Staged]:
        """Returns a copy in host memory, and what has to be waited for before it is read."""
        # These names are the keys' in a message.
        tables: dict[str, Mapping[Any, Tree]] = {
            "varying": self.varying,
            "optim.state": self.optimizer_state,
            "optim.flat_state": self.flat_states,
            "state": self.state,
        }
        parts: dict[str, dict[Any, Any]] = {"model": {}, "buffers": {}}
        for name, weight in self.weights.items():
            parts["buffers" if name in self.written_early else "model"][name] = weight
        parts |= {n: {key: tree.leaves for key, tree in t.items()} for n, t in tables.items()}
        staged = stager.stage(parts, ("model", "optim.state", "optim.flat_state") * overlaps)
        varying, optimizer_state, flat_states, state = (
            {key: Tree(staged.state[name][key], tree.layout) for key, tree in table.items()}
            for name, table in tables.items()
        )
        copies = staged.state["model"] | staged.state["buffers"]
        snapshot = dataclasses.replace(
            self,
            weights={name: copies[name] for name in self.weights},
            varying=varying,
            optimizer_state=optimizer_state,
            flat_states=flat_states,
            state=state,
        )
        return snapshot, staged

    def resolved(self) -> "Snapshot":
        """Waits for the values that are `Deferred`."""
        fields: dict[str, Any] = {
            field: {key: Tree(resolved(tree.leaves), tree.layout) for key, tree in table.items()}
            for field, table in (("varying", self.varying), ("state", self.state))
        }
        return dataclasses.replace(self, own=resolved(self.own), **fields)
