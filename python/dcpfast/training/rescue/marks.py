"""Keeps the last completed step, for a rescue after a crash.

What can change at any moment is small, and is copied. The weights, the optimizers' state and other
large tensors stay where they are, and a digest of each tells later whether it is still that step's.
So an update that the host has enqueued, and that a stuck device has not run, does no harm.
With rescues off, only the block's end needs the mark, and torch's version counters serve instead.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from dcpfast._io.garbage import collector_paused
from dcpfast._tensors import devices, kinds
from dcpfast._tensors.digest import Digests, arrays_of_all, digests_of
from dcpfast._tensors.reserve import Reserve
from dcpfast.errors import CheckpointError
from dcpfast.training.rescue import keeping
from dcpfast.training.rescue.keeping import Kept, KeptTree
from dcpfast.training.rescue.step_counts import StepCounts, state_of
from dcpfast.training.rescue.updates import Updates
from dcpfast.training.state import contents, trees, wrapping
from dcpfast.training.state.contents import Item, RunMap, Volatile
from dcpfast.training.state.optimizer_state import settings_now
from dcpfast.training.state.optimizers import name_optimizers
from dcpfast.training.state.usage import Gradients, gradients_of, stamps_of
from dcpfast.training.state.user_state import copied

WEIGHTS, _MOMENTS = "a parameter", "the optimizer's state"
_GRADIENTS = "a gradient that no update had used (call zero_grad() first, if none is to use it)"
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")
Watched = Callable[[], list[Any]]
"""Returns tensors and scalars of the run, as they are now."""
Verified = dict[str, dict[torch.Tensor, int]]
"""The digests of arrays of the run, by the words for them in a message."""


class Evidence:
    """What some tensors and scalars held at one moment. It keeps none of them alive."""

    def __init__(self, values: list[Any]) -> None:
        found, self._others = _apart(values)
        # Hashes, since thousands of lasting tuples would set off the garbage collector.
        self._forms = [*map(_DTYPE, found)], [*map(hash, map(_SHAPE, found))]
        self.digests = Digests(found, are_arrays=True)

    def matched(self, values: list[Any]) -> dict[torch.Tensor, int] | None:
        """Returns the digest of each of the values' arrays, or None unless all are as they were."""
        try:
            found, others = _apart(values)
            # Another thread may point the tensors elsewhere.
            now = Evidence(found := [array.detach() for array in found])
        except CheckpointError:
            # A tensor's memory has been freed.
            return None
        digests = self.digests.values()
        is_same = (now._forms, repr(others)) == (self._forms, repr(self._others))
        if not is_same or now.digests.values() != digests:
            return None
        return dict(zip(found, digests, strict=True))


class Versions:
    """As `Evidence`, but it reads no tensor, and so misses a write through `.data`."""

    def __init__(self, values: list[Any]) -> None:
        found, others = _apart(values)
        self._stamps = stamps_of(dict(enumerate(found))), repr(others)

    def matched(self, values: list[Any]) -> dict[torch.Tensor, int] | None:
        return {} if Versions(values)._stamps == self._stamps else None


