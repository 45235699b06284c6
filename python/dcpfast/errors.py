"""The errors that dcpfast raises besides OSError. All pickle, so they can reach other ranks."""

import errno
import pickle


class CheckpointError(RuntimeError):
    """A save or a load cannot be done correctly. `path` and `key` say where, if that is known."""

    def __init__(self, message: str, path: str | None = None, key: str | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.key = key


class CorruptCheckpoint(CheckpointError):
    """The stored bytes differ from the ones that were saved."""


class IncompleteCheckpoint(CheckpointError):
    """A file, a rank's part or a part of a tensor is missing."""


class CheckpointExists(CheckpointError):
    """The directory holds a checkpoint that this save may not replace."""


class NotSupported(CheckpointError, ValueError):
    """An option, a location or a format that this release cannot handle."""


# Where stock torch raises a particular class of error, ours inherits from that class too.


class _MissingCheckpointFile(IncompleteCheckpoint, FileNotFoundError):
    errno = errno.ENOENT
    filename = property(lambda self: self.path)


class _SizeMismatch(CheckpointError, AssertionError):
    pass


class _RefusedPickle(NotSupported, pickle.UnpicklingError):
    pass


class LossyCastWarning(UserWarning):
    """A tensor was loaded into a dtype that cannot hold every value of the saved one."""


class ResumeWarning(UserWarning):
    """A load succeeded, but the run may not go on exactly as the saved one would have."""
