"""Finds the gradients that a step leaves behind. No checkpoint has them.

If no optimizer has stepped, they are accumulating. If one has, an idle optimizer's may be too, or
the loop may discard them before its turn, as a GAN's does. Watching what becomes of them tells.
"""

import enum
import operator
import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from dcpfast._compat import version_of
from dcpfast._tensors import devices, kinds
from dcpfast.training.rescue.replays import Evidence, ReplayWatch
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.wrapping import holders_of

_GRADIENT = operator.attrgetter("grad")
_PROBATION = 16
"""For how many steps an optimizer's gradients are in doubt, if it neither uses nor drops them."""
_FIRST_UPDATES = 2
"""After how many of its updates a lone optimizer is checked for later gradients."""


class Verdict(enum.IntEnum):
    """Whether a step can be saved. Across ranks, the highest value wins."""

    NONE = 0
    IN_DOUBT = 1
    ACCUMULATING = 2
    OVERFLOWED = 3
    """A GradScaler has skipped the update, so the gradients will be dropped."""

    @property
    def allows_a_save(self) -> bool:
        return self in (Verdict.NONE, Verdict.OVERFLOWED)

    @classmethod
    def of(cls, gradients: Iterable[torch.Tensor]) -> "Verdict":
        """It reads their values, so the host waits for an accelerator."""
        local = (part for gradient in gradients for part in kinds.local_tensors(gradient))
        dense = [it.coalesce().values() if it.is_sparse else kinds.values_of(it) for it in local]
        if not all(gradient.isfinite().all() for gradient in dense):
            return cls.OVERFLOWED
        return cls.ACCUMULATING if any(gradient.any() for gradient in dense) else cls.NONE


class Leftovers(NamedTuple):
    needed: list[torch.Tensor]
    """A later update will use them, unless they are zero or have overflowed."""
    in_doubt: list[torch.Tensor]
    waived: list[torch.Tensor]
    """The loop is likely to discard them."""
    unless: Evidence | None = None
    """On a device, what will show whether an update with no hook has used the `needed` ones."""

    def verdict(self) -> Verdict:
        needed = [] if self.unless and self.unless.shows_an_update() else self.needed
        in_doubt = Verdict.of(self.in_doubt)
        in_doubt = Verdict.IN_DOUBT if in_doubt is Verdict.ACCUMULATING else in_doubt
        return max(Verdict.of(needed), in_doubt)


class _Stamps:
    """Tells whether a gradient is one of those noted. It keeps none of them alive."""

    def __init__(self, gradients: Iterable[torch.Tensor] = ()) -> None:
        self._noted = {id(it): (weakref.ref(it), version_of(it)) for it in gradients}

    def __bool__(self) -> bool:
        return bool(self._noted)

    def has(self, gradient: torch.Tensor) -> bool:
        return id(gradient) in self._noted and self._noted[id(gradient)][0]() is gradient

    def has_unchanged(self, gradient: torch.Tensor) -> bool:
        return self.has(gradient) and self._noted[id(gradient)][1] == version_of(gradient)


class _Record:
    """What is known of one optimizer.

    Attributes:
        spent: The gradients that its last update saw, or that were found to be zero.
        left: Those that the last step left while it was idle.
        discards: Whether the loop has been seen to drop gradients that were left.
        accumulates: Whether an update has been seen to use them instead.
    """

    def __init__(self, is_the_models: bool) -> None:
        self.is_the_models = is_the_models
        self.is_stepping = self.has_stepped = self.discards = self.accumulates = False
        self.spent, self.left = _Stamps(), _Stamps()
        self.updates = self.steps_in_doubt = 0
        self.replays: ReplayWatch | None = None
        self._probe: Any = None

    @property
    def has_shown_its_habit(self) -> bool:
        return self.discards or self.accumulates

    @property
    def is_waived(self) -> bool:
        return not self.accumulates and (self.discards or self.steps_in_doubt >= _PROBATION)

    def probe(self, holder: torch.Tensor) -> None:
        """Looks at a gradient before each backward adds to it, since it may be zeroed in place."""
        reference = weakref.ref(holder)

        def look(_: torch.Tensor) -> None:
            if devices.is_capturing():
                return
            gradient = getattr(reference(), "grad", None)
            self.discards = self.discards or gradient is None or not _has_values(gradient)

        if self._probe is None and holder.requires_grad:
            self._probe = holder.register_hook(torch.compiler.disable(look))

    def stop_probing(self) -> None:
        if self._probe is not None:
            self._probe.remove()
            self._probe = None


