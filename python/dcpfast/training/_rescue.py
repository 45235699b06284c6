"""Keeps the last completed step within reach, and writes it from this rank's shards alone.

Weights and optimizer state change only in an optimizer's step, so they need no copy. All else that
a checkpoint has can move on at any time, and is copied whenever a step is marked as completed.
"""

import operator
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._compat import training as compat
from ..errors import CheckpointError
from . import _catalog, _keys, _optimizers, _trees, _writing
from ._entries import copied
from ._model import Model
from ._ranks import Ranks
from ._snapshot import Run, Snapshot
from ._trees import Tree
from ._updates import Updates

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


class Mark(NamedTuple):
    """A completed step."""

    step: int
    updates: int
    """How many optimizer steps had begun."""
    model: Model
    versions: int
    buffers: _Buffers
    derived: dict[str, torch.Tensor]
    extras: dict[str, Tree]
    settings: list[list[dict[str, Any]]]
    state: dict[str, Tree]
    own: dict[str, Any]
    event: Any
    """On an accelerator, where the step has only been enqueued, what follows all of its work."""


def _take_mark(run: Run, updates: Updates, step: int, spare: _Buffers | None) -> Mark:
    if not updates.model.is_current():
        updates.model = Model(run.model)
    model = updates.model
    settings = [
        [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        for optimizer in _optimizers.given(run.optimizer)
    ]
    device = compat.accelerator()
    return Mark(
        step,
        updates.begun,
        model,
        model.versions(),
        _Buffers.of(model, spare),
        copied(model.derived, "the model's state dict"),
        {name: _copy_of(_trees.split(extra), name) for name, extra in model.extras.items()},
        copied(settings, "the optimizer's param_groups"),
        {name: _copy_of(tree, f"state[{name!r}]") for name, tree in run.take_state().items()},
        run.take_own(),
        None if device is None else torch.accelerator.current_stream(device).record_event(),
    )


def _copy_of(tree: Tree, what: str) -> Tree:
    return Tree(copied(tree.leaves, what), tree.layout)


class Block(NamedTuple):
    """What is settled when a `with` block is entered, while collectives still work."""

    root: Path
    token: str
    has_stages: bool
    rescues: bool
    committed: Callable[[], int]
    """The last step that needs no rescue."""


class Rescue:
    """This rank's side of the rescues of one `with` block. Any thread may write."""

    def __init__(self, block: Block, run: Run, ranks: Ranks, updates: Updates) -> None:
        self._block, self._run, self._ranks, self._updates = block, run, ranks, updates
        self.is_on = block.rescues
        self._device = compat.accelerator()
        self._writing = threading.Lock()
        self._refusals: dict[int, str | None] = {}
        self.mark: Mark | None = None
        self.is_abandoned = False
        """Once set, the shards are no longer watched, so nothing may be committed."""

    def path(self, step: int) -> Path:
        return _catalog.rescue_path(self._block.root, step, self._block.token)

    def take_mark(self, step: int) -> None:
        """Over the last one's memory, unless that is being written."""
        if not self._writing.acquire(blocking=False):
            self.mark = _take_mark(self._run, self._updates, step, None)
            return
        try:
            last, self.mark = self.mark, None
            self.mark = _take_mark(self._run, self._updates, step, last.buffers if last else None)
        finally:
            self._writing.release()

    def write(self, needed_step: int | None = None) -> tuple[int, str | None] | None:
        """The step that was marked last, and why it was not written, if it was not.

        None if no step has been completed since the last checkpoint.
        """
        with self._writing, self._updates.gate:
            if (mark := self.mark) is None or mark.step <= self._block.committed():
                return None
            if mark.step not in self._refusals:
                self._refusals[mark.step] = self._attempt(mark, needed_step)
            return mark.step, self._refusals[mark.step]

    def _attempt(self, mark: Mark, needed_step: int | None) -> str | None:
        path, rank = self.path(mark.step), self._ranks.rank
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
            save_id = f"{self._block.token}/{mark.step}"
            snapshot, stages = self._snapshot(mark), self._block.has_stages
            _writing.alone(path, snapshot, self._ranks, stages, save_id, lambda: self._check(mark))
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else repr(error)
            try:
                _catalog.record_refusal(path, rank, reason)
            except OSError as failure:
                reason += f" (and that could not be recorded: {failure})"
            return reason
        return None

    def _check(self, mark: Mark) -> None:
        """Before the first byte is read and after the last, since training may still be running."""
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

    def _snapshot(self, mark: Mark) -> Snapshot:
        optimizers = _optimizers.named(self._run.optimizer, mark.model)
        buffers = dict(zip(mark.model.buffers, mark.buffers.tensors, strict=True))
        tensors = mark.model.weight_views() | buffers | mark.derived
        snapshot = Snapshot.of_weights(mark.model, tensors, optimizers)
        snapshot.varying |= {(_keys.MODEL, name): tree for name, tree in mark.extras.items()}
        # A group that was added after the mark is left out.
        snapshot.groups = [
            settings | {"params": [parameter.names[0] for parameter in group]}
            for optimizer, marked in zip(optimizers, mark.settings, strict=True)
            for group, settings in zip(optimizer.groups, marked, strict=False)
        ]
        snapshot.state, snapshot.own, snapshot.step = mark.state, mark.own, mark.step
        return snapshot
