"""Unpickles the `torch.save` archives of values and of tensors that are not plain.

`policy` says what a pickle may do, from the rules for `stdlib`, `classes`, `ndarrays` and
`tensors`. `unpickler` holds a load to the policy, and `probe` asks it about a live value.
"""

import io
import pickle
import re
from typing import Any

import torch

from dcpfast._compat import accelerator, serialization
from dcpfast._pickles.calls import Invalid, Refused
from dcpfast._pickles.probe import refused_name
from dcpfast._pickles.unpickler import Unpickler
from dcpfast.errors import CheckpointError, _RefusedPickle

__all__ = ["refused_name", "unpickled", "unpickled_chunk"]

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


def _refused_in(error: BaseException | None) -> str:
    if isinstance(error, Refused):
        return f"a {error.name}"
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return f"a {found[1]}" if found else "an object"


class _OwnDevice(dict[Any, str]):
    """What was on an accelerator goes to this rank's, whichever one it was saved from.

    It is a dict because torch cannot rebuild a wrapper subclass under a function.
    """

    def get(self, location: object, default: object = None) -> str:
        if str(location) in ("cpu", "meta"):
            return str(location)
        return str(accelerator() or "cpu")
