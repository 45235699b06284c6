"""What the parts of a rank's load share: the checkpoint, the tensors to fill, the findings."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from dcpfast import _names
from dcpfast._io.ranks import Ranks
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.shards import ShardFinder
from dcpfast.errors import NotSupported
from dcpfast.training.load import layouts
from dcpfast.training.load.allocation import as_saved, device_for, new_tensor
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.report import LoadReport
from dcpfast.training.state import schema, trees
from dcpfast.training.state.description import Description

Allocate = Callable[[str, torch.Size, torch.dtype, str | None, Any], torch.Tensor]
"""From a key, the saved shape, dtype and note, and what is there now, to plain memory to fill."""


class LoadContext:
    """Attributes:

    description: Empty if the checkpoint has none.
    further_targets: Tensors to fill from keys that are among the `targets` already.
    used: The keys that `tree` has taken.
    """

    def __init__(self, saved: Saved, ranks: Ranks) -> None:
        self.saved, self.ranks = saved, ranks
        self.targets: dict[str, torch.Tensor] = {}
        self.further_targets: list[tuple[str, torch.Tensor]] = []
        self.used: set[str] = set()
        self.report = LoadReport(saved.path)
        self.warnings: list[str] = []
        self.lost_classes: dict[str, list[str]] = collections.defaultdict(list)
        for doubt in saved.doubts:
            self.warn(doubt)
        saved.prefetch([schema.VERSION, schema.WORLD_SIZE, schema.STEP])
        if schema.VERSION in saved.entries:
            _check_version(saved)
        if schema.WORLD_SIZE in saved.entries:
            self.report.saved_world_size = saved.value(schema.WORLD_SIZE)
        if schema.STEP in saved.entries:
            self.report.step = saved.value(schema.STEP)
        self.is_described = schema.DESCRIPTION in saved.entries
        fields = saved.value(self.own_key(schema.DESCRIPTION)) if self.is_described else {}
        self.description = Description.parse(fields)

    @property
    def is_same_world(self) -> bool:
        return self.report.saved_world_size == self.ranks.size

    @property
    def is_own_part_lost(self) -> bool:
        """Whether this rank takes the place of one that had no part in a rescue."""
        return self.is_same_world and self.ranks.rank in self.saved.load.checkpoint.lost_ranks()

    def own_key(self, key: str) -> str:
        """Where this rank's version is, of something that may have differed between ranks."""
        own = schema.of_rank(self.ranks.rank, key)
        if not self.is_same_world or not self.saved.has(own):
            return key
        self.used.update(self.saved.leaves(key))
        return own

    def source_of(self, key: str, is_sharded: bool) -> str:
        """As `own_key`, for one tensor. Other keys may continue its key, as a quantizer's do."""
        is_own = schema.of_rank(self.ranks.rank, key) in self.saved.entries
        return self.own_key(key) if is_own and not is_sharded else key

    def tree(
        self, key: str, live: Any, allocate: Allocate = new_tensor, layout: trees.Layout = ()
    ) -> Any:
        """Returns what was saved under `key`. Its tensors are among the targets, not yet filled."""
        leaves = _Leaves(self, self.targets, allocate)
        return layouts.join(layout or self.saved.layout(key, live), key, leaves, live)

    def tree_now(self, key: str) -> Any:
        targets: dict[str, torch.Tensor] = {}
        tree = layouts.join(self.saved.layout(key), key, _Leaves(self, targets, new_tensor))
        if targets:
            self.saved.prepare(targets.items())()
        return tree

    def all_targets(self) -> list[tuple[str, torch.Tensor]]:
        """Ends the planning, and returns each tensor to fill with its key."""
        for name, keys in self.lost_classes.items():
            self.warn(
                f"{_names.listed(keys, 3)} was saved as a {name}, which cannot be resharded in "
                "this way, so it is now a plain tensor of the same values. To keep its class, load "
                "with the world size and the placements that saved it"
            )
        return [*self._with_own_shards().items(), *self.further_targets]

    def _with_own_shards(self) -> dict[str, torch.Tensor]:
        """Where replicas of a shard differed, this rank's own takes the place of the usual key."""
        rank, saved = self.ranks.rank, self.saved
        self._warn_of_other_ranks()
        if not self.is_same_world or not saved.under(schema.of_rank(rank, schema.SHARDS)):
            return self.targets
        targets: dict[str, torch.Tensor] = {}
        unfit = []
        for key, target in self.targets.items():
            local = kinds.local_tensors(target)
            own = {schema.own_shard(rank, key, n): tensor for n, tensor in enumerate(local)}
            found = saved.under(schema.own_shard(rank, key, 0).rpartition(".")[0])
            shapes = {it: entry.shape for it in found if (entry := saved.tensor_entry(it))}
            fits = shapes == {it: tensor.shape for it, tensor in own.items()}
            targets |= own if fits and found else {key: target}
            unfit += [key] if found and not fits else []
        if unfit:
            self.warn(
                f"ranks saved different values of {_names.listed(unfit, 3)}, and it is sharded in "
                "another way now, so all took one replica's"
            )
        return targets

    def _warn_of_other_ranks(self) -> None:
        """Names what differed between the ranks, and does not go back to the rank that had it."""
        if not self.is_same_world:
            why = "the world size has changed, so each rank took one rank's"
            keys = [it for it in self._saved_by_rank() if it in self.targets or it in self.used]
        elif (in_parts := self.saved.differing_keys) is None:
            why = "it is sharded now, so all took one rank's"
            start = schema.of_rank(self.ranks.rank, "")
            own = (key.removeprefix(start) for key in self.saved.under(start[:-1]))
            keys = [key for key in own if key in self.targets]
        else:
            why = "it is sharded in another way now, so its shards are of different ranks' values"
            keys = [key for key in in_parts if key in self.targets and self._is_cut_anew(key)]
        if keys:
            self.warn(f"{_names.listed(sorted(keys), 3)} was saved by rank, and {why}")

    def _saved_by_rank(self) -> set[str]:
        # A rank-local save has everything by rank, whether it differs or not.
        if (in_parts := self.saved.differing_keys) is not None:
            return in_parts
        keys = (key.split(".", 3)[-1] for key in self.saved.under(f"{schema.OWN}.ranks"))
        start = f"{schema.SHARDS}."
        return {it[len(start) :].rpartition(".")[0] if it.startswith(start) else it for it in keys}

    def _is_cut_anew(self, key: str) -> bool:
        """Whether a shard of the target is only part of a stored chunk, or spans several."""
        entry, (_, shards) = self.saved.entries[key], ShardFinder().shards(key, self.targets[key])
        assert entry is not None
        boxes = self.saved.load.checkpoint.table.chunks(entry.number)
        stored = {(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes}
        return any(tuple(map(tuple, box)) not in stored for box, it in shards if it.numel())

    def warn(self, message: str) -> None:
        self.report.notes.append(message)
        self.warnings.append(message)


def _check_version(saved: Saved) -> None:
    if (version := saved.value(schema.VERSION)) != schema.CURRENT_VERSION:
        raise NotSupported(
            f"{saved.path}: its training state has layout version {version!r}, and this release "
            f"reads only version {schema.CURRENT_VERSION}. Upgrade dcpfast",
            str(saved.path),
            schema.VERSION,
        )


@dataclasses.dataclass
class _Leaves:
    context: LoadContext
    targets: dict[str, torch.Tensor]
    allocate: Allocate

    def value(self, key: str) -> Any:
        self.context.used.add(key)
        return self.context.saved.value(key)

    def tensor(self, key: str, note: str | None, live: Any) -> torch.Tensor:
        saved = self.context.saved
        self.context.used.add(key)
        entry = saved.tensor_entry(key)
        if entry is None or not isinstance(entry.dtype, torch.dtype):
            raise NotSupported(f"key {key!r} is not a tensor that this torch can hold", key=key)
        if entry.layout is not torch.strided or entry.dtype not in arrays.DTYPE_NAMES:
            device, shape = device_for(note, live), entry.shape
            whole = as_saved(saved, key, torch.empty(shape, device="meta"), device)
            if whole.is_filled:
                return whole.tensor
            tensor = torch.empty(shape, dtype=entry.dtype, layout=entry.layout, device=device)
        else:
            tensor = self.allocate(key, entry.shape, entry.dtype, note, live)
        # `allocate` may have made a view of the tensor the target.
        target = self.targets.setdefault(key, tensor)
        if not saved.may_be_subclass(key):
            return tensor
        found = as_saved(saved, key, target, tensor.device)
        if found.lost_class is not None:
            self.context.lost_classes[found.lost_class].append(key)
        if found.tensor is target:
            return tensor
        self.targets[key] = found.tensor
        if found.is_filled:
            del self.targets[key]
        return found.tensor
