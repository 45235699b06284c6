"""Finds what a save writes and a load with the default options would refuse."""

import collections
from collections.abc import Iterable

from dcpfast import _names
from dcpfast._io.writing import Write
from dcpfast._pickles import refused_name
from dcpfast._tensors import kinds


class Refusals(dict[str, str]):
    """The name of a refused class, by the key that holds it."""

    def note_value(self, key: str, value: object) -> None:
        if type(value) not in kinds.SCALARS and (name := refused_name(value)):
            self[key] = name

    def note_tensors(self, writes: Iterable[Write]) -> None:
        of_classes: dict[type, str | None] = dict.fromkeys(kinds.PLAIN_TYPES)
        for key, _, tensor, *_ in writes:
            if tensor is not None and type(tensor) not in of_classes:
                of_classes[type(tensor)] = refused_name(
                    kinds.with_leaves(tensor, lambda same: same)
                )
            if name := of_classes.get(type(tensor)):
                self[key] = name

    @staticmethod
    def warnings(of_ranks: Iterable["Refusals"]) -> list[str]:
        """Returns one for each class, which names the keys and the remedy."""
        keys: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for key, name in (pair for refusals in of_ranks for pair in refusals.items()):
            keys[name][key] = None
        return [
            f"{_names.listed(own, 3)} was saved, but holds a {name}, which a load refuses by "
            "default because it could run code. Save plain values or a Stateful in its place, or "
            "allow the class with torch.serialization.add_safe_globals, or load with "
            "weights_only=False"
            for name, own in keys.items()
        ]
