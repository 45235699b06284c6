"""Leaves frozen parameters out of a snapshot, and records their fingerprints in their place."""

import dataclasses

import torch

from dcpfast import _names
from dcpfast._io.ranks import Ranks
from dcpfast.errors import CheckpointError
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import fingerprints, schema
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.run import Run


class FrozenBase:
    """The parameters that were frozen at one moment. Making one is a collective.

    One whose replicas differ is no part of it, and so is saved.
    """

    def __init__(self, run: Run, ranks: Ranks, since: "FrozenBase | None" = None) -> None:
        """With `since`, it has only the parameters that are still what they were then."""
        self._own: dict[str, fingerprints.Partial] = {}

        def take() -> dict[str, fingerprints.Partial]:
            model = Model(run.model)
            views = model.weight_views()
            firsts: dict[object, str] = {}
            for name, weight in model.weights.items():
                if not weight.holder.requires_grad:
                    firsts.setdefault(weight, name)
            frozen = {name: views[name] for name in firsts.values()}
            self._own = fingerprints.partials_of(frozen)
            return self._own

        found = ranks.decide(take, fingerprints.joined)
        self._fingerprints: dict[str, str] = {
            name: it
            for name, it in found.items()
            if it is not None and (since is None or since._fingerprints.get(name) == it)
        }
        self._own = {name: it for name, it in self._own.items() if name in self._fingerprints}

    def check_unchanged(self, snapshot: Snapshot) -> None:
        """A parameter that is seen to be trained is saved from then on."""
        self._own = {name: it for name, it in self._own.items() if name in snapshot.frozen}
        live: dict[str, torch.Tensor] = {name: snapshot.weights[name] for name in self._own}
        now = fingerprints.partials_of(live)
        if changed := [name for name, then in self._own.items() if now[name] != then]:
            raise CheckpointError(
                f"nothing was saved: skip_frozen leaves out {_names.listed(changed, 3)}, which has "
                "changed since the run began. Load the base before resume(), and keep it as it is; "
                "or pass skip_frozen=False, which still writes unchanged tensors only twice",
                key=f"{schema.MODEL}.{changed[0]}",
            )

    def left_out_of(self, snapshot: Snapshot) -> Snapshot:
        names = self._own.keys() & snapshot.frozen
        return dataclasses.replace(
            snapshot,
            weights={name: it for name, it in snapshot.weights.items() if name not in names},
            ties={name: first for name, first in snapshot.ties.items() if first not in names},
            skipped=self._fingerprints,
        )
