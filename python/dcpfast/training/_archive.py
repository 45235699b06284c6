"""Maps a `torch.save` file, and checks the CRCs that `torch.load` ignores."""

import io
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .._compat import training as compat
from ..errors import CorruptCheckpoint, NotSupported
from . import _digests
from ._saved import refusal

_PIECE = 1 << 20
_THREADS = 4


class Archive:
    """Attributes:

    state: What the file holds. No tensor of it may be used before `verify` has seen it.
    fingerprint: Equal for copies of one file.
    lacks_checksums: Whether it was saved with `set_crc32_options(False)`.
    """

    def __init__(self, path: Path, weights_only: bool) -> None:
        self._path = path
        try:
            self._zip = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise CorruptCheckpoint(
                f"{path}: it is not a whole torch.save file. If it is in the format of torch 1.5 "
                "or earlier, load it with torch.load and save it again",
                str(path),
            ) from error
        members = sorted(self._zip.infolist(), key=lambda member: member.header_offset)
        members = [member for member in members if member.file_size]
        self.lacks_checksums = not any(member.CRC for member in members)
        self.fingerprint = _digests.of([member.CRC for member in members])
        self._check(member for member in members if not _is_storage(member))
        stored = list(filter(_is_storage, members))
        if any(member.compress_type != zipfile.ZIP_STORED for member in stored):
            raise self._unmappable("it has been compressed")

        self.state, storages = self._mapped(weights_only)
        # Views of one mapping, so their addresses are in the order of the file.
        addresses = sorted(storages)
        if [storages[address] for address in addresses] != [m.file_size for m in stored]:
            raise self._unmappable("its records do not match its tensors")
        self._unchecked = dict(zip(addresses, stored, strict=True))

    def verify(self, values: list[Any]) -> None:
        """Check the records that hold the tensors in these."""
        finder = _StorageFinder()
        finder.dump(values)
        self._check(self._unchecked.pop(at) for at in finder.addresses if at in self._unchecked)

    def _mapped(self, weights_only: bool) -> tuple[Mapping[str, Any], dict[int, int]]:
        """With the size of each storage, by its address."""
        storages: dict[int, int] = {}

        def note(storage: Any, _: str) -> Any:
            if storage.nbytes():
                storages[storage.data_ptr()] = storage.nbytes()
            return storage

        path = self._path
        try:
            state = torch.load(str(path), note, mmap=True, weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise refusal(path, "it", error) from error
        if not isinstance(state, Mapping):
            raise NotSupported(f"{path}: it holds a {type(state).__name__}, not a dict", str(path))
        return state, storages

    def _check(self, members: Iterable[zipfile.ZipInfo]) -> None:
        if not self.lacks_checksums:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self._read_through, members))

    def _read_through(self, member: zipfile.ZipInfo) -> None:
        try:
            with self._zip.open(member) as stream:
                while stream.read(_PIECE):
                    pass
        except (zipfile.BadZipFile, EOFError) as error:
            raise CorruptCheckpoint(
                f"{self._path}: it has been damaged ({error}). Use another copy", str(self._path)
            ) from error

    def _unmappable(self, problem: str) -> NotSupported:
        return NotSupported(
            f"{self._path}: {problem}. Load it with torch.load and save it again", str(self._path)
        )


def _is_storage(member: zipfile.ZipInfo) -> bool:
    return member.filename.split("/")[1:2] == ["data"]


class _StorageFinder(pickle.Pickler):
    """Pickling is the one way to reach the tensors inside any object."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.addresses: list[int] = []

    def persistent_id(self, value: Any) -> int | None:
        if (address := compat.storage_address(value)) is not None:
            self.addresses.append(address)
        return address
