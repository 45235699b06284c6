"""The copies of a snapshot that run on side streams, and the check that none of them is torn."""

import threading
from collections.abc import Callable

import torch

from dcpfast._tensors import devices
from dcpfast._tensors.devices import Fence
from dcpfast._tensors.digest import Digests, digests_of
from dcpfast._tensors.pinning import Arena

STREAM = "save"
"""The purpose of the streams on which a save works beside training."""
_Arrays = dict[int, torch.Tensor]


class LateCopies:
    """Takes the sources' digests on the current streams, and compares them with the copies'."""

    def __init__(
        self, sources: _Arrays, twins: _Arrays, copy: Callable[[_Arrays], None], arena: Arena
    ) -> None:
        # The sources also keep their memory from being handed to other work during the copy.
        self._unfinished: tuple[_Arrays, _Arrays, Callable[[_Arrays], None], Arena] | None
        self._unfinished = sources, twins, copy, arena
        self._lock = threading.Lock()
        self._copied: Fence | None = None
        self._before = Digests([*sources.values()])
        self._step_has_run = Fence.after(self._before.devices)
        self._streams = devices.own_streams(self._step_has_run.streams, STREAM)

    def enqueued(self) -> Fence:
        """Enqueues the copies, unless another thread has. Returns the fence that follows them.

        It is best left to the save's thread, since a stream takes only about 1,000 without waiting.
        """
        with self._lock:
            if self._copied is None:
                assert self._unfinished is not None
                sources, _, copy, arena = self._unfinished
                with devices.using(self._streams), torch.no_grad():
                    self._step_has_run.hold_back_current_streams()
                    try:
                        copy(sources)
                    finally:
                        self._copied = Fence(self._streams)
                        arena.uses.append(self._copied)
            return self._copied

    def torn(self) -> list[int]:
        """Waits for the copies. Returns the numbers of the arrays that changed before theirs."""
        assert self._unfinished is not None
        twins = self._unfinished[1]
        try:
            self.enqueued().wait_on_host()
        finally:
            self._unfinished = None
        digests = zip(twins, self._before.values(), digests_of([*twins.values()]), strict=True)
        return sorted(number for number, before, landed in digests if before != landed)
