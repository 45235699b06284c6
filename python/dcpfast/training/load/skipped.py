"""Checks that the model has the frozen parameters that a save left out."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from dcpfast.training.load.context import LoadContext
from dcpfast.training.state import fingerprints, schema


class SkippedWeights(NamedTuple):
    """Both are by the keys that the weights would have had."""

    recorded: dict[str, str]
    partials: dict[str, fingerprints.Partial]
    """Of those that this rank has."""

    @classmethod
    def of(cls, context: LoadContext, tensors: Mapping[str, torch.Tensor]) -> "SkippedWeights":
        saved = context.saved
        by_name = saved.value(schema.SKIPPED) if schema.SKIPPED in saved.entries else {}
        recorded = {saved.new_key(f"{schema.MODEL}.{name}"): it for name, it in by_name.items()}
        # One that was trained later is in the checkpoint after all.
        recorded = {key: it for key, it in recorded.items() if key not in saved.entries}
        present = {key: tensors[key] for key in recorded if key in tensors}
        if present:
            context.report.notes.append(f"{len(present)} frozen weights were checked, not loaded")
        return cls(recorded, fingerprints.partials_of(present))

    def misfits(
        self, of_ranks: Iterable[Mapping[str, fingerprints.Partial]]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the keys that no rank has, and how the others differ from the saved run's."""
        found = fingerprints.joined(of_ranks)
        differing = [key for key, it in found.items() if it != self.recorded[key]]
        mismatched = {}
        for key in differing:
            then, now = (it.rpartition(" ")[0] for it in (self.recorded[key], found[key] or ""))
            how = "has other values here" if now in (then, "") else f"was {then}, but is {now} here"
            mismatched[key] = f"left out by skip_frozen, and {how}"
        return [key for key in self.recorded if key not in found], mismatched
