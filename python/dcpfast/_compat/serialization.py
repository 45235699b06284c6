"""The private parts of `torch.serialization`."""

import functools
import io
import os
import types
from typing import Any

import torch
from torch import _weights_only_unpickler

rebuild_subclass: Any = torch._tensor._rebuild_from_type_v2
rebuild_sparse: Any = torch._utils._rebuild_sparse_tensor
rebuild_parameter_with_state: Any = torch._utils._rebuild_parameter_with_state


def rebuilds_a_tensor(callee: object) -> bool:
    is_of_torch = getattr(callee, "__module__", None) in ("torch._tensor", "torch._utils")
    return is_of_torch and getattr(callee, "__name__", "").startswith("_rebuild")


@functools.cache
def torch_globals() -> dict[str, Any]:
    """What `weights_only=True` allows, by name, without the legacy classes of sparse tensors.

    No pickle that torch writes calls those, and they would skip the check of the indices.
    """
    allowed = _weights_only_unpickler._get_allowed_globals()
    return {name: thing for name, thing in allowed.items() if ".sparse." not in name}


def user_globals() -> dict[str, Any]:
    """What `add_safe_globals` has been given, by name, but for the modules that torch blocks."""
    blocked = _weights_only_unpickler._blocklisted_modules
    allowed = _weights_only_unpickler._get_user_allowed_globals()
    return {
        name: thing for name, thing in allowed.items() if name.rpartition(".")[0] not in blocked
    }


def is_weights_only_forced() -> bool:
    return os.getenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def archive_members(record: bytes, names: list[str]) -> list[bytes]:
    with torch.serialization._open_zipfile_reader(io.BytesIO(record)) as archive:
        return [archive.get_record(name) for name in names]


def load_archive(source: io.BytesIO, map_location: Any, unpickler: type) -> Any:
    """Loads a zip with our unpickler.

    `torch.load(pickle_module=...)` would hand a TorchScript archive to `torch.jit.load`.
    """
    module = types.SimpleNamespace(Unpickler=unpickler)
    with torch.serialization._open_zipfile_reader(source) as archive:
        try:
            return torch.serialization._load(archive, map_location, module, encoding="utf-8")
        finally:
            # After an error torch leaves it set, for whatever this thread unpickles next.
            torch.serialization._serialization_tls.map_location = None
