"""Loads `state`, `per_rank` and the random generators."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from dcpfast import _names
from dcpfast._compat import DTensor
from dcpfast.errors import CheckpointError
from dcpfast.training._load.context import LoadContext, new_tensor
from dcpfast.training._load.optimizers import OptimizerLoad
from dcpfast.training._load.restorer import Restorer
from dcpfast.training._state import generators, schema, trees, user_state
from dcpfast.training._state.model import Model
from dcpfast.training._state.run import Run

Policy = Literal["skip"] | Callable[[list[Any], int, int], Any]
OnWorldChange = Policy | Mapping[str, Policy] | None


def policies_by_name(given: OnWorldChange, names: Mapping[str, Any]) -> dict[str, Policy]:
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
        context: LoadContext,
        run: Run,
        model: Model,
        templates: dict[str, Any],
        on_world_change: dict[str, Policy],
    ) -> None:
        self._context, self._run, self._model = context, run, model
        self._loaded: list[tuple[Any, str, Any]] = []
        self._rng: dict[str, Any] | None = None
        self._of_statefuls = [
            leaf
            for name, template in templates.items()
            for path, _ in user_state.statefuls(run.state[name])
            for leaf in trees.split(user_state.at(template, path)).leaves.values()
            if isinstance(leaf, torch.Tensor)
        ]
        self._plan_state(templates)
        self._plan_per_rank(on_world_change)
        self._note_unread()
        key = schema.of_rank(context.ranks.rank if context.is_same_world else 0, schema.RNG)
        if run.rng and key in context.saved.entries:
            self._rng = context.saved.value(key)

    def _plan_state(self, templates: dict[str, Any]) -> None:
        context = self._context
        context.saved.prefetch(templates)
        for name, live in templates.items():
            if context.saved.has(name):
                self._add(self._run.state, name, name, context.tree(name, live, self._allocate))
            # Torch's recipe saves nothing of an empty dict.
            elif context.report.saved_world_size or trees.split(live).leaves:
                context.report.missing.append(name)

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
                self._context.report.notes.append(f"{key!r} was sharded, and is now whole")
        return new_tensor(key, shape, dtype, note, live)

    def _plan_per_rank(self, on_world_change: dict[str, Policy]) -> None:
        context, saved, ranks = self._context, self._context.saved, self._context.ranks
        saved_size, undecided = context.report.saved_world_size or 0, []
        for name in self._run.per_rank:
            key = schema.per_rank(name)
            savers = [ranks.rank] if context.is_same_world else range(saved_size)
            keys = [schema.of_rank(rank, key) for rank in savers]
            policy = on_world_change.get(name)
            if policy == "skip" and not context.is_same_world:
                context.report.notes.append(f"{key} was skipped: it is not of {ranks.size} ranks")
            elif not any(map(saved.has, keys)):
                context.report.missing.append(key)
            elif context.is_same_world:
                self._add(self._run.per_rank, name, key, context.tree_now(keys[0]))
            elif callable(policy):
                saved.prefetch(keys)
                by_rank = [context.tree_now(k) if saved.has(k) else None for k in keys]
                self._add(self._run.per_rank, name, key, policy(by_rank, ranks.rank, ranks.size))
                context.report.notes.append(f"{key} was converted from that of {saved_size} ranks")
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
        paths = [path for path, _ in user_state.statefuls(entries[name])]
        if absent := [
            trees.key_of((key, *path)) for path in paths if user_state.lacks(saved, path)
        ]:
            self._context.report.missing += absent
        else:
            self._loaded.append((entries, name, saved))
            self._context.report.entries.append(name)

    def _note_unread(self) -> None:
        """Of what we saved. Another checkpoint does not say what its entries are."""
        saved, own = (
            self._context.saved,
            schema.of_rank(self._context.ranks.rank, schema.per_rank("")),
        )
        names = [key.removeprefix(schema.layout("")) for key in saved.under(schema.LAYOUTS)]
        unread = [
            n for n in names if n.partition(".")[0] not in schema.TAKEN and n not in self._run.state
        ]
        names = [key.removeprefix(own) for key in saved.under(own[:-1])]
        unread += [name for name in names if name not in self._run.per_rank]
        if unread:
            self._context.report.notes.append(f"saved, but not asked for: {_names.listed(unread)}")

    def finish(self, optimizers: OptimizerLoad) -> None:
        restorer = Restorer([*self._context.targets.values(), *self._of_statefuls])
        for entries, name, saved in self._loaded:
            for path, stateful in user_state.statefuls(entries[name]):
                optimizers.regroup(stateful, user_state.at(saved, path))
            if (value := restorer.restored(entries[name], saved)) is not entries[name]:
                entries[name] = value
        # Last, since an entry may draw numbers as it loads.
        report = self._context.report
        if self._rng is not None and self._context.is_same_world:
            report.rng = "restored"
            if absent := generators.restore(self._rng):
                report.notes.append(f"this process has no generator for {_names.listed(absent)}")
        elif self._rng is not None:
            generators.derive(self._rng)
            report.rng = "derived"
            report.notes.append(
                "the world size has changed, so each rank's RNG was derived from its present "
                "stream and the checkpoint"
            )
