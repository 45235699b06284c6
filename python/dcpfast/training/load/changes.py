"""Finds how the script now differs from the run that was saved: in classes, and in settings."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dcpfast import _names
from dcpfast._tensors.digest import digest_of
from dcpfast.training.state.description import are_related, is_scheduler, kind_of
from dcpfast.training.state.optimizers import Settings, as_float

_PROGRESS = frozenset({"last_epoch", "verbose", "optimizer"})
"""Arguments of a scheduler that are no settings."""


def optimizer_misfit(
    optimizer: Any, saved_kinds: Iterable[str], settings: Iterable[Settings | None]
) -> str | None:
    """Says how the saved optimizer is of another class, if it is."""
    kind, saved_kinds = kind_of(optimizer), set(saved_kinds)
    evidence = sorted(_shown(saved) for saved in saved_kinds if not are_related(saved, kind))
    if saved_kinds and not evidence:
        return None
    # Newer versions of an optimizer add switches, but no hyperparameters.
    defaults = getattr(optimizer, "defaults", {})
    needed = [name for name, value in defaults.items() if not isinstance(value, bool | None)]
    groups = [*filter(None, settings)]
    if lacking := [name for name in needed if any(name not in saved for saved in groups)]:
        # Its own state dict may leave some out.
        own = optimizer.state_dict().get("param_groups", [defaults])
        lacking = [name for name in lacking if all(name in group for group in own)]
    evidence += [f"with no {_names.listed(lacking)}"] if lacking else []
    problem = f"saved by another kind of optimizer than {_shown(kind)}: {', '.join(evidence)}"
    return problem if evidence else None


def _shown(kind: str) -> str:
    return kind.partition(" < ")[0].replace("torch.optim.", "")


def stateful_misfit(stateful: Any, saved_kind: str | None, live: Any, saved: Any) -> str | None:
    """Says how a saved scheduler, scaler or optimizer does not fit. `live` is its state now."""
    if isinstance(stateful, torch.amp.GradScaler) and live and not saved:
        return "saved by a GradScaler that was disabled, and this one is enabled"
    kind = kind_of(stateful)
    if saved_kind is not None:
        problem = f"saved by a {_shown(saved_kind)}, but is a {_shown(kind)} here"
        return None if are_related(saved_kind, kind) else problem
    if not is_scheduler(stateful) or not isinstance(saved, Mapping):
        return None
    own = [name for name in (*_settings_of(stateful), "_schedulers", "lr_lambdas") if name in live]
    needed = (name for name in own if not isinstance(live[name], bool | None))
    lacking = [name for name in needed if name not in saved]
    # A subclass may have gained a setting since the save.
    if lacking and (type(stateful).__module__.startswith("torch.") or "_schedulers" in lacking):
        absent = _names.listed(lacking)
        return f"saved by another kind of scheduler than {_shown(kind)}, with no {absent}"
    return None


def _settings_of(scheduler: Any) -> list[str]:
    inits = (vars(kind)["__init__"] for kind in type(scheduler).__mro__ if "__init__" in vars(kind))
    names = (name for init in inits for name in inspect.signature(init).parameters)
    return [name for name in dict.fromkeys(names) if name not in _PROGRESS]


def replaced_in_group(defaults: Mapping[str, Any], live: Settings, saved: Settings) -> list[str]:
    """What a scheduler drives is expected to differ, so its starting point is compared."""
    names = dict.fromkeys(defaults)
    if "initial_lr" in live and "initial_lr" in saved:
        live, saved = (
            group | {"lr": group.get("max_lr", group["initial_lr"])} for group in (live, saved)
        )
    if "max_momentum" in saved:
        names = {name: None for name in names if name not in ("momentum", "betas")}
    return replaced(names, live, saved)


def replaced_in_scheduler(scheduler: Any, live: Any, saved: Any) -> list[str]:
    if isinstance(scheduler, torch.amp.GradScaler):
        return replaced(("growth_factor", "backoff_factor", "growth_interval"), live, saved)
    if not is_scheduler(scheduler) or not isinstance(saved, Mapping):
        return []
    names = [
        spelling for name in _settings_of(scheduler) for spelling in (name, f"_{name}", f"{name}s")
    ]
    names.append("_schedule_phases")
    found = replaced((name for name in names if name != "_schedulers"), live, saved)
    parts = (state.get("_schedulers", ()) for state in (vars(scheduler), live, saved))
    return found + [
        change for part in zip(*parts, strict=False) for change in replaced_in_scheduler(*part)
    ]


def replaced(names: Iterable[str], live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    pairs = {n: (_plain(live[n]), _plain(saved[n])) for n in names if n in live and n in saved}
    return [
        f"{name.lstrip('_')}={now!r} with {then!r}"
        for name, (now, then) in pairs.items()
        if digest_of(_comparable(now)) != digest_of(_comparable(then))
    ]


def _plain(setting: Any) -> Any:
    return setting.tolist() if hasattr(setting, "tolist") else setting


def _comparable(setting: Any) -> Any:
    if isinstance(setting, list | tuple):
        return [_comparable(_plain(part)) for part in setting]
    return as_float(setting)
