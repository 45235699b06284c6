"""Tracks the last completed step, for a rescue after a crash.

Weights, optimizer state and other large tensors are fingerprinted. All else that a checkpoint has
can move on at any time, and is small, so it is copied.
"""

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dcpfast._compat import training as compat
from dcpfast._tensors import kinds
from dcpfast.errors import CheckpointError
from dcpfast.training._manager.block.fingerprints import Fingerprint, Fingerprinter
from dcpfast.training._manager.block.updates import OptimizerSteps
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._state import schema, trees, wrapping
from dcpfast.training._state.model.mapping import Model
from dcpfast.training._state.optimizers import Settings, name_optimizers, settings_now
from dcpfast.training._state.run import Run
from dcpfast.training._state.trees import Tree
from dcpfast.training._state.user_state import copied

LARGE = 1 << 20
"""A tensor of more bytes than this, on one rank, is not copied."""
_ENTRY_BUDGET = 16 << 20
"""An entry whose smaller tensors add up to more has only its scalars copied."""
_KIND = operator.attrgetter("__class__", "shape", "dtype")


def _local_bytes(tensor: torch.Tensor) -> int:
    if type(tensor) in kinds.PLAIN_TYPES:
        return tensor.numel() * tensor.itemsize
    return sum(leaf.numel() * leaf.itemsize for leaf in kinds.leaves(tensor))


class _Buffers:
    """Copies of a model's small buffers. Their memory is used again at the next step."""

    def __init__(self, live: list[torch.Tensor]) -> None:
        self._kinds = [*map(_KIND, live)]
        self._is_small = [_local_bytes(buffer) <= LARGE for buffer in live]
        self._is_large = [not it for it in self._is_small]
        self._copies = copied([*itertools.compress(live, self._is_small)], "a buffer")
        self._are_plain = {*map(type, self._copies)} == {torch.Tensor}
        self.large = [*itertools.compress(live, self._is_large)]

    def refilled(self, live: list[torch.Tensor]) -> "_Buffers":
        if not self._are_plain or self._kinds != [*map(_KIND, live)]:
            return _Buffers(live)
        compat.copy_all(self._copies, [*itertools.compress(live, self._is_small)])
        self.large = [*itertools.compress(live, self._is_large)]
        return self

    def in_order(self) -> list[torch.Tensor]:
        small, large = iter(self._copies), iter(self.large)
        return [next(small if is_small else large) for is_small in self._is_small]


class StepMark(NamedTuple):
    """A completed step."""

    step: int
    updates: int
    """How many optimizer steps had begun."""
    model: Model
    buffers: _Buffers
    derived: dict[str, torch.Tensor]
    extras: dict[str, Tree]
    settings: dict[int, list[Settings]]
    state: dict[str, Tree]
    own: dict[str, Any]
    uncopied: dict[str, list[torch.Tensor]]
    """The live tensors among all these, by the words for them in a message."""
    fingerprints: dict[str, Fingerprint | Exception]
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
        """Reuses the last mark's buffers, unless a rescue is writing them."""
        gate = self._updates.gate
        if not gate.acquire(blocking=False):
            self.mark = self._taken(step, None)
            return
        try:
            spare, self.mark = self.mark and self.mark.buffers, None
            self.mark = self._taken(step, spare)
        finally:
            gate.release()

    def _taken(self, step: int, spare: _Buffers | None) -> StepMark:
        run, updates = self._run, self._updates
        if not updates.model.is_current():
            updates.model, _ = run.mapped()
        model, uncopied = updates.model, {}
        live = model.live_buffers()
        buffers = _Buffers(live) if spare is None else spare.refilled(live)
        if buffers.large:
            uncopied["a buffer of more than 1 MiB"] = buffers.large

        def kept(tree: Tree, what: str) -> Tree:
            leaves, large = _copied_if_small(tree.leaves, what)
            if large:
                uncopied[f"a tensor in {what} that is too large to copy"] = large
            return Tree(leaves, tree.layout)

        derived = kept(Tree(model.derived, ()), "the model's state dict").leaves  # type: ignore[arg-type]
        extras = {name: kept(trees.split(it), name) for name, it in model.extras.items()}
        settings = copied(settings_now(run.optimizer), "the optimizer's param_groups")
        state = {name: kept(tree, f"state[{name!r}]") for name, tree in run.take_state().items()}
        own = run.take_own()
        fingerprints: dict[str, Fingerprint | Exception] = {}
        for what, values in self._watched(model, uncopied).items():
            try:
                fingerprints[what] = self._fingerprinters[what].take(values)
            except Exception as error:
                fingerprints[what] = error.with_traceback(None)
        device = compat.accelerator()
        event = None if device is None else torch.accelerator.current_stream(device).record_event()
        copies = buffers, derived, extras, settings, state, own
        return StepMark(step, updates.begun, model, *copies, uncopied, fingerprints, event)  # type: ignore[arg-type]

    def _watched(self, model: Model, uncopied: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        moments: list[Any] = []
        for outermost in wrapping.list_optimizers(self._run.optimizer):
            within = wrapping.all_within(outermost)
            for optimizer in within:
                moments += _state_values(getattr(optimizer, "state", None))
                if len(within) > 1 and wrapping.inner_optimizers(optimizer):
                    moments += wrapping.numbers_of(optimizer).values()
        return {"a parameter": model.weight_memory(), "the optimizer's state": moments, **uncopied}

    def verifier(self, mark: StepMark) -> Callable[[], None]:
        """Returns a function that raises unless the live tensors are still those of `mark`."""
        fingerprinters: dict[str, Fingerprinter] = collections.defaultdict(Fingerprinter)

        def verify() -> None:
            if self._updates.begun != mark.updates and self._updates.unfinished:
                raise CheckpointError("optimizer.step() had not finished, so the weights are torn")
            if self._updates.begun != mark.updates:
                raise CheckpointError(
                    "optimizer.step() had run but Checkpointer.step() had not, or that step left "
                    "gradients to accumulate, so the weights are a step ahead of the rest"
                )
            for what, values in self._watched(mark.model, mark.uncopied).items():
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
        tensors = model.weight_views() | buffers | mark.derived
        snapshot = Snapshot.of_weights(run, model, tensors, optimizers, mark.settings)
        snapshot.varying |= {(schema.MODEL, name): tree for name, tree in mark.extras.items()}
        snapshot.state, snapshot.own, snapshot.step = mark.state, mark.own, mark.step
        return snapshot


def _state_values(table: Any) -> list[Any]:
    if not isinstance(table, Mapping):
        return []
    try:
        return [*itertools.chain.from_iterable(map(dict.values, table.values()))]
    except TypeError:
        return [*table.values()]


def _copied_if_small(leaves: dict[Any, Any], what: str) -> tuple[dict[Any, Any], list[Any]]:
    """Also returns the tensors that were not copied."""
    sizes = (_local_bytes(it) for it in leaves.values() if isinstance(it, torch.Tensor))
    is_bulky = sum(size for size in sizes if size <= LARGE) > _ENTRY_BUDGET
    large = []

    def kept(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.dim() if is_bulky else _local_bytes(tensor) > LARGE):
            return kinds.copy_of(tensor)
        large.append(tensor)
        return tensor

    return copied(leaves, what, kept), large
