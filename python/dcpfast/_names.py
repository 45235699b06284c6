"""Finds keys among others, and lists them in messages. The core knows the wrappers' names."""

import bisect
import collections
from collections.abc import Collection, Iterable

from dcpfast import _native
from dcpfast.errors import CheckpointError

bare = _native.bare


def renames(wanted: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Maps each wanted key that was saved only under other wrappers to its saved key."""
    absent = [key for key in wanted if key not in saved]
    if not absent:
        return {}
    spellings = collections.defaultdict(list)
    for key in saved:
        spellings[bare(key)].append(key)
    found: dict[str, str] = {}
    takers: dict[str, str] = {}
    for key in absent:
        match spellings.get(bare(key), []):
            case []:
                continue
            case [only]:
                rival = only if only in wanted else takers.setdefault(only, key)
                if rival == key:
                    found[key] = only
                    continue
                problem = f"both it and {rival!r} match the saved {only!r}"
            case several:
                problem = f"it matches the saved {listed(several)}"
        raise CheckpointError(
            f"key {key!r} is ambiguous: {problem}. Rename it to the one that is meant", key=key
        )
    return found


def listed(names: Iterable[object], limit: int = 5) -> str:
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def under(sorted_keys: list[str], prefix: str) -> list[str]:
    """The keys that continue `prefix` with a dot."""
    if not prefix:
        return sorted_keys
    start = bisect.bisect_left(sorted_keys, f"{prefix}.")
    return sorted_keys[start : bisect.bisect_left(sorted_keys, f"{prefix}/", start)]
