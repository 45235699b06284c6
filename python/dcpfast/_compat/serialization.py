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
rebuilds_from_data: tuple[Any, ...] = (rebuild_sparse, torch._utils._rebuild_qtensor)
"""These fail on the meta device."""


@functools.cache
def torch_globals() -> dict[str, Any]:
    """What `weights_only=True` allows, by name, without the legacy classes of sparse tensors.

    No pickle that torch writes calls those, and they would skip the check of the indices.
    """
    allowed = _weights_only_unpickler._get_allowed_globals()
    return {name: it for name, it in allowed.items() if ".sparse." not in name}


def user_globals() -> dict[str, Any]:
    """What `add_safe_globals` has been given, by name, but for the modules that torch blocks."""
    blocked = _weights_only_unpickler._blocklisted_modules
    allowed = _weights_only_unpickler._get_user_allowed_globals()
    return {name: it for name, it in allowed.items() if name.rpartition(".")[0] not in blocked}


def is_weights_only_forced() -> bool:
    return os.getenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def _meta_storage(size: int, dtype: torch.dtype) -> torch.TypedStorage:
    untyped = torch.UntypedStorage(size, device="meta")
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def meta_storage_like(storage: Any) -> torch.TypedStorage:
    """What a load gives for a storage, with no data."""
    if isinstance(storage, torch.TypedStorage):
        return _meta_storage(storage._untyped_storage.nbytes(), storage.dtype)
    return _meta_storage(storage.nbytes(), torch.uint8)


def meta_storage_for_id(saved_id: tuple[Any, ...]) -> torch.TypedStorage:
    """The same, for the persistent id that `torch.save` gave a storage."""
    _, kind, _, _, count = saved_id
    dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
    return _meta_storage(count * dtype.itemsize, dtype)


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
