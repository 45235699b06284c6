"""Loads `state`, `per_rank` and the random generators."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import torch
from torch import nn

from dcpfast import _names
from dcpfast._compat import DTensor
from dcpfast._tensors import kinds
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.training.adapters import torchdata
from dcpfast.training.load import changes, layouts
from dcpfast.training.load.allocation import Wanted
from dcpfast.training.load.context import LoadContext, like_live
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.load.optim.planning import OptimizerLoad
from dcpfast.training.load.restorer import Restorer
from dcpfast.training.load.unfilled import check_unsaved_buffers
from dcpfast.training.state import generators, schema, trees, user_state
from dcpfast.training.state.description import is_scheduler, unsaved_buffers_of
from dcpfast.training.state.model.mapping import Model, loads_as_torch_does
from dcpfast.training.state.run import NOT_PASSED, Run

Policy = Literal["skip"] | Callable[[list[Any], int, int], Any]
OnWorldChange = Policy | Mapping[str, Policy] | None


def _policies_by_name(given: OnWorldChange, names: Mapping[str, Any]) -> dict[str, Policy]:
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names if given else (), given)
    for name, policy in by_name.items():
        if policy != "skip" and not callable(policy):
            raise CheckpointError(
                f'on_world_change for {name!r} must be "skip" or a function, not {policy!r}'
            )
    return dict(by_name)  # type: ignore[arg-type]


class EntriesLoad:
    """Attributes:

    modules: The loads of the modules in `state` that are matched as the model is, by their ids.
    """

    def __init__(
        self,
        context: LoadContext,
        run: Run,
        model: Model,
        optimizers: OptimizerLoad,
        templates: dict[str, Any],
        on_world_change: OnWorldChange,
    ) -> None:
        self._context, self._run, self._model = context, run, model
        self._optimizers = optimizers
        self._loaded: list[tuple[Any, str, Any]] = []
        self.modules: dict[int, ModelLoad] = {}
        self._keys: dict[int, str] = {}
        self._skipped: set[int] = set()
        self._of_statefuls = [
            (id(stateful), leaf)
            for name, template in templates.items()
            for path, stateful in user_state.statefuls(run.state[name])
            for leaf in trees.leaves_of(user_state.at(template, path))
            if isinstance(leaf, torch.Tensor) and not nn.parameter.is_lazy(leaf)
        ]
        policies = _policies_by_name(on_world_change, run.per_rank)
        context.saved.prefetch(templates)
        for name, live in templates.items():
            self._plan_state(name, live)
        self._plan_per_rank(policies)
        self._plan_added_entries(policies)
        saved, copies = context.saved, context.copies
        self._rng = saved.value_or(copies.private_or_first(schema.RNG), None) if run.rng else None
        key = copies.private(schema.LOADER_GENERATORS)
        self._loader_generators = saved.value(key) if key else {}

    def _plan_state(self, name: str, live: Any) -> None:
        context = self._context
        if not context.saved.has(name):
            # Torch's recipe saves nothing of an empty dict.
            if context.copies.saved_size or trees.split(live).leaves:
                context.misfits.missing.append(name)
            return
        layout = context.layout(name, live)
        for path, stateful in user_state.statefuls(self._run.state[name]):
            if _is_like_a_model(stateful) and (found := layouts.cut_out(layout, path)):
                key = trees.key_of((name, *path))
                layout = found[0] if self._plan_module(key, stateful, found[1]) else layout
        saved = context.tree(name, live, self._allocate, layout)
        self._add(self._run.state, name, name, saved, live)

    def _plan_module(self, key: str, module: nn.Module, own: dict[Any, trees.Layout]) -> bool:
        """Returns False if filling it in place could change just a part of something else."""
        tensors = (model := Model(module)).tensors().values()
        filled = self._sharing_with(tensors)
        places = {kinds.place_of(tensor): name for name, tensor in filled.items()}
        shared = {address for tensor in filled.values() for address in kinds.addresses(tensor)}
        for tensor in tensors if shared else ():
            if kinds.place_of(tensor) not in places and shared & {*kinds.addresses(tensor)}:
                return False
        self.modules[id(module)] = ModelLoad(self._context, model, key, layouts=own, filled=places)
        return True

    def _sharing_with(self, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns what the load fills that has a storage in common with one of these."""
        if not (theirs := {address for tensor in tensors for address in kinds.addresses(tensor)}):
            return {}
        filled = self._context.keymap.tensors.items()
        return {name: own for name, own in filled if theirs & {*kinds.addresses(own)} - {0}}

    def _allocate(self, wanted: Wanted) -> tuple[torch.Tensor, torch.Tensor]:
        if wanted.note == "distributed" and not isinstance(wanted.live, torch.Tensor):
            # Such as an average of the weights, which is made at the first step.
            alike = {
                name: weight.holder
                for name, weight in self._model.weights.items()
                if isinstance(weight.holder, DTensor) and weight.shape == wanted.shape
            }
            namesakes = [holder for name, holder in alike.items() if wanted.key.endswith(name)]
            wanted = wanted._replace(live=next(iter(namesakes or alike.values()), None))
            if wanted.live is None:
                self._context.note(f"{wanted.key!r} was sharded, and is now whole")
        return like_live(wanted)

    def _plan_per_rank(self, on_world_change: dict[str, Policy]) -> None:
        context, saved, copies = self._context, self._context.saved, self._context.copies
        saved_size, undecided = copies.saved_size, []
        for name in self._run.per_rank:
            key, policy = schema.per_rank(name), on_world_change.get(name)
            keys = [copies.private_or_first(key)] if copies.has_own else copies.of_each_rank(key)
            if policy == "skip" and not copies.is_same_world:
                context.note(f"{key} was skipped: another number of ranks saved it")
            elif copies.is_lost and not callable(policy):
                context.note(f"{key} was lost, and is left as it is")
            elif not any(map(saved.has, keys)):
                context.misfits.missing.append(key)
            elif copies.has_own:
                self._add(self._run.per_rank, name, key, context.tree_now(keys[0]))
            elif callable(policy):
                saved.prefetch(keys)
                by_rank = [context.tree_now(own) if saved.has(own) else None for own in keys]
                self._add(self._run.per_rank, name, key, policy(by_rank, copies.rank, copies.size))
                context.note(f"{key} was converted from that of {saved_size} ranks")
            else:
                undecided.append(name)
        if undecided:
            raise CheckpointError(
                f"{saved.path}: per_rank {_names.listed(undecided)} was saved by {saved_size} "
                f"ranks, and there are now {copies.size}. Pass "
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
            self._context.misfits.missing.extend(absent)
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
        context = self._context
        if isinstance(stateful, nn.Module):
            buffers = unsaved_buffers_of(stateful, key)
            check_unsaved_buffers(context, buffers, blank=[], is_unwritten=False)
            return
        kind = context.description.kinds.get(key)
        if isinstance(stateful, torch.optim.Optimizer):
            misfit = changes.stateful_misfit(stateful, kind, {}, saved)
        elif is_scheduler(stateful) or isinstance(stateful, torch.amp.GradScaler):
            live = stateful.state_dict() if live is None else live
            misfit = changes.stateful_misfit(stateful, kind, live, saved)
            if isinstance(stateful, torch.amp.GradScaler) and saved and not live:
                context.warn(f"{key!r} was left unread, since this GradScaler is disabled")
            if not misfit and (replaced := changes.replaced_in_scheduler(stateful, live, saved)):
                context.note(f"in {key!r}, the checkpoint replaced {', '.join(replaced)}")
        else:
            return
        if misfit:
            context.misfits.mismatched[key] = misfit
            self._skipped.add(id(stateful))
            if is_scheduler(stateful):
                self._optimizers.keep_rates(stateful.optimizer)

    def _plan_added_entries(self, on_world_change: dict[str, Policy]) -> None:
        """Restores the plain entries that the run added as it went, and warns of any others.

        Only a checkpoint of ours says what its entries are.
        """
        context, saved, run = self._context, self._context.saved, self._run
        keys = (key.removeprefix(schema.layout("")) for key in saved.under(schema.LAYOUTS))
        shared = {key: key for key in keys if key.partition(".")[0] not in schema.TAKEN}
        start = context.copies.private_or_first(schema.per_rank(""))
        own = {key.removeprefix(start): key for key in saved.under(start[:-1])}
        if context.copies.is_lost:
            own = {}
        elif not context.copies.is_same_world:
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
        if is_own and not context.copies.has_own:
            return False
        try:
            saved = context.tree_now(key) if is_own else context.tree(key, None, self._allocate)
        except NotSupported:
            return False
        self._add(entries, name, label, saved)
        return True

    def finish(self, strict: bool) -> None:
        def load(stateful: Any, saved: Any) -> None:
            if id(stateful) in self.modules:
                with torch.no_grad():
                    self.modules[id(stateful)].finish(strict)
            elif id(stateful) not in self._skipped:
                self._optimizers.regroup(stateful, saved)
                self._load_stateful(stateful, saved)

        context = self._context
        restorer = Restorer(self._tensors_of_others(), load)
        at_risk = self._sharing_with(self._of_other_statefuls())
        before = digests_of([*at_risk.values()])
        for entries, name, saved in self._loaded:
            value = restorer.restored(name, entries.get(name), saved)
            if name not in entries or value is not entries[name]:
                entries[name] = value
        digests = zip(at_risk, before, digests_of([*at_risk.values()]), strict=True)
        if changed := [name for name, old, new in digests if old != new]:
            problem = (
                f"an entry shares the memory of {_names.listed(changed, 3)}, and was saved with "
                "other values"
            )
            advice = "Give the entry a copy of its own, or pass strict=False to take its values"
            context.object_to(strict, changed[0], problem, advice, "the entry's were taken")
        restorer.casts.warn(context.saved.path)
        for warning in torchdata.resume(self._run.loaders(), self._loader_generators):
            self._context.warn(warning)
        # Last, since an entry may draw numbers as it loads.
        self._restore_generators()

    def _tensors_of_others(self) -> Iterator[torch.Tensor]:
        """No plain entry may be refilled through these, whether or not the load has filled them."""
        yield from self._context.keymap.tensors.values()
        yield from (tensor for _, tensor in self._of_statefuls)
        yield from self._model.tensors().values()
        yield from self._model.unsaved_buffers().values()
        yield from self._of_other_statefuls()
        for module in self.modules.values():
            yield from module.model.unsaved_buffers().values()

    def _of_other_statefuls(self) -> Iterator[torch.Tensor]:
        """Yields what the entries that load themselves may write to."""
        yield from (tensor for owner, tensor in self._of_statefuls if owner not in self.modules)
        for _, stateful in user_state.statefuls([dict(self._run.state), dict(self._run.per_rank)]):
            if isinstance(stateful, nn.Module) and id(stateful) not in self.modules:
                tensors = itertools.chain(stateful.parameters(), stateful.buffers())
                yield from itertools.filterfalse(nn.parameter.is_lazy, tensors)

    def _load_stateful(self, stateful: Any, saved: Any) -> None:
        try:
            if isinstance(stateful, nn.Module) and isinstance(saved, dict):
                saved = _without_unloadable(stateful, saved)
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
        if self._rng is not None and self._context.copies.has_own:
            report.rng = "restored"
            if absent := generators.restore(self._rng, devices):
                self._context.warn(f"this process has no generator for {_names.listed(absent)}")
        elif self._rng is not None:
            generators.derive(self._rng, devices)
            report.rng = "derived"
            why = "the world size has changed, so each rank's"
            if self._context.copies.is_lost:
                why = "this rank's part was lost, so its"
            report.notes.append(f"{why} RNG was derived from its present stream and the checkpoint")


def _is_like_a_model(entry: object) -> bool:
    """A lazy module, or one with its own `load_state_dict`, may take state of any shape."""
    return isinstance(entry, nn.Module) and loads_as_torch_does(entry) and _can_be_mapped(entry)


def _can_be_mapped(module: nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    is_stock = getattr(module.state_dict, "__func__", None) is nn.Module.state_dict
    return is_stock and not any(nn.parameter.is_lazy(own) or own.is_meta for own in tensors)


def _without_unloadable(module: nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """Sets the buffers that are None and the 4-bit layers' quantizers. Returns what is left."""
    if not _can_be_mapped(module):
        return saved
    model, rest = Model(module), copy.copy(saved)
    device = next(iter(model.devices()), None)
    buffers = {name: saved[name].to(device) for name in saved.keys() & model.unset_buffers.keys()}
    quantizers = {name: rest.pop(name) for name in saved.keys() & model.quantizer_names()}
    model.set_unloadable(buffers | quantizers)
    return rest