def _apart(values: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """Returns the arrays at any depth, and the scalars."""
    if all(issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return arrays_of_all(values)[0], []
    leaves = trees.leaves_of(values)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return arrays_of_all(tensors)[0], [leaf for leaf in leaves if type(leaf) in kinds.SCALARS]


class _LargeGradients:
    """Unused gradients that are too large to copy. It keeps none of them alive."""

    def __init__(self, unused: Gradients, params: list[torch.Tensor]) -> None:
        self._params, self._digests = params, Digests([*unused.values()])
        self._zeros = {number: _blank_like(gradient) for number, gradient in unused.items()}

    def verified(self) -> tuple[Gradients, dict[torch.Tensor, int]]:
        """Returns them as they were, and the digest of each that is one array."""
        live, found, arrays = gradients_of(self._params), {}, {}
        pairs = zip(self._zeros.items(), self._digests.values(), strict=True)
        for (number, zeros), digest in pairs:
            # Zeros are what zero_grad(set_to_none=False) leaves, and they need no copy.
            if digest == 0 and zeros is not None:
                found[number] = zeros
            elif number in live and digests_of([live[number]]) == [digest]:
                found[number] = live[number]
            else:
                raise changed(_GRADIENTS)
            if len(own := arrays_of_all([found[number]])[0]) == 1:
                arrays[own[0]] = digest
        return found, arrays


class Mark:
    """A completed step.

    Attributes:
        has_run: On an accelerator the step has only been enqueued. This follows all of its work.
    """

    def __init__(
        self, step: int, run_map: RunMap, updates: Updates, last: "Mark | None", reads: bool
    ) -> None:
        """It takes digests if it `reads` the tensors."""
        self.step, self._updates, self._begun = step, updates, updates.begun
        self._run, self._model = run, model = run_map.run, run_map.for_a_mark()
        params = run_map.params
        present, unused = updates.gradients.end_step(params)
        live = contents.volatile_of(run, model, present, unused)
        self._buffers = Kept(live.buffers, "the model", math.inf)
        self._extras = {name: KeptTree(tree, name) for name, tree in live.extras.items()}
        self._state = {
            name: KeptTree(tree, f"state[{name!r}]") for name, tree in live.state.items()
        }

        are_large = sum(map(keeping.bytes_of, unused.values())) > keeping.BUDGET
        copies = {} if are_large else {number: kinds.copy_of(unused[number]) for number in unused}
        self._large_gradients = _LargeGradients(unused if are_large and reads else {}, params)
        self._unread = (
            [param for param in params if id(param) in unused] if are_large and not reads else []
        )
        self._before_accumulation: Mark | None = None
        if are_large and last is not None and last._begun == self._begun:
            self._before_accumulation = last._before_accumulation or last

        # A wrapper may make its inner optimizers late.
        optimizers = wrapping.all_optimizers(run.optimizer)
        self._counts = StepCounts(optimizers, values := state_of(optimizers), reads)
        self._watched = self._what_to_watch()
        kind = Evidence if reads else Versions
        now = self._watched | {_MOMENTS: self._counts.others_among(values).copy}
        self._evidence = {what: _evidence_of(kind, find) for what, find in now.items()}
        settings = copied(settings_now(optimizers), "the optimizer's param_groups")
        self._volatile = contents.with_generators(
            Volatile({}, {}, {}, live.own, None, copies, live.have_gradients, settings),
            run_map.devices,
        )
        found = (one.digests for one in self._evidence.values() if isinstance(one, Evidence))
        used = [device for digests in found for device in digests.devices]
        used += (device for kept in self._state.values() for device in kept.devices)
        self.has_run = devices.Fence.after(devices.devices_in_use([*run_map.devices, *used]))

    def _what_to_watch(self) -> dict[str, Watched]:
        buffers = [one for kept in (self._buffers, *self._extras.values()) for one in kept.large]
        watched: dict[str, Watched] = {
            WEIGHTS: self._model.weight_memory,
            _MOMENTS: self._counts.other_state,
            "a buffer that is too large to copy": buffers.copy,
            _GRADIENTS: functools.partial(_gradients_of, self._unread),
        }
        for name, kept in self._state.items():
            watched[f"a tensor in state[{name!r}] that is too large to copy"] = kept.large.copy
        return watched

    def to_rescue(self) -> "Mark":
        """Returns an earlier step, if the next backward changes gradients that have no copy."""
        if self._before_accumulation is not None:
            # It fails if a graph has updated the weights, with no hook.
            with contextlib.suppress(CheckpointError):
                self._before_accumulation.verified()
                return self._before_accumulation
        return self

    def verified(self) -> Verified:
        """Waits for the step's work on its devices, and raises unless the run is still at it."""
        self.has_run.wait_on_host()
        try:
            if self._updates.begun == self._begun or self._counts.are_kept:
                return self._matched()
        except CheckpointError:
            if self._updates.begun == self._begun:
                raise
        if self._updates.unfinished:
            raise CheckpointError("optimizer.step() had not finished, so the weights are torn")
        raise CheckpointError(
            "optimizer.step() had run but Checkpointer.step() had not, or that step could not "
            "be saved, so the weights are a step ahead of the rest"
        )

    def _matched(self) -> Verified:
        found = {}
        for what, evidence in self._evidence.items():
            if isinstance(evidence, Exception):
                raise CheckpointError(f"{what} cannot be shown to be unchanged: {evidence}")
            if (arrays := evidence.matched(self._watched[what]())) is None:
                raise changed(what)
            found[what] = arrays
        found[_MOMENTS] |= self._counts.digests()
        return found | {_GRADIENTS: self._large_gradients.verified()[1]}

    def items(self, rank: int) -> list[Item]:
        """Its large tensors are the live ones, which are the step's only while it is `verified`."""
        self._run.check()
        volatile = self._volatile._replace(
            buffers=self._buffers.leaves(),
            extras={name: kept.tree() for name, kept in self._extras.items()},
            state={name: kept.tree() for name, kept in self._state.items()},
            gradients=self._volatile.gradients
            | self._large_gradients.verified()[0]
            | gradients_of(self._unread),
        )
        optimizers = name_optimizers(self._run.optimizer, self._model)
        items = contents.items_of(self._run, self._model, optimizers, volatile, rank)
        return self._counts.put_into(items)


def changed(what: str) -> CheckpointError:
    return CheckpointError(f"{what} had been changed since Checkpointer.step()")


def _gradients_of(params: list[torch.Tensor]) -> list[Any]:
    return [param.grad for param in params]


def _evidence_of(kind: type[Evidence | Versions], find: Watched) -> Evidence | Versions | Exception:
    """An error is kept for the rescue, since training must go on."""
    try:
        return kind(find())
    except Exception as error:
        return error.with_traceback(None)


def _blank_like(gradient: torch.Tensor) -> torch.Tensor | None:
    """Returns zeros that take no memory."""
    if gradient.layout is not torch.strided:
        return None
    zero = torch.zeros((), dtype=gradient.dtype, device="cpu")
    return kinds.with_leaves(gradient, lambda leaf: zero.to(leaf.dtype).expand(leaf.shape))


class Marker:
    """Attributes:

    mark: It outlasts a `with` block, so that the next one can rescue its step.
    reserve: For the rescue of the present block. It covers the devices of every mark.
        None if there is to be no rescue.
    """

    def __init__(self, run_map: RunMap, updates: Updates, reads: bool) -> None:
        self.run_map, self.updates, self._reads = run_map, updates, reads
        self.mark: Mark | None = None
        self.reserve: Reserve | None = None
        self._earlier: list[Mark] = []

    def mark_at(self, step: int | None) -> Mark | None:
        """Returns the last mark, unless that of this step is one that the host has run ahead of."""
        earlier = self._earlier if self.mark else ()
        return next((mark for mark in earlier if mark.step == step), self.mark)

    def begin_block(self) -> Reserve:
        """A rescue that hangs keeps the old reserve."""
        self.reserve = Reserve()
        marked = () if self.mark is None else self.mark.has_run.streams
        self.reserve.cover([*marked, *devices.devices_in_use(self.run_map.model.devices())])
        return self.reserve

    def end_block(self) -> None:
        self.reserve = None

    @collector_paused()
    def take(self, step: int) -> None:
        """A mark of thousands of entries would set off a full collection at nearly every step."""
        mark = Mark(step, self.run_map, self.updates, self.mark, self._reads)
        if self.reserve is not None:
            self.reserve.cover(mark.has_run.streams)
        marks = [*self._earlier, self.mark, mark] if self.mark else [mark]
        while len(marks) > 1 and marks[1].has_run.is_passed():
            del marks[0]
        self._earlier, self.mark = marks[:-1], mark
