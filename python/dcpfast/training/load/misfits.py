"""Puts together what the ranks found not to fit, into one error or one report."""

import difflib
import fnmatch
from collections.abc import Iterable
from typing import Any

from dcpfast import _names
from dcpfast.errors import CheckpointError
from dcpfast.training.load import suggestions
from dcpfast.training.load.keymap import Misfits
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.state import schema

# Comparing strings is slow, and after this many the pattern is plain.
_HINTS = 40
_FLAT_STATE = (
    "The ranks' files are read only if they hold DTensors, and no such file has an optimizer. "
    "Under FSDP1 its state is flat, and does not say which weight an element belongs to"
)


class Allowance:
    """Shell patterns of the keys that may be missing, and of those that may be unexpected."""

    def __init__(self, missing: Iterable[str], unexpected: Iterable[str]) -> None:
        self._missing = _patterns(missing, "allow_missing")
        self._unexpected = _patterns(unexpected, "allow_unexpected")

    def without_excused(self, found: Misfits, model_key: str) -> Misfits:
        """A weight of another shape is both missing and unexpected, and needs both allowances."""

        def allows(patterns: list[str], key: str) -> bool:
            name = key.removeprefix(schema.joined(model_key, ""))
            spellings = (
                (key, name, schema.joined(schema.MODEL, name))
                if name != key or not model_key
                else (key,)
            )
            return any(
                f"{spelling}.".startswith(f"{p.removesuffix('.')}.")
                or fnmatch.fnmatchcase(spelling, p)
                for p in patterns
                for spelling in spellings
            )

        return found._replace(
            missing=[key for key in found.missing if not allows(self._missing, key)],
            unexpected=[key for key in found.unexpected if not allows(self._unexpected, key)],
            mismatched={
                key: how
                for key, how in found.mismatched.items()
                if not (allows(self._missing, key) and allows(self._unexpected, key))
            },
        )


def _patterns(given: object, argument: str) -> list[str]:
    patterns: list[Any] = [] if given is None else [given]
    if isinstance(given, Iterable) and not isinstance(given, str):
        patterns = [*given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise CheckpointError(
            f"{argument} must be a list of patterns, such as ['head.*'], not {given!r:.80}"
        )
    return patterns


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
    parts = (
        f"{len(keys)} {what} ({_names.listed(keys, 3)})" for what, keys in lists.items() if keys
    )
    outcome = "what does not fit was left unread" if has_loaded else "no weight was loaded at all"
    return f"with strict=False, {outcome}: {', '.join(parts)}"


def misfit_error(
    found: Misfits, saved: Saved, weights: ModelLoad, optim_key: str, outcome: str
) -> CheckpointError:
    start, used = schema.joined(weights.prefix, ""), set(weights.keys.values())
    shapes = {start + name: tensor.shape for name, tensor in weights.tensors.items()}
    missing = {key: shapes[key] for key in found.missing if key in shapes}
    tensors = ((key, entry) for key, entry in saved.entries.items() if entry and key not in used)
    unused = {key: entry.shape for key, entry in tensors if not key.startswith(f"{schema.OWN}.")}
    rules, count = suggestions.renaming(missing, unused, used) if missing else ({}, 0)
    suggestion = ""
    if count * 2 > len(missing):
        after = ", after the renaming that was given," if saved.is_renamed else ""
        suggestion = (
            f"rename={rules!r}{after} would fit {count} of the {len(missing)} missing weights. "
        )
    unexpected = {key: unused[key] for key in found.unexpected if key in unused}
    lines = [
        f"{saved.path}: the checkpoint does not fit, and {outcome}. {suggestion}"
        "strict=False loads what does fit, and reports the rest. allow_missing= and "
        "allow_unexpected= excuse keys by pattern; a weight of another shape needs both.",
        *_other_prefixes(found.missing, saved, weights.prefix, optim_key),
        *_fusions(missing if count < len(missing) else {}, unexpected),
    ]
    for n, key in enumerate(found.missing):
        near = _near(key, found.unexpected or saved.entries) if n < _HINTS else []
        lines.append(f"missing: {key}" + (f" (near: {', '.join(near)})" if near else ""))
    lines += [f"unexpected: {key}" for key in found.unexpected]
    lines += [f"mismatched: {key} was {how}" for key, how in found.mismatched.items()]
    first = next(iter([*found.missing, *found.unexpected, *found.mismatched]))
    return CheckpointError("\n  ".join(lines), str(saved.path), first)


def _fusions(missing: suggestions.Shapes, unexpected: suggestions.Shapes) -> list[str]:
    here, there = suggestions.fused(missing, unexpected)
    hint = (
        f"The model has {_names.listed(here, 3)} where the checkpoint has "
        f"{_names.listed(there, 3)}, so they may have been fused or split. That is undone only for "
        "a model of transformers 5, in a load from safetensors or a torch.save file"
    )
    return [hint] if here else []


def _near(key: str, candidates: Iterable[str]) -> list[str]:
    own = [other for other in candidates if not other.startswith(f"{schema.OWN}.")]
    return difflib.get_close_matches(key, own, n=2, cutoff=0.7)


def _other_prefixes(missing: list[str], saved: Saved, model_key: str, optim_key: str) -> list[str]:
    hints = []
    if f"{optim_key}.param_groups" in missing:
        found = {
            key.partition(".param_groups")[0] for key in saved.entries if ".param_groups" in key
        }
        cause = _FLAT_STATE if saved.is_by_rank else "It has no optimizer"
        hints.append(
            f"It has an optimizer under {_names.listed(sorted(found))}: pass that as optim_key="
            if found
            else f"{cause}: pass none to load only the weights"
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
