"""Tracks the last completed step, for a rescue after a crash.

Weights, optimizer state and other large tensors are fingerprinted. All else that a checkpoint has
can move on at any time, and is small, so it is copied.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dcpfast._compat import training as compat
from dcpfast.errors import CheckpointError
from dcpfast.training._manager.block.fingerprints import Fingerprint, Fingerprinter
from dcpfast.training._manager.block.keeping import (
    KeptEntry,
    KeptScaler,
    KeptTensors,
    KeptTree,
    KeptWeights,
    is_large,
)
from dcpfast.training._manager.block.updates import OptimizerSteps
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._state import generators, schema, trees, wrapping
from dcpfast.training._state.model.mapping import Model
from dcpfast.training._state.optimizers import Settings, name_optimizers, settings_now
from dcpfast.training._state.run import Run
from dcpfast.training._state.trees import Tree
from dcpfast.training._state.user_state import copied


class StepMark(NamedTuple):
    """A completed step."""

    step: int
    updates: int
    """How many optimizer steps had begun."""
    model: Model
    optimizers: list[Any]
    """Those at any depth. A wrapper may make its inner ones late."""
    buffers: KeptTensors
    derived: KeptTree
    extras: dict[str, KeptTree]
    settings: dict[int, list[Settings]]
    state: dict[str, KeptEntry]
    own: dict[str, Any]
    generators: dict[str, Any]
    fingerprints: dict[str, Fingerprint | Exception]
    """By the words for what was fingerprinted. An error says why it could not be."""
    event: Any
    """On an accelerator, where the step has only been enqueued, what follows all of its work."""


class Marker:
    """Attributes:

    mark: It outlasts a `with` block, so that the next one can rescue its step.
    """

    def __init__(self, run: Run, updates: OptimizerSteps) -> None:
        self._run, self._updates = run, updates
        self._fingerprinters: dict[str, Fingerprinter] = collections.defaultdict(Fingerprinter)
        self.mark: StepMark | None = None

    def take(self, step: int) -> None:
        """Reuses the last mark's memory, unless a rescue is writing it."""
        gate = self._updates.gate
        if not gate.acquire(blocking=False):
            self.mark = self._taken(step, None)
            return
        try:
            last, self.mark = self.mark, None
            self.mark = self._taken(step, last)
        finally:
            gate.release()

    def _taken(self, step: int, last: StepMark | None) -> StepMark:
        run, updates = self._run, self._updates
        if not updates.model.is_current():
            updates.model, _ = run.mapped()
        model, device = updates.model, compat.accelerator()
        buffers, optimizers = model.live_buffers(), wrapping.all_optimizers(run.optimizer)
        mark = StepMark(
            step,
            updates.begun,
            model,
            optimizers,
            KeptTensors(buffers, is_large) if last is None else last.buffers.refilled(buffers),
            KeptTree.of(Tree({(k,): v for k, v in model.derived.items()}, ()), "the model"),
            {name: KeptTree.of(trees.split(it), name) for name, it in model.extras.items()},
            copied(settings_now(optimizers), "the optimizer's param_groups"),
            self._kept_state({} if last is None else last.state),
            run.take_own(),
            # Last, since an entry's state_dict may draw numbers.
            generators.capture_quickly(device),
            {},
            None,
        )
        for what, values in self._watched(mark).items():
            try:
                mark.fingerprints[what] = self._fingerprinters[what].take(values)
            except Exception as error:
                mark.fingerprints[what] = error.with_traceback(None)
        if device is None:
            return mark
        return mark._replace(event=torch.accelerator.current_stream(device).record_event())

    def _kept_state(self, last: dict[str, KeptEntry]) -> dict[str, KeptEntry]:
        kept: dict[str, Any] = {}
        for name, entry in self._run.state.items():
            spare = last.get(name)
            if isinstance(spare, KeptWeights) and spare.refill(entry):
                kept[name] = spare
            elif (scaler := compat.copy_of_scaler(entry)) is not None:
                kept[name] = KeptScaler(scaler)
            else:
                # An entry that has once changed its tensors is likely to do so at every step.
                kept[name] = KeptWeights.of(entry) if spare is None else None
        others = [name for name, it in kept.items() if it is None]
        for name, tree in self._run.take_state(others).items():
            kept[name] = KeptTree.of(tree, f"state[{name!r}]")
        return kept

    def _watched(self, mark: StepMark) -> dict[str, list[Any]]:
        """Returns what is not copied, by the words for it in a message."""
        moments: list[Any] = []
        for optimizer in mark.optimizers:
            moments += _state_values(getattr(optimizer, "state", None))
            if len(mark.optimizers) > 1 and wrapping.inner_optimizers(optimizer):
                moments += wrapping.numbers_of(optimizer).values()
        watched = {"a parameter": mark.model.weight_memory(), "the optimizer's state": moments}
        others = [it for kept in (mark.derived, *mark.extras.values()) for it in kept.large]
        if large := mark.buffers.large + others:
            watched["a buffer that is too large to copy"] = large
        for name, kept in mark.state.items():
            if kept.large:
                watched[f"a tensor in state[{name!r}] that is too large to copy"] = [*kept.large]
        return watched

    def verifier(self, mark: StepMark) -> Callable[[], None]:
        """Returns a function that raises unless the live tensors are still those of `mark`."""
        fingerprinters = {what: Fingerprinter(holds_memory=True) for what in mark.fingerprints}

        def verify() -> None:
            if self._updates.begun != mark.updates and self._updates.unfinished:
                raise CheckpointError("optimizer.step() had not finished, so the weights are torn")
            if self._updates.begun != mark.updates:
                raise CheckpointError(
                    "optimizer.step() had run but Checkpointer.step() had not, or that step left "
                    "gradients to accumulate, so the weights are a step ahead of the rest"
                )
            for what, values in self._watched(mark).items():
                if isinstance(marked := mark.fingerprints[what], Exception):
                    raise CheckpointError(f"{what} cannot be shown to be unchanged: {marked}")
                with contextlib.suppress(CheckpointError):
                    if marked.matches(fingerprinters[what].take(values)):
                        continue
                raise CheckpointError(f"{what} had been changed since Checkpointer.step()")

        return verify

    def snapshot(self, mark: StepMark) -> Snapshot:
        run, model = self._run, mark.model
        run.check()
        optimizers = name_optimizers(run.optimizer, model)
        buffers = dict(zip(model.buffers, mark.buffers.in_order(), strict=True))
        derived = dict(zip(model.derived, mark.derived.tree().leaves.values(), strict=True))
        tensors = model.weight_views() | buffers | derived
        snapshot = Snapshot.of_weights(run, model, tensors, optimizers, mark.settings)
        snapshot.varying |= {(schema.MODEL, name): it.tree() for name, it in mark.extras.items()}
        snapshot.state = {name: it.tree() for name, it in mark.state.items()}
        snapshot.own = mark.own | {schema.RNG: generators.loadable(mark.generators)}
        snapshot.step = mark.step
        return snapshot


def _state_values(table: Any) -> list[Any]:
    if not isinstance(table, Mapping):
        return []
    try:
        return [*itertools.chain.from_iterable(map(dict.values, table.values()))]
    except TypeError:
        return [*table.values()]
