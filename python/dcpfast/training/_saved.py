"""A checkpoint to load from, seen as flat keys, whatever its form."""

import abc
import bisect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan

from ..errors import CheckpointError
from . import _keys
from ._trees import Layout


class Saved(abc.ABC):
    """Reading takes no collective."""

    verified = "no"

    def __init__(self, path: Path, metadata: Metadata) -> None:
        self.path = path
        self.entries = metadata.state_dict_metadata
        self._metadata = metadata
        self._sorted = sorted(self.entries)

    def under(self, prefix: str) -> list[str]:
        """The keys that continue `prefix` with a dot."""
        if not prefix:
            return self._sorted
        start, stop = (bisect.bisect_left(self._sorted, prefix + end) for end in "./")
        return self._sorted[start:stop]

    def leaves(self, key: str) -> list[str]:
        return [key] if key in self.entries else self.under(key)

    def has(self, key: str) -> bool:
        """Whether anything was saved there, if only an empty dict."""
        return bool(self.leaves(key)) or _keys.layout(key) in self.entries

    def tensor_entry(self, key: str) -> TensorStorageMetadata | None:
        entry = self.entries.get(key)
        return entry if isinstance(entry, TensorStorageMetadata) else None

    def prefetch(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Read in one go the non-tensor values at and under these keys."""

    @abc.abstractmethod
    def identity(self) -> LoadPlan: ...

    @abc.abstractmethod
    def check_identities(self, identities: list[LoadPlan]) -> None:
        """Raise unless all ranks opened the same save."""

    @abc.abstractmethod
    def layout(self, key: str, live: Any = None) -> Layout: ...

    @abc.abstractmethod
    def value(self, key: str) -> Any: ...

    @abc.abstractmethod
    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        """Check that the tensors can be filled, and return what fills them."""


def refusal(path: Path, what: str, error: Exception, key: str | None = None) -> CheckpointError:
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return CheckpointError(
        f"{path}: {what} holds {'a ' + found[1] if found else 'an object'}, which could run code "
        "when it is loaded. If you trust the checkpoint, pass weights_only=False, or allow the "
        "class with torch.serialization.add_safe_globals",
        str(path),
        key,
    )
