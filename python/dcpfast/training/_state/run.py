"""The live objects that make up a training run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from dcpfast._compat import training as compat
from dcpfast.errors import CheckpointError
from dcpfast.training._state import generators, schema, trees
from dcpfast.training._state.optimizers import Optimizers
from dcpfast.training._state.trees import Tree
from dcpfast.training._state.user_state import copied, state_of


@dataclasses.dataclass(frozen=True)
class Run:
    """The arguments that `save`, `load` and `Checkpointer` share, as the caller gave them."""

    model: nn.Module | Sequence[nn.Module]
    optimizer: Optimizers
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
            if (first := name.partition(".")[0]) in schema.TAKEN:
                raise CheckpointError(
                    f"state has an entry {name!r}, but {first!r} is taken. Rename it", key=name
                )
        return {name: trees.split(state_of(entry)) for name, entry in self.state.items()}

    def take_own(self) -> dict[str, Any]:
        """What is this rank's alone. It is copied, so that it may be written later."""
        own = {}
        for name, entry in self.per_rank.items():
            state = state_of(entry)
            if any(map(compat.is_distributed, trees.split(state).leaves.values())):
                raise CheckpointError(
                    f"per_rank[{name!r}] holds a distributed tensor. Put it in `state`", key=name
                )
            own[schema.per_rank(name)] = copied(state, f"per_rank[{name!r}]")
        # Last, since an entry's state_dict may draw numbers.
        return own | {schema.RNG: generators.capture()} if self.rng else own
