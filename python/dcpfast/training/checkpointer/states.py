"""The Checkpointer's state machine. `docs/checkpointer.md` draws it."""

import enum

from dcpfast.errors import CheckpointError


class State(enum.Enum):
    UNRESUMED = enum.auto()
    """The root has checkpoints that the model was not loaded from, or a load has failed."""
    READY = enum.auto()
    """The run is at a completed step."""
    UPDATING = enum.auto()
    """An optimizer has stepped since the last completed step."""
    INTERRUPTED = enum.auto()
    """An exception has left the block, at any point of a step."""
    STOPPING = enum.auto()
    """The ranks have agreed to stop at this step, and are saving it."""
    CLOSED = enum.auto()


class Event(enum.Enum):
    LOAD = enum.auto()
    LOADED = enum.auto()
    UPDATE = enum.auto()
    STEP = enum.auto()
    EXCEPTION = enum.auto()
    STOP = enum.auto()
    STOPPED = enum.auto()
    CLOSE = enum.auto()


_RESUMED = (State.READY, State.UPDATING, State.INTERRUPTED)

TRANSITIONS: dict[Event, tuple[tuple[State, ...], State]] = {
    Event.LOAD: (_RESUMED, State.UNRESUMED),
    Event.LOADED: ((State.UNRESUMED,), State.READY),
    Event.UPDATE: ((State.READY,), State.UPDATING),
    Event.STEP: (_RESUMED, State.READY),
    Event.EXCEPTION: ((State.READY, State.UPDATING), State.INTERRUPTED),
    Event.STOP: ((State.READY,), State.STOPPING),
    Event.STOPPED: ((State.STOPPING,), State.READY),
    Event.CLOSE: ((*_RESUMED, State.UNRESUMED), State.CLOSED),
}
"""The states in which each event counts, and the state that it leads to. Any other stays."""

_REFUSALS: dict[State, tuple[tuple[str, ...], str]] = {
    State.UNRESUMED: (
        ("step", "save"),
        "{root} has not been resumed, so a save could replace its checkpoints with worse. Call "
        "resume() first, or use another root",
    ),
    State.UPDATING: (
        ("save",),
        "Checkpointer.save was called in the middle of a training step: the optimizer has stepped "
        "since the last Checkpointer.step(). Call that first",
    ),
    State.INTERRUPTED: (
        ("save",),
        "Checkpointer.save was called after the `with` block was left in the middle of a training "
        "step, so there is no completed step to save. The rescue takes care of that. To stop "
        "early, save inside the block",
    ),
    State.CLOSED: (
        ("resume", "step", "save", "enter"),
        "the Checkpointer of {root} has been closed. Make a new one",
    ),
}


class StateMachine:
    """Attributes:

    has_trained: Whether the weights may have moved since they were built or loaded.
    """

    def __init__(self, root: str, has_checkpoints: bool) -> None:
        self._root = root
        self.state = State.UNRESUMED if has_checkpoints else State.READY
        self.has_trained = False

    def fire(self, event: Event) -> None:
        sources, target = TRANSITIONS[event]
        if self.state in sources:
            self.state = target
        if event is Event.LOADED:
            self.has_trained = False
        elif event is Event.UPDATE or event is Event.EXCEPTION:
            self.has_trained = True

    def check(self, call: str) -> None:
        """Raises if the state does not allow the Checkpointer's method of that name."""
        if self.state is not State.READY:
            refused, message = _REFUSALS.get(self.state, ((), ""))
            if call in refused:
                raise CheckpointError(message.format(root=self._root), self._root)
