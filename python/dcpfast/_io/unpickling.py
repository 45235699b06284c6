"""Unpickles the `torch.save` archives of values and of tensors that are not plain."""

import io
import pickle
import re
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast.errors import _RefusedPickle


def unpickled(
    record: bytes, weights_only: bool, path: object, key: str | None = None, *, on_cpu: bool = False
) -> Any:
    """Has torch load an archive that the core has verified."""
    try:
        return torch.load(
            io.BytesIO(record), "cpu" if on_cpu else _own_device, weights_only=weights_only
        )
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise _RefusedPickle(
            f"{path}: {f'key {key!r}' if key else 'it'} holds "
            f"{'a ' + found[1] if found else 'an object'}, which could run code when it is loaded. "
            "If you trust the checkpoint, pass weights_only=False, or allow the class with "
            "torch.serialization.add_safe_globals",
            str(path),
            key,
        ) from error


def _own_device(storage: Any, location: str) -> Any:
    """What was on an accelerator goes to this rank's, whichever one it was saved from."""
    device = None if location == "cpu" else compat.accelerator()
    return storage if device is None else storage.to(device=device)
