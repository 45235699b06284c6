"""Verifies the tensors of a `torch.save` file that torch has mapped. torch ignores the CRCs."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from dcpfast import _compat, _native
from dcpfast._tensors import kinds
from dcpfast.training._state.digests import crc_of


class MappedStorages:
    def __init__(self, file: _native.TorchFile) -> None:
        self._file, self._listed = file, set(file.checksums or ())
        self._is_verified = file.checksums is None
        self._seen: set[int] = set()

    def verify(self, values: Iterable[Any]) -> None:
        """Raises if the bytes of a tensor in these values are not those that were saved."""
        if self._is_verified:
            return
        finder = _StorageFinder()
        finder.dump(list(values))
        for storage in finder.storages:
            if not storage.nbytes() or storage.data_ptr() in self._seen:
                continue
            content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if (storage.nbytes(), crc_of(content)) not in self._listed:
                # It is damaged, or a class computed it from tensors that we cannot name.
                rows = list(range(len(self._file.checksums or ())))
                _native.Reader(self._file.tensors, rows, True).finish()
                self._is_verified = True
                return
            self._seen.add(storage.data_ptr())


class _StorageFinder(pickle.Pickler):
    """Pickling is the one way to reach the tensors inside any object."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.storages: list[torch.UntypedStorage] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and kinds.is_array(value):
            if not value.is_meta:
                self.storages.append(value.untyped_storage())
        elif isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            self.storages.append(_compat.untyped(value))
        else:
            return None
        return 0
