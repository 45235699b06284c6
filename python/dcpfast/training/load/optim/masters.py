"""Loads the wider copies of weights that an optimizer trains. Only their order identifies them."""

import collections
import operator

from dcpfast._tensors import kinds
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.state.model.mapping import Model


class MastersLoad:
    def __init__(self, context: LoadContext, weights: ModelLoad) -> None:
        self._path, self._model = context.saved.path, weights.model
        masters, has_weights = weights.model.masters, bool(weights.filled)
        for name, master in masters.items():
            source = context.copies.of_tensor(name, master.holder)
            context.keymap.taken.add(source)
            if not context.saved.has(source):
                context.misfits.missing.append(name)
            elif weights.fits(name, source, master.holder):
                weights.keys[name] = source
                context.copies.add(context.keymap, name, master.holder, source)
        if has_weights and (stale := masters.keys() - weights.keys.keys()):
            context.warn(
                f"the weights were loaded, but {len(stale)} of the optimizer's master copies were "
                "not, and its next step would undo the load. Copy the weights into them first"
            )
        self._originals = _originals(self._model) if masters.keys() & weights.keys.keys() else {}

    def check_order(self) -> None:
        """After the reads. A master must be a copy of the weight that it was a copy of before."""
        model, live = self._model, self._originals
        saved = _originals(model) if live else {}
        if not (
            misplaced := [name for name in saved if live.get(name, saved[name]) != saved[name]]
        ):
            return
        # Otherwise the next load would take this order for the right one.
        for name in misplaced:
            model.masters[name].holder.copy_(model.weights[live[name]].holder)
        name = misplaced[0]
        raise CheckpointError(
            f"{self._path}: {name} was the master copy of {saved[name]!r}, but is that of "
            f"{live[name]!r} here. Give the optimizer its master weights in the saved order, "
            "and load again",
            str(self._path),
            name,
        )


def _originals(model: Model) -> dict[str, str]:
    """Returns for each master the weight that it rounds to, bit for bit, if there is just one."""
    weights = [weight for weight in dict.fromkeys(model.weights.values()) if not weight.is_flat]
    by_value = collections.defaultdict(list)
    for weight, digest in zip(weights, digests_of([w.holder for w in weights]), strict=True):
        by_value[weight.holder.shape, weight.holder.dtype, digest].append(weight.names[0])
    dtypes = {dtype for _, dtype, _ in by_value if dtype.is_floating_point}
    originals = {}
    for name, master in model.masters.items():
        holder, found = master.holder, list[str]()
        for dtype in dtypes:
            rounded = kinds.with_leaves(holder, operator.methodcaller("to", dtype))
            found += by_value.get((holder.shape, dtype, digests_of([rounded])[0]), ())
        if len(found) == 1:
            originals[name] = found[0]
    return originals
