"""Explains keys that do not fit: by a renaming that they need, or as tensors that were fused."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping

import torch

from dcpfast.training.load.saved.renaming import new_key

Shapes = Mapping[str, torch.Size]

_MAX_RULES = 4
# An ending that more keys share, such as `weight`, does not tell which one is meant.
_MAX_ALIKE = 8


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Yields each prefix, which is empty or ends in a dot, with the rest of the key."""
    at = 0
    for part in key.split("."):
        yield key[:at], key[at:]
        at += len(part) + 1


def renaming(missing: Shapes, unused: Shapes, used: Collection[str]) -> tuple[dict[str, str], int]:
    """Returns prefixes that make unused keys of the missing ones, and how many they make."""
    by_ending = collections.defaultdict(list)
    for key, shape in unused.items():
        for prefix, ending in _cuts(key):
            by_ending[ending, shape].append(prefix)
    pairs = collections.defaultdict(set)
    for key, shape in missing.items():
        for new, ending in _cuts(key):
            alike = by_ending.get((ending, shape), ())
            for old in alike if len(alike) <= _MAX_ALIKE else ():
                pairs[old, new].add(key)
    rules: dict[str, str] = {}
    fitted: set[str] = set()
    for (old, new), keys in sorted(
        pairs.items(), key=lambda rule: (-len(rule[1]), len(rule[0][0]))
    ):
        if len(rules) == _MAX_RULES:
            break
        if old in rules or keys <= fitted or any(key.startswith(old) for key in used):
            continue
        # The first rule that fits a key applies, so longer prefixes go first.
        tried = dict(sorted([*rules.items(), (old, new)], key=lambda rule: -len(rule[0])))
        renamed = {new_key(tried, key): shape for key, shape in unused.items()}
        now = {key for key, shape in missing.items() if renamed.get(key) == shape}
        if len(renamed) == len(unused) and now > fitted:
            rules, fitted = tried, now
    return rules, len(fitted)


def fused(missing: Shapes, unexpected: Shapes) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys of modules where both have as many elements."""
    modules: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, keys in enumerate((missing, unexpected)):
        for key in keys:
            for prefix, _ in _cuts(key):
                modules[prefix][side].append(key)
    here, there = dict[str, None](), dict[str, None]()
    for own, theirs in modules.values():
        own_size = sum(math.prod(missing[key]) for key in own)
        their_size = sum(math.prod(unexpected[key]) for key in theirs)
        if own_size and own_size == their_size and len(own) != len(theirs):
            here |= dict.fromkeys(own)
            there |= dict.fromkeys(theirs)
    return [*here], [*there]
