"""A checkpoint to load from, seen as flat keys, whatever its form."""

import bisect
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from dcpfast import _names, _native
from dcpfast._compat import Boxed, DTensor
from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.native import torch_constant
from dcpfast._io.options import ReaderOptions, native_context
from dcpfast._io.reads import Read, into_wrappers
from dcpfast._io.wrapper_reads import part_of
from dcpfast._pickles import unpickled
from dcpfast._published.conversions import BLOCK_SCALES
from dcpfast._tensors.shards import Box, Shard, ShardFinder
from dcpfast._tensors.wrappers import Part
from dcpfast.errors import CheckpointError, CorruptCheckpoint
from dcpfast.stats import ReadStats, timed
from dcpfast.training.load import layouts
from dcpfast.training.load.saved import renaming
from dcpfast.training.load.saved.nesting import Nesting
from dcpfast.training.state import schema, trees
from dcpfast.training.state.trees import Layout

_EMPTY: Layout = ("dict", "dict", [])


class Source(NamedTuple):
    location: _native.Location
    options: ReaderOptions
    only_dcp: bool = True
    rename: renaming.Rename = None
    union: bytes | None = None
    """The parts of a rescue, if another rank has read them."""


class SavedTensor(NamedTuple):
    shape: torch.Size
    dtype: Any
    """An inert stand-in, if this torch lacks it."""
    layout: Any


