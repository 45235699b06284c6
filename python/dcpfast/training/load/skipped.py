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
    def of(
        cls, context: LoadContext, start: str, tensors: Mapping[str, torch.Tensor]
    ) -> "SkippedWeights":
        """The keys of the `tensors` are their names after `start`."""
        saved = context.saved
        by_name = saved.value_or(schema.SKIPPED, {})
        keys = (saved.new_key(f"{schema.MODEL}.{name}") for name in by_name)
        # One that was trained later is in the checkpoint after all.
        pairs = zip(keys, by_name.values(), strict=True)
        recorded = {key: fingerprint for key, fingerprint in pairs if key not in saved.entries}
        present = {start + name: own for name, own in tensors.items() if start + name in recorded}
        if present:
            context.report.notes.append(f"{len(present)} frozen weights were checked, not loaded")
        return cls(recorded, fingerprints.partials_of(present))

    def misfits(
        self, of_ranks: Iterable[Mapping[str, fingerprints.Partial]]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the keys that no rank has, and how the others differ from the saved run's."""
        found = fingerprints.joined(of_ranks)
        differing = [key for key, live in found.items() if live != self.recorded[key]]
        mismatched = {}
        for key in differing:
            then, now = (text.rpartition(" ")[0] for text in (self.recorded[key], found[key] or ""))
            how = "has other values here" if now in (then, "") else f"was {then}, but is {now} here"
            mismatched[key] = f"left out by skip_frozen, and {how}"
        return [key for key in self.recorded if key not in found], mismatched
