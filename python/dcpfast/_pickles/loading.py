"""Loads a record, and says why if it is refused."""

import io
import pickle
import re
from typing import Any

import torch

from dcpfast._compat import accelerator, serialization
from dcpfast._pickles.calls import Invalid, Refused
from dcpfast._pickles.unpickler import Unpickler
from dcpfast.errors import CheckpointError, _RefusedPickle

_ZIP = b"PK\x03\x04"


def unpickled(
    archive: bytes,
    weights_only: bool,
    path: object,
    key: str | None = None,
    *,
    on_cpu: bool = False,
) -> Any:
    """Loads a record that the core has verified."""
    devices: Any = "cpu" if on_cpu else _OwnDevice()
    subject = f"{path}: {f'key {key!r}' if key else 'it'}"
    source, is_zip = io.BytesIO(archive), archive.startswith(_ZIP)
    try:
        if weights_only and is_zip and not serialization.is_weights_only_forced():
            return serialization.load_archive(source, devices, Unpickler)
        return torch.load(source, devices, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise _RefusedPickle(
            f"{subject} holds {_refused_in(error)}, which could run code when it is loaded. If "
            "you trust the checkpoint, pass weights_only=False, or allow the class "
            "with torch.serialization.add_safe_globals",
            str(path),
            key,
        ) from error
    except Invalid as error:
        raise CheckpointError(f"{subject} holds {error}", str(path), key) from error


def unpickled_chunk(record: bytes, weights_only: bool, path: object, key: str) -> Any:
    """Loads a tensor's record. A library usually allows its own subclasses when it is imported."""
    try:
        return unpickled(record, weights_only, path, key, on_cpu=True)
    except _RefusedPickle as error:
        raise _RefusedPickle(
            f"{path}: key {key!r}: torch cannot load its record, which holds "
            f"{_refused_in(error.__cause__)}. If you trust the class, import its library before "
            "the load, or allow it with torch.serialization.add_safe_globals",
            str(path),
            key,
        ) from error.__cause__


def name_refused_by(error: BaseException | None) -> str | None:
    """The dotted name that our unpickler, or torch's, would not load."""
    if isinstance(error, Refused):
        return error.name
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return found and found[1]


def _refused_in(error: BaseException | None) -> str:
    name = name_refused_by(error)
    return f"a {name}" if name else "an object"


class _OwnDevice(dict[Any, str]):
    """What was on an accelerator goes to this rank's, whichever one it was saved from.

    It is a dict because torch cannot rebuild a wrapper subclass under a function.
    """

    def get(self, location: object, default: object = None) -> str:
        if str(location) in ("cpu", "meta"):
            return str(location)
        return str(accelerator() or "cpu")
