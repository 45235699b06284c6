"""Finds which of a checkpoint's keys are a model's."""

from collections.abc import Collection

from dcpfast import _names
from dcpfast._compat.modules import has_custom_loading
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.state import schema
from dcpfast.training.state.model.mapping import EXTRA_STATE, Model

_LIGHTNING = "state_dict"
_LIGHTNING_OWN = (
    "pytorch-lightning_version",
    "epoch",
    "global_step",
    "loops",
    "callbacks",
    "optimizer_states",
    "lr_schedulers",
    "hparams_name",
    "hyper_parameters",
)


def find_prefix(saved: Saved, model: Model) -> str:
    """A checkpoint of a model's state dict alone has none, and Lightning has its own."""
    usual, names = schema.MODEL, [*model.weights, *model.buffers, *model.derived]
    if all(f"{usual}.{name}" in saved.entries for name in names):
        return usual
    keys, names = {*map(_names.bare, saved.entries)}, [*map(_names.bare, names)]
    counts = {
        prefix: sum(schema.joined(prefix, name) in keys for name in names)
        for prefix in (usual, "", _LIGHTNING)
    }
    if saved.format == "dcp" and counts[usual]:
        return usual
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    if saved.format != "dcp":
        return next(filter(saved.has_dict, (usual, _LIGHTNING)), "")
    # Load hooks may rename every key.
    has_hooks = any(any(map(has_custom_loading, found)) for found in model.modules.values())
    return "" if has_hooks and not saved.under(usual) else usual


def saved_names(
    saved: Saved, prefix: str, model: Model, others: Collection[str]
) -> dict[str, None]:
    """Extra state is one name, however many keys it has. `others` are not the model's keys."""
    if _LIGHTNING_OWN[0] in saved.entries:
        others = [*others, *_LIGHTNING_OWN]
    start = schema.joined(prefix, "")
    outside = {key for other in others if not prefix for key in saved.leaves(other)}
    inside_extras = {key: name for name in model.extras for key in saved.under(start + name)}
    names: dict[str, None] = {}
    for key in saved.under(prefix):
        if key not in outside:
            head, extra, _ = key[len(start) :].partition(f"{EXTRA_STATE}.")
            names[inside_extras.get(key) or head + extra[:-1]] = None
    return names


def keys_beside(saved: Saved, prefix: str, others: Collection[str]) -> list[str]:
    """All of a published file is the model, even if most of its names start with `model.`."""
    is_flat = saved.is_published and not saved.under(schema.OWN) and not saved.has_dict(prefix)
    if not is_flat or prefix != schema.MODEL:
        return []
    inside = {key for root in (prefix, *others) for key in saved.leaves(root)}
    return [key for key, entry in saved.entries.items() if entry and key not in inside]
