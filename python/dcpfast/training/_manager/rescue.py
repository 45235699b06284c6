"""Tracks the last completed step, and after a crash writes it from this rank's shards alone.

Weights and optimizer state change only in an optimizer's step, so they need no copy. All else that
a checkpoint has can move on at any time, and is copied whenever a step is marked as completed.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dcpfast import _native
from dcpfast._compat import training as compat
from dcpfast._io.options import WriterOptions
from dcpfast.errors import CheckpointError
from dcpfast.training._manager.updates import OptimizerSteps
from dcpfast.training._ranks import Ranks
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._save.writing import Destination, save_alone
from dcpfast.training._state import schema, trees
from dcpfast.training._state.model.mapping import Model
from dcpfast.training._state.optimizers import Settings, name_optimizers, settings_now
from dcpfast.training._state.run import Run
from dcpfast.training._state.trees import Tree
from dcpfast.training._state.user_state import copied

_KIND = operator.attrgetter("__class__", "shape", "dtype")


class _Buffers(NamedTuple):
    """Copies of a model's buffers, in their order."""

    tensors: list[torch.Tensor]
    kinds: list[Any]
    are_plain: bool

    @classmethod
    def of(cls, model: Model, spare: "_Buffers | None") -> "_Buffers":
        live = model.live_buffers()
        kinds = [*map(_KIND, live)]
        if spare is None or spare.kinds != kinds or not spare.are_plain:
            return cls(copied(live, "a buffer"), kinds, {*map(type, live)} == {torch.Tensor})
        compat.copy_all(spare.tensors, live)
        return spare


class StepMark(NamedTuple):
    """A completed step."""

    step: int
    updates: int
    """How many optimizer steps had begun."""
    model: Model
    versions: int
    buffers: _Buffers
    derived: dict[str, torch.Tensor]
    extras: dict[str, Tree]
    settings: dict[int, list[Settings]]
    state: dict[str, Tree]
    own: dict[str, Any]
    event: Any
    """On an accelerator, where the step has only been enqueued, what follows all of its work."""


def _take_mark(run: Run, updates: OptimizerSteps, step: int, spare: _Buffers | None) -> StepMark:
    if not updates.model.is_current():
        updates.model, _ = run.mapped()
    model = updates.model
    device = compat.accelerator()
    return StepMark(
        step,
        updates.begun,
        model,
        model.versions(),
        _Buffers.of(model, spare),
        copied(model.derived, "the model's state dict"),
        {name: _copy_of(trees.split(extra), name) for name, extra in model.extras.items()},
        copied(settings_now(run.optimizer), "the optimizer's param_groups"),
        {name: _copy_of(tree, f"state[{name!r}]") for name, tree in run.take_state().items()},
        run.take_own(),
        None if device is None else torch.accelerator.current_stream(device).record_event(),
    )


def _copy_of(tree: Tree, what: str) -> Tree:
    return Tree(copied(tree.leaves, what), tree.layout)


class RescueSettings(NamedTuple):
    """What is settled when a `with` block is entered, while collectives still work."""

    catalog: _native.Catalog
    writer_options: WriterOptions
    rescue_id: str
    has_stages: bool
    rescues: bool
    committed: Callable[[], int]
    """The last step that needs no rescue."""


class Rescue:
    """This rank's side of the rescues of one `with` block. Any thread may write."""

    def __init__(
        self, settings: RescueSettings, run: Run, ranks: Ranks, updates: OptimizerSteps
    ) -> None:
        self._settings, self._run, self._ranks, self._updates = settings, run, ranks, updates
        self.is_on = settings.rescues
        self._device = compat.accelerator()
        self._writing = threading.Lock()
        self._refusals: dict[int, str | None] = {}
        self.mark: StepMark | None = None
        self.is_abandoned = False
        """Once set, the shards are no longer watched, so nothing may be committed."""

    def _entry(self, step: int) -> _native.CatalogEntry:
        return _native.CatalogEntry.of_rescue(step, self._settings.rescue_id)

    def location(self, step: int) -> _native.Location:
        return self._settings.catalog.location(self._entry(step))

    def committed_parts(self, step: int) -> int:
        return self._settings.catalog.committed_parts(self._entry(step))

    def take_mark(self, step: int) -> None:
        """Reuses the last mark's buffers, unless a rescue is writing them."""
        if not self._writing.acquire(blocking=False):
            self.mark = _take_mark(self._run, self._updates, step, None)
            return
        try:
            last, self.mark = self.mark, None
            self.mark = _take_mark(self._run, self._updates, step, last.buffers if last else None)
        finally:
            self._writing.release()

    def write(self, needed_step: int | None = None) -> tuple[int, str | None] | None:
        """Writes the marked step. Returns it, with the reason if it could not be written.

        Returns None if no step has been completed since the last checkpoint.
        """
        with self._writing, self._updates.gate:
            if (mark := self.mark) is None or mark.step <= self._settings.committed():
                return None
            if mark.step not in self._refusals:
                self._refusals[mark.step] = self._attempt(mark, needed_step)
            return mark.step, self._refusals[mark.step]

    def _attempt(self, mark: StepMark, needed_step: int | None) -> str | None:
        settings = self._settings
        try:
            if needed_step not in (None, mark.step):
                raise CheckpointError(f"it had {mark.step} steps, and the failed one {needed_step}")
            if Ranks().size != self._ranks.size:
                raise CheckpointError("the process group was destroyed inside the `with` block")
            self._check(mark)
            if self._device is not None and mark.event is not None:
                # The training stream may be stuck behind a collective.
                mark.event.synchronize()
                compat.use_new_stream(self._device)
            save_alone(
                Destination(self.location(mark.step), settings.writer_options),
                self._snapshot(mark),
                self._ranks,
                settings.has_stages,
                save_id=f"{settings.rescue_id}/{mark.step}",
                check=lambda: self._check(mark),
            )
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else repr(error)
            try:
                settings.catalog.record_refusal(self._entry(mark.step), self._ranks.rank, reason)
            except OSError as failure:
                reason += f" (and that could not be recorded: {failure})"
            return reason
        return None

    def _check(self, mark: StepMark) -> None:
        """Runs before the first byte is read and after the last, since training may go on."""
        if self._updates.begun != mark.updates and self._updates.unfinished:
            raise CheckpointError("optimizer.step() had not finished, so the weights are torn")
        if self._updates.begun != mark.updates:
            raise CheckpointError(
                "optimizer.step() had run but Checkpointer.step() had not, so the weights are a "
                "step ahead of the rest"
            )
        if mark.model.versions() != mark.versions:
            raise CheckpointError("a parameter had been changed since Checkpointer.step()")
        if self.is_abandoned or self.mark is None:
            raise CheckpointError("the rescue missed its deadline")

    def _snapshot(self, mark: StepMark) -> Snapshot:
        optimizers = name_optimizers(self._run.optimizer, mark.model)
        buffers = dict(zip(mark.model.buffers, mark.buffers.tensors, strict=True))
        tensors = mark.model.weight_views() | buffers | mark.derived
        snapshot = Snapshot.of_weights(self._run, mark.model, tensors, optimizers, mark.settings)
        snapshot.varying |= {(schema.MODEL, name): tree for name, tree in mark.extras.items()}
        snapshot.state, snapshot.own, snapshot.step = mark.state, mark.own, mark.step
        return snapshot
