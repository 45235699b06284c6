"""Loads `state`, `per_rank` and the random generators."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal

import torch

from dcpfast import _names
from dcpfast._compat import DTensor
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.training.adapters import torchdata
from dcpfast.training.load import changes
from dcpfast.training.load.allocation import new_tensor
from dcpfast.training.load.buffers import are_untouched, warn_of_unfilled
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.modules import (
    NamesOfModules,
    load_what_torch_would_refuse,
    module_misfit,
)
from dcpfast.training.load.optim.planning import OptimizerLoad
from dcpfast.training.load.restorer import Restorer
from dcpfast.training.state import generators, schema, trees, user_state
from dcpfast.training.state.description import is_scheduler, unsaved_buffers_of
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.run import NOT_PASSED, Run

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
        optimizers: OptimizerLoad,
        templates: dict[str, Any],
        on_world_change: dict[str, Policy],
    ) -> None:
        self._context, self._run, self._model = context, run, model
        self._optimizers = optimizers
        self._loaded: list[tuple[Any, str, Any]] = []
        self._rng: dict[str, Any] | None = None
        self._loader_generators: dict[str, torch.Tensor] = {}
        self._keys: dict[int, str] = {}
        self._skipped: set[int] = set()
        self._of_statefuls = [
            leaf
            for name, template in templates.items()
            for path, _ in user_state.statefuls(run.state[name])
            for leaf in trees.split(user_state.at(template, path)).leaves.values()
            if isinstance(leaf, torch.Tensor)
        ]
        self._plan_state(templates)
        self._plan_per_rank(on_world_change)
        self._plan_added_entries(on_world_change)
        self._has_own_rng = context.is_same_world and not context.is_own_part_lost
        key = schema.of_rank(
            context.ranks.rank if self._has_own_rng else context.saved.first_rank, schema.RNG
        )
        if run.rng and key in context.saved.entries:
            self._rng = context.saved.value(key)
        key = schema.of_rank(context.ranks.rank, schema.LOADER_GENERATORS)
        if context.is_same_world and key in context.saved.entries:
            self._loader_generators = context.saved.value(key)

    def _plan_state(self, templates: dict[str, Any]) -> None:
        context = self._context
        context.saved.prefetch(templates)
        for name, live in templates.items():
            if context.saved.has(name):
                layout = context.saved.layout(name, live)
                modules = NamesOfModules(self._run.state[name], live, layout)
                saved = context.tree(name, modules.template, self._allocate, layout)
                self._add(self._run.state, name, name, modules.respelled(saved), live)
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
            has_own = context.is_same_world and not context.is_own_part_lost
            savers = [ranks.rank] if has_own else range(saved_size)
            keys = [schema.of_rank(rank, key) for rank in savers]
            policy = on_world_change.get(name)
            if policy == "skip" and not context.is_same_world:
                context.report.notes.append(f"{key} was skipped: it is not of {ranks.size} ranks")
            elif context.is_own_part_lost and not callable(policy):
                context.report.notes.append(f"{key} was lost, and is left as it is")
            elif not any(map(saved.has, keys)):
                context.report.missing.append(key)
            elif has_own:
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

    def _add(self, entries: Any, name: str, key: str, saved: Any, live: Any = None) -> None:
        """`live` is the entry's state now, if that has been taken."""
        found = user_state.statefuls(entries.get(name))
        keys = {path: trees.key_of((key, *path)) for path, _ in found}
        if absent := [keys[path] for path, _ in found if user_state.lacks(saved, path)]:
            self._context.report.missing += absent
            return
        for path, stateful in found:
            self._keys[id(stateful)] = keys[path]
            own = None if live is None else user_state.at(live, path)
            self._compare(keys[path], stateful, own, user_state.at(saved, path))
        self._loaded.append((entries, name, saved))
        if not found or not self._skipped.issuperset(id(stateful) for _, stateful in found):
            self._context.report.entries.append(name)

    def _compare(self, key: str, stateful: Any, live: Any, saved: Any) -> None:
        """Finds what has changed, in the classes whose state we know."""
        context, report = self._context, self._context.report
        if isinstance(stateful, torch.nn.Module):
            misfit = None if live is None else module_misfit(stateful, live, saved)
            unsaved = unsaved_buffers_of(stateful, key)
            is_empty = are_untouched(stateful.parameters())
            warn_of_unfilled(context, context.description, unsaved, set(), is_empty)
        elif isinstance(stateful, torch.optim.Optimizer):
            misfit = changes.stateful_misfit(
                stateful, context.description.kinds.get(key), {}, saved
            )
        elif is_scheduler(stateful) or isinstance(stateful, torch.amp.GradScaler):
            live = stateful.state_dict() if live is None else live
            kind = context.description.kinds.get(key)
            misfit = changes.stateful_misfit(stateful, kind, live, saved)
            if isinstance(stateful, torch.amp.GradScaler) and saved and not live:
                context.warn(f"{key!r} was left unread, since this GradScaler is disabled")
            if not misfit and (replaced := changes.replaced_in_scheduler(stateful, live, saved)):
                report.notes.append(f"in {key!r}, the checkpoint replaced {', '.join(replaced)}")
        else:
            return
        if misfit:
            report.mismatched[key] = misfit
            self._skipped.add(id(stateful))
            if is_scheduler(stateful):
                self._optimizers.keep_rates(stateful.optimizer)

    def _plan_added_entries(self, on_world_change: dict[str, Policy]) -> None:
        """Restores the plain entries that the run added as it went, and warns of any others.

        Only a checkpoint of ours says what its entries are.
        """
        context, saved, run = self._context, self._context.saved, self._run
        keys = (key.removeprefix(schema.layout("")) for key in saved.under(schema.LAYOUTS))
        shared = {it: it for it in keys if it.partition(".")[0] not in schema.TAKEN}
        rank = context.ranks.rank if context.is_same_world else 0
        start = schema.of_rank(rank, schema.per_rank(""))
        own = {key.removeprefix(start): key for key in saved.under(start[:-1])}
        if not context.is_same_world:
            own = {name: key for name, key in own.items() if on_world_change.get(name) != "skip"}
        unasked, unread = [], []
        for entries, names in ((run.state, shared), (run.per_rank, own)):
            for name, key in names.items():
                if name in entries:
                    continue
                if entries is NOT_PASSED:
                    unasked.append(name)
                elif not self._plan_added(entries, name, key, is_own=names is own):
                    unread.append(name)
        if unasked:
            context.report.notes.append(f"saved, but not asked for: {_names.listed(unasked)}")
        if unread:
            context.warn(
                f"saved, but not asked for: {_names.listed(unread)}. To restore an entry, have it "
                "in `state` or `per_rank` before the load"
            )

    def _plan_added(self, entries: Any, name: str, key: str, is_own: bool) -> bool:
        context, label = self._context, schema.per_rank(name) if is_own else name
        is_plain = context.is_described and label not in context.description.statefuls
        if not is_plain or not isinstance(entries, MutableMapping):
            return False
        if is_own and not context.is_same_world:
            return False
        try:
            saved = context.tree_now(key) if is_own else context.tree(key, None, self._allocate)
        except NotSupported:
            return False
        self._add(entries, name, label, saved)
        return True

    def finish(self) -> None:
        def load(stateful: Any, saved: Any) -> None:
            if id(stateful) not in self._skipped:
                self._optimizers.regroup(stateful, saved)
                self._load_stateful(stateful, saved)

        if self._loaded:
            restorer = Restorer([*self._context.targets.values(), *self._of_statefuls], load)
        for entries, name, saved in self._loaded:
            value = restorer.restored(entries.get(name), saved)
            if name not in entries or value is not entries[name]:
                entries[name] = value
        for warning in torchdata.resume(self._run.loaders(), self._loader_generators):
            self._context.warn(warning)
        # Last, since an entry may draw numbers as it loads.
        self._restore_generators()

    def _load_stateful(self, stateful: Any, saved: Any) -> None:
        try:
            if isinstance(stateful, torch.nn.Module):
                saved = load_what_torch_would_refuse(stateful, saved)
            stateful.load_state_dict(saved)
        except Exception as error:
            path, key = self._context.saved.path, self._keys.get(id(stateful))
            raise CheckpointError(
                f"{path}: the {type(stateful).__name__} {key!r} refused its saved state "
                f"({type(error).__name__}: {error}). The model and the optimizer are loaded "
                "already. To go on without the entry, leave it out of the load",
                str(path),
                key,
            ) from error

    def _restore_generators(self) -> None:
        report, devices = self._context.report, generators.named_devices(self._model.devices())
        if self._rng is not None and self._has_own_rng:
            report.rng = "restored"
            if absent := generators.restore(self._rng, devices):
                self._context.warn(f"this process has no generator for {_names.listed(absent)}")
        elif self._rng is not None:
            generators.derive(self._rng, devices)
            report.rng = "derived"
            is_lost = self._context.is_own_part_lost
            why = (
                "this rank's part was lost, so its"
                if is_lost
                else "the world size has changed, so each rank's"
            )
            report.notes.append(f"{why} RNG was derived from its present stream and the checkpoint")
