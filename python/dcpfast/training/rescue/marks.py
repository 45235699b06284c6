"""Tracks the last completed step, for a rescue after a crash.

Weights, optimizer state and other large tensors are fingerprinted. All else that a checkpoint has
can move on at any time, and is small, so it is copied.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dcpfast._tensors import devices
from dcpfast._tensors.reserve import Reserve
from dcpfast.errors import CheckpointError
from dcpfast.training.rescue.fingerprints import Fingerprint, Fingerprinter
from dcpfast.training.rescue.keeping import (
    KeptEntry,
    KeptTensors,
    KeptTree,
    KeptWeights,
    is_large,
)
from dcpfast.training.rescue.replays import Evidence
from dcpfast.training.rescue.updates import OptimizerSteps
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import generators, schema, trees, wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.optimizer_state import settings_now
from dcpfast.training.state.optimizers import Settings, name_optimizers
from dcpfast.training.state.run import Run
from dcpfast.training.state.trees import Tree
from dcpfast.training.state.user_state import copied

_WEIGHTS = "a parameter"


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
    has_run: devices.Fence = devices.NO_WORK
    """On an accelerator the step has only been enqueued. This follows all of its work."""
    may_be_replayed: bool = False
    """Whether its update ran no hook. The next may then be enqueued unseen."""
    only_if: Evidence | None = None
    """If it is set, the step left gradients, and is whole only if this shows an update."""
    otherwise: "StepMark | None" = None
    """The last step that is known to be whole, in that case."""

    def whole_step(self) -> "StepMark | None":
        """Waits for the device, and returns the last whole step."""
        self.has_run.wait_on_host()
        is_whole = self.only_if is None or self.only_if.shows_an_update()
        return self if is_whole else self.otherwise


class Marker:
    """Attributes:

    mark: It outlasts a `with` block, so that the next one can rescue its step.
    reserve: For the rescue of the present block. It covers the devices of every mark.
    """

    def __init__(self, run: Run, updates: OptimizerSteps) -> None:
        self._run, self._updates = run, updates
        self._fingerprinters: dict[str, Fingerprinter] = collections.defaultdict(Fingerprinter)
        self._hooks_run = 0
        self._devices_of: tuple[object, ...] = (None, None)
        self._model_devices: list[torch.device] = []
        self.mark: StepMark | None = None
        self.reserve = Reserve()

    def begin_block(self) -> None:
        """A rescue that hangs keeps the old reserve."""
        self.reserve = Reserve()
        marked = () if self.mark is None else self.mark.has_run.streams
        self.reserve.cover([*marked, *devices.devices_in_use(self._updates.model.devices())])

    def end_block(self) -> None:
        self.reserve = Reserve()

    def take(self, step: int, only_if: Evidence | None) -> None:
        """Reuses the last mark's memory, unless it may be needed or a rescue is writing it."""
        gate, last, otherwise = self._updates.gate, self.mark, None
        if only_if is not None and last is not None:
            otherwise = last if last.only_if is None else last.otherwise
        is_free = last is not otherwise and gate.acquire(blocking=False)
        try:
            if is_free:
                self.mark = None
            mark = self._taken(step, last if is_free else None)
            self.mark = mark._replace(only_if=only_if, otherwise=otherwise)
        finally:
            if is_free:
                gate.release()

    def _taken(self, step: int, last: StepMark | None) -> StepMark:
        run, updates = self._run, self._updates
        if not updates.model.is_current():
            updates.model, _ = run.mapped()
        model = updates.model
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
            {},
            {},
        )
        for what, values in self._watched(mark).items():
            try:
                mark.fingerprints[what] = self._fingerprinters[what].take(values)
            except Exception as error:
                mark.fingerprints[what] = error.with_traceback(None)
        self._find_devices(mark)
        # Last, since an entry's state_dict may draw numbers.
        mark.generators.update(
            generators.capture_quickly(generators.named_devices(self._model_devices))
        )
        taken = (it for it in mark.fingerprints.values() if isinstance(it, Fingerprint))
        sampled = (sample.device for it in taken for sample in it.device_samples)
        kept = (device for it in mark.state.values() for device in it.devices)
        used = devices.devices_in_use([*self._model_devices, *sampled, *kept])
        self.reserve.cover(used)
        before, self._hooks_run = self._hooks_run, updates.begun - updates.captured
        is_unseen = before == self._hooks_run
        return mark._replace(has_run=devices.Fence.after(used), may_be_replayed=is_unseen)

    def _find_devices(self, mark: StepMark) -> None:
        """Looks at every tensor only when the model is new, or a weight has moved."""
        basis = mark.model, getattr(mark.fingerprints[_WEIGHTS], "layouts", mark)
        if not all(map(operator.is_, basis, self._devices_of)):
            self._devices_of, self._model_devices = basis, mark.model.devices()

    def _kept_state(self, last: dict[str, KeptEntry]) -> dict[str, KeptEntry]:
        kept: dict[str, Any] = {}
        for name, entry in self._run.state.items():
            spare = last.get(name)
            if isinstance(spare, KeptWeights) and spare.refill(entry):
                kept[name] = spare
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
        watched = {_WEIGHTS: mark.model.weight_memory(), "the optimizer's state": moments}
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
                if not fingerprinters[what].matches(values, marked):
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
        return snapshot.resolved()


def _state_values(table: Any) -> list[Any]:
    if not isinstance(table, Mapping):
        return []
    try:
        return [*itertools.chain.from_iterable(map(dict.values, table.values()))]
    except TypeError:
        return [*table.values()]
