"""A checkpoint to load from, seen as flat keys, whatever its form."""

import abc
import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.reading import Read
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import Shard, ShardFinder
from dcpfast._tensors.wrappers import Part
from dcpfast.errors import CheckpointError
from dcpfast.training._state import schema
from dcpfast.training._state.trees import Layout


class SavedTensor(NamedTuple):
    shape: torch.Size
    dtype: Any
    """An inert stand-in, if this torch lacks it."""
    layout: Any
    number: int | None
    """Of its entry in the core's table. None if torch has decoded it already."""


class Saved(abc.ABC):
    """Reading takes no collective.

    Attributes:
        entries: Every key, in the order of saving. A value that is no tensor has None.
    """

    noun: str
    """What several of its kind are called in a message."""

    def __init__(self, load: Load, entries: dict[str, SavedTensor | None]) -> None:
        self.load, self.path, self.entries = load, load.path, entries
        self._sorted = sorted(entries)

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
        return bool(self.leaves(key)) or schema.layout(key) in self.entries

    def tensor_entry(self, key: str) -> SavedTensor | None:
        return self.entries.get(key)

    def prefetch(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Read in one go the non-tensor values at and under these keys."""

    def examine(self, wanted: Iterable[tuple[str, torch.Tensor]]) -> None:  # noqa: B027
        """Find out in one go what `parts_of` needs, for the shards of these tensors."""

    def module_versions(self, key: str) -> dict[str, int]:
        """Returns those that the state dict under `key` kept, by the modules' plain names."""
        return {}

    @abc.abstractmethod
    def may_be_subclass(self, key: str) -> bool:
        """Answers with no I/O."""

    @abc.abstractmethod
    def parts_of(self, key: str, shards: list[Shard]) -> list[Part | None]:
        """Returns the stored boxes that make up the shards, or None for one that is plain.

        A wrapper's inner tensors may be on the meta device. Any other chunk is read whole.
        """

    @abc.abstractmethod
    def layout(self, key: str, live: Any = None) -> Layout: ...

    @abc.abstractmethod
    def value(self, key: str) -> Any: ...

    @collector_paused()
    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        """Checks that the tensors can be filled, and returns the function that fills them."""
        self.load.check_keys(targets)
        reads: list[Read] = []
        finder = ShardFinder()
        for key, target in targets.items():
            saved, (shape, shards) = self.entries[key], finder.shards(key, target)
            if saved is None or saved.shape != shape:
                problem = f"{self.path}: key {key!r} was not saved as a tensor of {list(shape)}"
                raise CheckpointError(problem, str(self.path), key)
            if saved.number is not None:
                reads += self.load.reads_into(key, saved.number, shards)
        self.load.checkpoint.check_files([read.row.number for read in reads])
        self.load.wrappers.check([read for read in reads if kinds.is_wrapper(read.target)])
        return lambda: self.load.read(reads)