class GradientWatch:
    model: Model

    def __init__(self) -> None:
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self.has_seen_a_replay = False

    def watch_for_replays(self) -> None:
        """Starts from the weights as they are now."""
        modules = (it for found in self.model.modules.values() for it in found)
        renormed = (it for it in modules if getattr(it, "max_norm", None) is not None)
        unfit = {id(weight) for it in renormed for weight in it.parameters(recurse=False)}
        for optimizer, record in self._records.items():
            record.replays = ReplayWatch(optimizer, unfit) if record.is_the_models else None

    def __contains__(self, optimizer: Any) -> bool:
        return optimizer in self._records

    def add(self, optimizer: Any, is_the_models: bool) -> None:
        self._records.setdefault(optimizer, _Record(is_the_models))

    def is_the_models(self, optimizer: Any) -> bool:
        return self._records[optimizer].is_the_models

    def note_update(self, optimizer: Any) -> None:
        record = self._records[optimizer]
        record.is_stepping = True
        record.updates += 1
        record.stop_probing()
        if len(self._records) > 1 or record.updates <= _FIRST_UPDATES:
            gradients = self._gradients_of(optimizer)
            if record.left and not record.has_shown_its_habit:
                record.accumulates = any(map(record.left.has, gradients))
                record.discards = not record.accumulates
            record.spent, record.left = _Stamps(gradients), _Stamps()

    def stop_probing(self) -> None:
        for record in self._records.values():
            record.stop_probing()

    def has_a_sound_accumulation(self) -> bool:
        """A GradScaler skips each optimizer alone, so another's overflow does not drop these."""
        idle = ((o, it) for o, it in self._records.items() if it.accumulates and not it.has_stepped)
        return any(Verdict.of(self._unspent(*pair)) is Verdict.ACCUMULATING for pair in idle)

    def end_step(self) -> Leftovers:
        for optimizer, record in self._records.items():
            if record.replays is not None:
                record.replays.end_step(optimizer)
                self.has_seen_a_replay |= record.replays.has_seen_a_replay
            record.has_stepped, record.is_stepping = record.is_stepping, False
        for optimizer, record in self._records.items():
            if not record.has_stepped and self._is_judged_by_habit(record):
                self._observe_idle(optimizer, record)
        return self.leftovers()

    def leftovers(self) -> Leftovers:
        """Returns what the last step has left, as far as it is still there."""
        found, records = Leftovers([], [], []), self._records
        own = [record.has_stepped for record in records.values() if record.is_the_models]
        if own and not any(own):
            gradients = self.model.gradients()
            evidence = self._evidence() if gradients else None
            if evidence is not None and not evidence.is_on_host:
                found = Leftovers(gradients, [], [], evidence)
            elif gradients and (evidence is None or not evidence.shows_an_update()):
                found.needed.extend(gradients)
        elif not all(own):
            found.needed.extend(self.model.unreduced_gradients())
        for optimizer, record in records.items():
            if not self._is_judged_by_habit(record):
                continue
            if record.has_stepped or record.is_waived:
                kind = found.waived
            else:
                kind = found.needed if record.accumulates else found.in_doubt
            kind.extend(self._unspent(optimizer, record))
        return found

    def _evidence(self) -> Evidence | None:
        """Returns None if an optimizer that has gradients cannot be shown to have used them."""
        changes = []
        for optimizer, record in self._records.items():
            if record.is_the_models and self._gradients_of(optimizer):
                watch = record.replays
                if not watch or not (change := watch.change(optimizer, record.updates > 0)):
                    return None
                changes.append(change)
        return Evidence(changes) if changes else None

    def _is_judged_by_habit(self, record: _Record) -> bool:
        if len(self._records) == 1:
            is_followed_up = record.updates <= _FIRST_UPDATES
            return is_followed_up if record.has_stepped else not record.is_the_models
        others = self._records.values()
        return not record.is_the_models or any(it.has_stepped and it.is_the_models for it in others)

    def _observe_idle(self, optimizer: Any, record: _Record) -> None:
        gradients = self._unspent(optimizer, record)
        if record.left and not record.has_shown_its_habit:
            record.steps_in_doubt += 1
            record.discards = not any(map(record.left.has, gradients))
        # Zeros are what zero_grad(set_to_none=False) leaves. On an accelerator, looking would wait.
        if gradients and all(it.is_cpu and not _has_values(it) for it in gradients):
            record.spent, gradients = _Stamps(self._gradients_of(optimizer)), []
        record.left = _Stamps(gradients)
        if record.has_shown_its_habit:
            record.stop_probing()
            return
        for holder in holders_of(optimizer) if gradients else ():
            gradient = holder.grad
            if gradient is None or not record.left.has(gradient):
                continue
            if not gradient.is_cpu or _has_values(gradient):
                record.probe(holder)
                return

    def _unspent(self, optimizer: Any, record: _Record) -> list[torch.Tensor]:
        stepped = (it for it, other in self._records.items() if other.has_stepped)
        used = () if record.has_stepped else {id(p) for it in stepped for p in holders_of(it)}
        gradients = self._gradients_of(optimizer, used)
        return [it for it in gradients if not record.spent.has_unchanged(it)]

    def _gradients_of(self, optimizer: Any, left_out: Container[int] = ()) -> list[torch.Tensor]:
        holders = holders_of(optimizer)
        if self.model.masters and self.is_the_models(optimizer):
            # The gradients of master weights accumulate on the model's own.
            trained = {id(it) for other in self._records for it in holders_of(other)}
            holders += (p.holder for p in self.model.parameters if id(p.holder) not in trained)
        wanted = (holder for holder in holders if id(holder) not in left_out)
        return [gradient for gradient in map(_GRADIENT, wanted) if gradient is not None]


def _has_values(gradient: torch.Tensor) -> bool:
    return Verdict.of([gradient]) is not Verdict.NONE
