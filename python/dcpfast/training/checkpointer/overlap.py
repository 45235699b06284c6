"""Lets a snapshot's weights and optimizer state be copied during the next forward and backward.

Nothing but an optimizer's step is expected to change them, so only that waits for the copy, and it
waits on the device. Anything else that writes to them tears the snapshot, which is then refused.
"""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dcpfast import _names
from dcpfast._tensors import devices
from dcpfast._tensors.staging.late import LateCopies
from dcpfast.errors import CheckpointError
from dcpfast.training.state import wrapping
from dcpfast.training.state.run import Run

# One hook serves all. A finalizer cannot remove one, since it may run while torch calls the hooks.
_open: "weakref.WeakSet[Overlap]" = weakref.WeakSet()
_hooks: list[Any] = []


class Overlap:
    """Makes optimizers wait for the last snapshot's late copies, inside a `with` block or not.

    Attributes:
        is_safe: Whether the next update is likely to run a hook. A graph's replay would not wait.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.late: LateCopies | None = None
        self._is_updating = self.is_safe = False
        _open.add(self)
        if not _hooks:
            # A compiled step would run the hook only when it is traced.
            _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_update)))

    def end_step(self, uses_graphs: bool) -> None:
        self.is_safe, self._is_updating = self._is_updating and not uses_graphs, False

    def before_update(self, optimizer: Any) -> None:
        if self.late is not None:
            self.late.enqueued().hold_back_current_streams()
        if not self._is_updating:
            self._is_updating = optimizer in wrapping.all_optimizers(self._run.optimizer)

    def close(self) -> None:
        self.late = None
        _open.discard(self)
        if _hooks and not _open:
            _hooks.pop().remove()


def _before_update(optimizer: Any, *_: Any) -> None:
    # A capture cannot wait for work outside it.
    if _open and not devices.is_capturing():
        for overlap in [*_open]:
            overlap.before_update(optimizer)


def check_whole(late: LateCopies, keys: list[str]) -> None:
    """`keys` has that of each array of the snapshot."""
    if torn := dict.fromkeys(keys[number] for number in late.torn()):
        raise CheckpointError(
            f"nothing was saved: {_names.listed(torn, 3)} changed while the snapshot was being "
            "copied. With overlap=True, only optimizer.step() may change the weights and the "
            "optimizer's state after a save has begun. Pass overlap=False, or call wait() "
            "before changing them"
        )