class Saved:
    """Reading takes no collective.

    Attributes:
        entries: Every key, in the order of saving. A value that is no tensor has None.
        numbers: Each key's place in the core's table, which no renaming changes.
        is_published: Whether it is in a form that `from_pretrained` reads, and holds a model alone.
        has_own_copies: Whether a usual key stands for this rank's copy, which `FastWriter` kept.
        codes: The quantized tensors, each with the scales in its module.
        block_scales: For each of those that is block float8, its own.
        config, adapter_config: The JSON of a Hugging Face folder.
        doubts: What the load may lack, whether or not it fits.
    """

    @collector_paused()
    def __init__(
        self, source: Source, rank: int, world_size: int = 1, weights_only: bool = True
    ) -> None:
        """Where each rank of a rank-local save stored its own copy of a key, `rank`'s is used."""
        location, options, stats = source.location, source.options, ReadStats()
        self.path, self._weights_only = location.path, weights_only
        self.is_renamed = bool(source.rename)
        with timed(stats, "metadata"):
            context = native_context(options.thread_count)
            place = options.applied_to(location, world_size)
            self._source = opened = _native.Source(
                place, context, rank, source.only_dcp, source.union
            )
            opened.take_own_copies(rank, world_size)
            codes = opened.codes()
            rename, self._prefixes = renaming.apply(source.rename, opened)
            self.new_key = functools.partial(renaming.new_key, rename)
            self.load = Load(self.path, opened.checkpoint(), options, stats, weights_only)
            self._dicts_as_saved, self._scalars = opened.dicts(), opened.scalars()
            self._dicts = {
                self._prefixes.of(at): saved for at, saved in self._dicts_as_saved.items()
            }
            self.entries = _entries_of(self.load.checkpoint.table)
        self.has_own_copies = bool(self.load.checkpoint.own_copies())
        self.numbers = {key: number for number, key in enumerate(self.entries)}
        self.is_ours = self.load.checkpoint.is_ours
        self.config, self.adapter_config = opened.config, opened.adapter_config
        self.codes = {self.new_key(key): [*map(self.new_key, own)] for key, own in codes.items()}
        self.block_scales = {
            self.new_key(key): self.new_key(key + BLOCK_SCALES)
            for key, scales in codes.items()
            if key + BLOCK_SCALES in scales
        }
        self.format, self.doubts, self.is_by_rank = opened.format, opened.doubts, opened.is_by_rank
        is_hubs = opened.is_folder or str(self.path).endswith((".bin", ".json"))
        self.is_published = self.format == "safetensors" or (
            self.format == "pt" and is_hubs and not self.is_by_rank
        )
        # As in DCP, an empty dict has no key.
        self._empty = sorted(
            key
            for key, saved in self._dicts.items()
            if saved.is_empty and self.entries.get(key, ()) is None
        )
        for key in self._empty:
            del self.entries[key]
        self._sorted = sorted(self.entries)
        self._archived = self.load.checkpoint.archived_keys()
        self._records: dict[str, bytes] = {}

    @functools.cached_property
    def _nesting(self) -> Nesting:
        with self.load.attributes() as (of_metadata, _):
            return Nesting(of_metadata, self._dicts)

    @functools.cached_property
    def differing_keys(self) -> set[str] | None:
        """For a rank-local save, the keys of which the ranks' copies are known to differ."""
        keys = self.load.checkpoint.differing_keys()
        own = f"{schema.OWN}."
        return keys and {key if key.startswith(own) else self.new_key(key) for key in keys}

    @property
    def first_rank(self) -> int:
        """The lowest rank whose own state is there."""
        lost = self.load.checkpoint.lost_ranks()
        return next((n for n, rank in enumerate(lost) if n != rank), len(lost))

    def add(self, key: str, entry: SavedTensor) -> None:
        """Lists a tensor that is not stored, and that the caller makes of others."""
        self.entries[key] = entry
        bisect.insort(self._sorted, key)

    def under(self, prefix: str) -> list[str]:
        """The keys that continue `prefix` with a dot."""
        return _names.under(self._sorted, prefix)

    def leaves(self, key: str) -> list[str]:
        return [key] if key in self.entries else self.under(key)

    def has(self, key: str) -> bool:
        """Whether anything was saved there, if only an empty dict."""
        if key in self.entries or schema.layout(key) in self.entries or key in self._dicts:
            return True
        return bool(self.under(key) or _names.under(self._empty, key))

    def has_dict(self, key: str) -> bool:
        """Whether a `torch.save` file has a dict of its own there, and not just dotted names."""
        return key in self._dicts

    def tensor_entry(self, key: str) -> SavedTensor | None:
        if (entry := self.entries.get(key)) is None:
            self._source.check_is_no_shard(key)
        return entry

    def safetensors_metadata(self) -> dict[str, str]:
        return self._source.safetensors_metadata()

    def module_versions(self, key: str) -> dict[str, int]:
        """Returns those that the state dict under `key` kept, by the modules' plain names."""
        start, versions = schema.joined(key, ""), {}
        for at, saved in self._dicts_as_saved.items():
            for module, version in saved.versions.items():
                now = self._prefixes.of(schema.joined(at, module).rstrip("."), is_module=True)
                if f"{now}.".startswith(start):
                    versions[now[len(start) :]] = version
        return {_names.bare(f"{at}.x")[:-2]: version for at, version in versions.items()}

    def prefetch(self, keys: Iterable[str]) -> None:
        """Read in one go the non-tensor values at and under these keys."""
        wanted = dict.fromkeys(
            leaf
            for key in keys
            for leaf in (*self.leaves(key), schema.layout(key))
            if self.entries.get(leaf, ()) is None
            and leaf not in self._records
            and leaf not in self._scalars
        )
        if wanted:
            self.load.check_keys(wanted)
            reads = [Read(key, self.load.checkpoint.find(key, None, None)) for key in wanted]
            records: dict[str, bytes] = {}
            with self._damage_reported():
                self.load.read([], reads, lambda read, record: records.update({read.key: record}))
            self._records |= records

    def value(self, key: str) -> Any:
        if key in self._scalars:
            return self._scalars[key]
        self._source.check_is_no_shard(key)
        if key not in self._records:
            self.prefetch([key])
        return unpickled(
            self._records[key], self._weights_only, self.path, key, on_cpu=self.format == "pt"
        )

    def value_or(self, key: str, default: Any) -> Any:
        return self.value(key) if key in self.entries else default

    def layout(self, key: str, recorded_as: str, live: Any) -> Layout:
        """Returns that of the item `key`. Without a record, `live` tells what the keys do not."""
        if recorded_as in self.entries:
            recorded: Layout = self.value(recorded_as)
            # In a `torch.save` file, a dict with keys of other types is one value.
            if self.format == "dcp" or self.entries.keys() >= {*layouts.keys_in(recorded, key)}:
                return recorded
        leaves, is_a_run = self.leaves(key), schema.WORLD_SIZE in self.entries
        if is_a_run and self.is_ours and (flat := self._flat_layout(key, leaves)):
            return flat
        found = [
            (leaf, trees.TENSOR if self.tensor_entry(leaf) else trees.VALUE) for leaf in leaves
        ]
        found += ((leaf, _EMPTY) for leaf in _names.under(self._empty, key))
        # What we saved with no layout needs no template, which could only mislead.
        return self._nesting.layout(key, found, None if is_a_run else live)

    def _flat_layout(self, key: str, leaves: list[str]) -> Layout | None:
        """Nearly all of an optimizer is dicts of leaves, which their keys describe."""
        items, start = [], len(key) + 1
        for leaf in sorted(leaves, key=self.numbers.__getitem__):
            # A list would have the index 0.
            if (name := leaf[start:]) in ("", "0") or "." in name:
                return None
            items.append((name, trees.TENSOR if self.entries[leaf] else trees.VALUE))
        return "dict", "dict", items

    def boxes(self, key: str) -> set[Box]:
        chunks = self.load.checkpoint.table.chunks(self.numbers[key])
        return {Box(*map(torch.Size, chunk)) for chunk in chunks}

    def cuts_chunks(self, key: str, box: Box, hull: Box) -> bool:
        """Whether a stored chunk that the box overlaps has more elements in the box's hull."""
        found = self.load.checkpoint.table.overlaps(self.numbers[key], [box, hull])
        in_hull = {overlap.stored: overlap.sizes for overlap in found if overlap.wanted}
        return any(overlap.sizes != in_hull[overlap.stored] for overlap in found)

    def examine(self, wanted: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Finds in one go what `parts_of` needs, for the leaves of items cut like these tensors."""
        finder, reads = ShardFinder(), []
        for root, tensor in wanted if self._archived else ():
            for key in self._archived.intersection(self.leaves(root)):
                shape, shards = finder.shards(key, tensor)
                if (entry := self.entries[key]) and entry.shape == shape:
                    reads += self._reads(key, shards)
        self.load.wrappers.examine(reads)

    def may_be_subclass(self, key: str) -> bool:
        """Answers with no I/O."""
        return key in self._archived

    def parts_of(self, key: str, shards: list[Shard]) -> list[Part | None]:
        """Returns the stored boxes that make up the shards, or None for one that is plain.

        A wrapper's inner tensors may be on the meta device. Any other chunk is read whole.
        """
        reads, reader = self._reads(key, shards), self.load.wrappers
        reader.examine(reads)
        return [
            None if reader.is_plain(read) else part_of(read, reader.likeness_of(read))
            for read in reads
        ]

    def _reads(self, key: str, shards: list[Shard]) -> list[Read]:
        self.load.check_keys([key])
        return self.load.reads_into(key, self.numbers[key], shards)

    def reads_for(self, targets: Iterable[tuple[str, torch.Tensor]]) -> list[Read]:
        """Checks that the tensors can be filled, and returns the reads that fill them."""
        targets = list(targets)
        self.load.check_keys(key for key, _ in targets)
        reads: list[Read] = []
        finder = ShardFinder()
        for key, target in targets:
            saved, (shape, shards) = self.entries[key], finder.shards(key, target)
            if saved is None or saved.shape != shape:
                problem = f"{self.path}: key {key!r} was not saved as a tensor of {list(shape)}"
                raise CheckpointError(problem, str(self.path), key)
            # Only an interleaved DTensor has several shards. `torch.save` keeps the placements.
            if len(shards) > 1 and isinstance(target, DTensor) and self.format != "pt":
                self.load.check_order(key, self.boxes(key), target)
            reads += self.load.reads_into(key, self.numbers[key], shards)
        self.load.checkpoint.check_files([read.row.number for read in reads])
        self.load.wrappers.check(into_wrappers(reads))
        return reads

    def read(self, key: str, box: Box) -> torch.Tensor:
        """Returns a box of a stored tensor, in its own dtype and in host memory."""
        entry = self.entries[key]
        assert entry is not None
        part = torch.empty(box.sizes, dtype=entry.dtype, device="cpu")
        self.fill(self.reads_for([(key, Boxed(entry.shape, entry.dtype, {box.offsets: part}))]))
        return part

    def fill(self, reads: list[Read]) -> None:
        with self._damage_reported():
            self.load.read(reads)

    @contextlib.contextmanager
    def _damage_reported(self) -> Iterator[None]:
        """A file on its own is no part of a run that may have earlier checkpoints."""
        try:
            yield
        except CorruptCheckpoint as error:
            if self._source.is_folder:
                raise
            problem = str(error).removeprefix(f"{error.path}: ").rpartition(". ")[0]
            message = f"{error.path}: it has been damaged ({problem}). Use another copy"
            raise CorruptCheckpoint(message, error.path, error.key) from None


def _entries_of(table: _native.Table) -> dict[str, SavedTensor | None]:
    # A model has few shapes and dtypes.
    @functools.cache
    def tensor(shape: tuple[int, ...], dtype_name: str, layout_name: str) -> SavedTensor:
        dtype = torch_constant(dtype_name, torch.dtype)
        return SavedTensor(torch.Size(shape), dtype, torch_constant(layout_name, torch.layout))

    return {
        entry.key: (own := entry.properties) and tensor(entry.shape, own.dtype, own.layout)
        for entry in table.entries()
    }
