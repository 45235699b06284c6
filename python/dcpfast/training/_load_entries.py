"""Loads `state`, `per_rank` and the random generators."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from .. import _names
from .._compat import DTensor
from ..errors import CheckpointError
from . import _entries, _keys, _rng, _trees
from ._load_optimizers import OptimizerLoad
from ._model import Model
from ._reading import Reading, new_tensor
from ._restorer import Restorer
from ._snapshot import Run

Policy = Literal["skip"] | Callable[[list[Any], int, int], Any]
OnWorldChange = Policy | Mapping[str, Policy] | None


def policies(given: OnWorldChange, names: Mapping[str, Any]) -> dict[str, Policy]:
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names if given else (), given)
    for name, policy in by_name.items():
        if policy != "skip" and not callable(policy):
            raise CheckpointError(
                f'on_world_change for {name!r} must be "skip" or a function, not {policy!r}'
            )
    return dict(by_name)  # type: ignore[arg-type]


class EntriesLoad:
    def __init__(
        self,
        reading: Reading,
        run: Run,
        model: Model,
        templates: dict[str, Any],
        on_world_change: dict[str, Policy],
    ) -> None:
        self._reading, self._run, self._model = reading, run, model
        self._loaded: list[tuple[Any, str, Any]] = []
        self._rng: dict[str, Any] | None = None
        self._of_statefuls = [
            leaf
            for name, template in templates.items()
            for path, _ in _entries.statefuls(run.state[name])
            for leaf in _trees.split(_entries.at(template, path)).leaves.values()
            if isinstance(leaf, torch.Tensor)
        ]
        self._plan_state(templates)
        self._plan_per_rank(on_world_change)
        self._note_unread()
        key = _keys.of_rank(reading.ranks.rank if reading.is_same_world else 0, _keys.RNG)
        if run.rng and key in reading.saved.entries:
            self._rng = reading.saved.value(key)

    def _plan_state(self, templates: dict[str, Any]) -> None:
        reading = self._reading
        reading.saved.prefetch(templates)
        for name, live in templates.items():
            if reading.saved.has(name):
                self._add(self._run.state, name, name, reading.tree(name, live, self._allocate))
            # Torch's recipe saves nothing of an empty dict.
            elif reading.report.saved_world_size or _trees.split(live).leaves:
                reading.report.missing.append(name)

    def _allocate(
        self, key: str, shape: torch.Size, dtype: torch.dtype, note: str | None, live: Any
    ) -> torch.Tensor:
        if note == "distributed" and not isinstance(live, torch.Tensor):
            # Such as an average of the weights, which is made at the first step.
            weights = self._model.weights.items()
            alike = [
                (n, p.holder)
                for n, p in weights
                if isinstance(p.holder, DTensor) and p.shape == shape
            ]
            namesakes = [holder for name, holder in alike if key.endswith(name)]
            live = next(iter(namesakes or [holder for _, holder in alike]), None)
            if live is None:
                self._reading.report.notes.append(f"{key!r} was sharded, and is now whole")
        return new_tensor(key, shape, dtype, note, live)

    def _plan_per_rank(self, on_world_change: dict[str, Policy]) -> None:
        reading, saved, ranks = self._reading, self._reading.saved, self._reading.ranks
        saved_size, undecided = reading.report.saved_world_size or 0, []
        for name in self._run.per_rank:
            key = _keys.per_rank(name)
            savers = [ranks.rank] if reading.is_same_world else range(saved_size)
            keys = [_keys.of_rank(rank, key) for rank in savers]
            policy = on_world_change.get(name)
            if policy == "skip" and not reading.is_same_world:
                reading.report.notes.append(f"{key} was skipped: it is not of {ranks.size} ranks")
            elif not any(map(saved.has, keys)):
                reading.report.missing.append(key)
            elif reading.is_same_world:
                self._add(self._run.per_rank, name, key, reading.tree_now(keys[0]))
            elif callable(policy):
                saved.prefetch(keys)
                by_rank = [reading.tree_now(k) if saved.has(k) else None for k in keys]
                self._add(self._run.per_rank, name, key, policy(by_rank, ranks.rank, ranks.size))
                reading.report.notes.append(f"{key} was converted from that of {saved_size} ranks")
            else:
                undecided.append(name)
        if undecided:
            raise CheckpointError(
                f"{saved.path}: per_rank {_names.listed(undecided)} was saved by {saved_size} "
                f"ranks, and there are now {ranks.size}. Pass "
                f'on_world_change={{"{undecided[0]}": "skip"}} to leave it as it is, or, in place '
                'of "skip", a function (saved_by_rank, rank, world_size) that returns this '
                "rank's state",
                str(saved.path),
                undecided[0],
            )

    def _add(self, entries: Any, name: str, key: str, saved: Any) -> None:
        paths = [path for path, _ in _entries.statefuls(entries[name])]
        if absent := [_trees.key_of((key, *path)) for path in paths if _entries.lacks(saved, path)]:
            self._reading.report.missing += absent
        else:
            self._loaded.append((entries, name, saved))
            self._reading.report.entries.append(name)

    def _note_unread(self) -> None:
        """Of what we saved. Another checkpoint does not say what its entries are."""
        saved, own = (
            self._reading.saved,
            _keys.of_rank(self._reading.ranks.rank, _keys.per_rank("")),
        )
        names = [key.removeprefix(_keys.layout("")) for key in saved.under(_keys.LAYOUTS)]
        unread = [
            n for n in names if n.partition(".")[0] not in _keys.TAKEN and n not in self._run.state
        ]
        names = [key.removeprefix(own) for key in saved.under(own[:-1])]
        unread += [name for name in names if name not in self._run.per_rank]
        if unread:
            self._reading.report.notes.append(f"saved, but not asked for: {_names.listed(unread)}")

    def finish(self, optimizers: OptimizerLoad) -> None:
        restorer = Restorer([*self._reading.targets.values(), *self._of_statefuls])
        for entries, name, saved in self._loaded:
            for path, stateful in _entries.statefuls(entries[name]):
                optimizers.regroup(stateful, _entries.at(saved, path))
            if (value := restorer.restored(entries[name], saved)) is not entries[name]:
                entries[name] = value
        # Last, since an entry may draw numbers as it loads.
        report = self._reading.report
        if self._rng is not None and self._reading.is_same_world:
            report.rng = "restored"
            if absent := _rng.restore(self._rng):
                report.notes.append(f"this process has no generator for {_names.listed(absent)}")
        elif self._rng is not None:
            _rng.derive(self._rng)
            report.rng = "derived"
            report.notes.append(
                "the world size has changed, so each rank's RNG was derived from its present "
                "stream and the checkpoint"
            )
