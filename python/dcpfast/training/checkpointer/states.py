"""Where in its life a Checkpointer is, and which calls it refuses there."""

import enum

from dcpfast.errors import CheckpointError


class State(enum.Enum):
    """Each value has the methods that the state refuses, and the reason."""

    READY = (), ""
    UNRESUMED = (
        ("step", "save"),
        "{root} has not been resumed, so a save could replace its checkpoints with worse. Call "
        "resume() first, or use another root",
    )
    UPDATING = (
        ("save",),
        "Checkpointer.save was called in the middle of a training step: the optimizer has stepped "
        "since the last Checkpointer.step(). Call that first",
    )
    INTERRUPTED = (
        ("save",),
        "Checkpointer.save was called after the `with` block was left in the middle of a training "
        "step, so there is no completed step to save. The rescue takes care of that. To stop "
        "early, save inside the block",
    )
    CLOSED = (
        ("resume", "step", "save", "enter"),
        "the Checkpointer of {root} has been closed. Make a new one",
    )


class StateMachine:
    """Attributes:

    has_trained: Whether the weights may have moved since they were built or loaded.
    """

    def __init__(self, root: str, has_checkpoints: bool) -> None:
        self._root = root
        self.state = State.UNRESUMED if has_checkpoints else State.READY
        self.has_trained = False

    def note_update(self) -> None:
        self.has_trained = True
        if self.state is State.READY:
            self.state = State.UPDATING

    def note_exception(self) -> None:
        self.has_trained = True
        if self.state is not State.UNRESUMED:
            self.state = State.INTERRUPTED

    def check(self, method: str) -> None:
        """Raises if the state does not allow the Checkpointer's method of that name."""
        if self.state is not State.READY and method in self.state.value[0]:
            raise CheckpointError(self.state.value[1].format(root=self._root), self._root)
