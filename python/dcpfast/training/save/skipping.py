"""Leaves frozen parameters out of a save, and records their fingerprints in their place."""

import torch

from dcpfast import _names
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.state import fingerprints, schema
from dcpfast.training.state.contents import Item, own_item
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.run import Run


class FrozenBase:
    """The parameters that were frozen at one moment. Making one is a collective.

    One whose replicas differ is no part of it, and so is saved.
    """

    def __init__(self, run: Run, ranks: Ranks, since: "FrozenBase | None" = None) -> None:
        """With `since`, it has only the parameters that are still what they were then."""
        own: dict[str, object] = {}

        def take() -> dict[str, fingerprints.Partial]:
            model = Model(run.model)
            firsts = {param: name for name, param in reversed(model.weights.items())}
            frozen = {
                name: param.tensor()
                for param, name in reversed(firsts.items())
                if not param.holder.requires_grad
            }
            own.update(self._remembered(frozen))
            return fingerprints.partials_of(frozen)

        self._fingerprints: dict[str, str] = {
            name: found
            for name, found in ranks.decide(take, fingerprints.joined).items()
            if found is not None and (since is None or since._fingerprints.get(name) == found)
        }
        self._own = {name: own[name] for name in own if name in self._fingerprints}

    def left_out_of(self, items: list[Item]) -> list[Item]:
        kept = [item for item in items if not (item.is_frozen and item.params[0] in self._own)]
        return kept + [own_item(schema.SKIPPED, self._fingerprints)] * bool(self._fingerprints)

    def _remembered(self, weights: dict[str, torch.Tensor]) -> dict[str, object]:
        return dict.fromkeys(weights)


class WatchedBase(FrozenBase):
    """One that serves many saves. It takes digests too, which a device computes where they lie."""

    def check_unchanged(self, items: list[Item]) -> None:
        """A parameter that is seen to be trained is saved from then on."""
        frozen = {item.params[0]: item.tree.leaves[()] for item in items if item.is_frozen}
        self._own = {name: then for name, then in self._own.items() if name in frozen}
        now = self._remembered({name: frozen[name] for name in self._own})
        if changed := [name for name, then in self._own.items() if now[name] != then]:
            raise CheckpointError(
                f"nothing was saved: skip_frozen leaves out {_names.listed(changed, 3)}, which has "
                "changed since the run began. Load the base before resume(), and keep it as it is; "
                "or pass skip_frozen=False, which still writes unchanged tensors only twice",
                key=f"{schema.MODEL}.{changed[0]}",
            )

    def _remembered(self, weights: dict[str, torch.Tensor]) -> dict[str, object]:
        pairs = zip(weights.items(), digests_of([*weights.values()]), strict=True)
        return {name: (weight.dtype, weight.shape, digest) for (name, weight), digest in pairs}
