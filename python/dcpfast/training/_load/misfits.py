"""Puts together what the ranks found not to fit, into one error or one report."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from dcpfast import _names
from dcpfast.errors import CheckpointError
from dcpfast.training._load.saved.base import Saved
from dcpfast.training._state import schema

# Comparing strings is slow, and after this many the pattern is plain.
_HINTS = 40


class Misfits(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]
    unread: list[str]
    """Keys of optimizers. They give a warning, and no error."""

    @property
    def is_fit(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)


def merge_misfits(of_ranks: list[Misfits]) -> Misfits:
    """A saved key is unexpected only if no rank has a use for it."""
    return Misfits(
        list(dict.fromkeys(key for found in of_ranks for key in found.missing)),
        sorted(set(of_ranks[0].unexpected).intersection(*(f.unexpected for f in of_ranks))),
        {key: how for found in of_ranks for key, how in found.mismatched.items()},
        sorted(set(of_ranks[0].unread).intersection(*(found.unread for found in of_ranks))),
    )


def misfit_warning(found: Misfits, has_loaded: bool) -> str:
    lists = {
        "missing": found.missing,
        "unexpected": found.unexpected,
        "mismatched": found.mismatched,
    }
    parts = (f"{len(it)} {what} ({_names.listed(it, 3)})" for what, it in lists.items() if it)
    outcome = "what does not fit was left unread" if has_loaded else "no weight was loaded at all"
    return f"with strict=False, {outcome}: {', '.join(parts)}"


def misfit_error(found: Misfits, saved: Saved, model_key: str, optim_key: str) -> CheckpointError:
    lines = [
        f"{saved.path}: the checkpoint does not fit, and nothing was changed. "
        "strict=False loads what does fit, and reports the rest.",
        *_other_prefixes(found.missing, saved, model_key, optim_key),
    ]
    for n, key in enumerate(found.missing):
        near = _near(key, found.unexpected or saved.entries) if n < _HINTS else []
        lines.append(f"missing: {key}" + (f" (near: {', '.join(near)})" if near else ""))
    lines += [f"unexpected: {key}" for key in found.unexpected]
    lines += [f"mismatched: {key} was {how}" for key, how in found.mismatched.items()]
    first = next(iter([*found.missing, *found.unexpected, *found.mismatched]))
    return CheckpointError("\n  ".join(lines), str(saved.path), first)


def _near(key: str, candidates: Iterable[str]) -> list[str]:
    own = [other for other in candidates if not other.startswith(f"{schema.OWN}.")]
    return difflib.get_close_matches(key, own, n=2, cutoff=0.7)


def _other_prefixes(missing: list[str], saved: Saved, model_key: str, optim_key: str) -> list[str]:
    hints = []
    if f"{optim_key}.param_groups" in missing:
        found = {
            key.partition(".param_groups")[0] for key in saved.entries if ".param_groups" in key
        }
        hints.append(
            f"It has an optimizer under {_names.listed(sorted(found))}: pass that as optim_key="
            if found
            else "It has no optimizer: pass none to load only the weights"
        )
    start = schema.joined(model_key, "")
    names = [key.removeprefix(start) for key in missing if key.startswith(start)]
    if names and "param_groups" not in names[0]:
        bare = {_names.bare(key) for key in saved.entries}
        prefixes = (key.removesuffix(names[0]) for key in bare if key.endswith(f".{names[0]}"))
        whole = [p[:-1] for p in prefixes if sum(p + n in bare for n in names) * 2 > len(names)]
        if whole and not any(key.startswith(start) for key in saved.entries if start):
            hints.append(
                f"It has a model under {_names.listed(sorted(whole))}: pass that as model_key="
            )
    return hints
