"""What `dcpfast.load` did."""

import dataclasses
from pathlib import Path
from typing import Literal

from dcpfast import _names

__all__ = ["LoadReport"]


@dataclasses.dataclass
class LoadReport:
    """`missing`, `unexpected` and `mismatched` are of all ranks; the rest is of this one."""

    path: Path | str
    saved_world_size: int | None = None
    """None if dcpfast did not save it."""
    step: int | None = None
    """The completed steps, if a Checkpointer saved it."""
    weights: int = 0
    """How many of the model's entries were loaded."""
    optimizer_states: int = 0
    """How many parameters got their optimizer state."""
    entries: list[str] = dataclasses.field(default_factory=list)
    """Those of `state` and `per_rank` that were loaded."""
    rng: Literal["restored", "derived", "untouched"] = "untouched"
    verified: str = "no"
    """As `ReadStats.verified`."""
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The saved names of weights that were saved under other wrappers, or that a hook or a library
    renamed."""
    fresh: list[str] = dataclasses.field(default_factory=list)
    """The parameters of an optimizer that have no state."""
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)
    mismatched: dict[str, str] = dataclasses.field(default_factory=dict)
    """By key, how what was saved does not fit."""
    notes: list[str] = dataclasses.field(default_factory=list)
    tier: Literal["root", "local"] | None = None
    """Where in a Checkpointer's run the step was found."""

    def __str__(self) -> str:
        ranks = self.saved_world_size
        origin = f", saved by {ranks} rank{'s' * (ranks != 1)}" if ranks else ""
        origin += ", from the local tier" * (self.tier == "local")
        loaded = [f"{self.weights} weights", f"optimizer state of {self.optimizer_states}"]
        lists = {
            "saved under other names": self.renamed,
            "with fresh optimizer state": self.fresh,
            "missing, and not loaded": self.missing,
            "mismatched, and left as they were": self.mismatched,
            "unexpected, and not loaded": self.unexpected,
        }
        lines = [
            f"Loaded {self.path}{origin} (verified: {self.verified})",
            f"{', '.join(loaded + self.entries)}; RNG {self.rng}",
            *(
                f"{len(keys)} {what}: {_names.listed(keys, 3)}"
                for what, keys in lists.items()
                if keys
            ),
            *self.notes,
        ]
        return "\n  ".join(lines)
