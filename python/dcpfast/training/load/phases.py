"""The phases of a load. The ranks finish each one together, and only then start the next."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import different_saves
from dcpfast._io.ranks import Ranks
from dcpfast._tensors import devices
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training.load import naming
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.entries import EntriesLoad, OnWorldChange
from dcpfast.training.load.gradients import GradientsLoad
from dcpfast.training.load.grids import Offer, Part, share_out
from dcpfast.training.load.keymap import Misfits
from dcpfast.training.load.misfits import Allowance, merge_misfits, misfit_error, misfit_warning
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.load.optim.elementwise import Elementwise
from dcpfast.training.load.optim.masters import MastersLoad
from dcpfast.training.load.optim.planning import OptimizerLoad
from dcpfast.training.load.published.blanks import Blanks
from dcpfast.training.load.rank_copies import RankCopies
from dcpfast.training.load.replicas import SharedReads
from dcpfast.training.load.saved.contents import Source
from dcpfast.training.report import LoadReport
from dcpfast.training.state import schema
from dcpfast.training.state.fingerprints import Partial
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.optimizers import name_optimizers
from dcpfast.training.state.run import Run


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    weights_only: bool = True
    on_world_change: OnWorldChange = None
    model_key: str = schema.MODEL
    optim_key: str = schema.OPTIM
    allow_missing: Iterable[str] = ()
    allow_unexpected: Iterable[str] = ()


def load_run(
    source: Callable[[], Source], run: Run, options: LoadOptions, ranks: Ranks
) -> LoadReport:
    """Takes three rounds of collectives, and three more if ranks pass tensors to each other.

    `source` is called within the first, so that its error too is raised on every rank.
    """
    with collector_paused():
        report, messages = _load(source, run, options, ranks)
    logger.info("%s", report)
    for message in messages:
        warnings.warn(f"{report.path}: {message}", ResumeWarning, stacklevel=3)
    return report


def _load(
    source: Callable[[], Source], run: Run, options: LoadOptions, ranks: Ranks
) -> tuple[LoadReport, list[str]]:
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as until_done:
        load = _RankLoad(run, options, ranks, undo, until_done)
        found, part = ranks.decide_for_each(lambda: load.plan(source), load.reduce)
        report = load.accept(found)
        if part is not None:
            ranks.run_on_each(lambda: load.take_share(part))
        undo.pop_all()
        if part is not None:
            ranks.run_on_each(load.read)
            # Its errors come first: a check would only trip over what a failed rank passed on.
            ranks.run_on_each(load.pass_on)
        report.verified = ranks.decide(lambda: load.check(part is not None), _least_verified)
        ranks.run_on_each(load.finish)
    return report, load.context.warnings


def _least_verified(of_ranks: list[str]) -> str:
    """What a rank did not read was verified by the rank that did."""
    return "partly" if "partly" in of_ranks else of_ranks[0]


class _RankPlan(NamedTuple):
    fingerprint: str
    """Of what the rank has opened."""
    misfits: Misfits
    offer: Offer
    skipped: dict[str, Partial]
    has_run_hooks: bool


@dataclasses.dataclass
class _RankLoad:
    """One rank's load, by phase. Nothing is filled until every rank has planned."""

    _run: Run
    _options: LoadOptions
    _ranks: Ranks
    _undo: contextlib.ExitStack
    _until_done: contextlib.ExitStack

    @torch.no_grad()
    def plan(self, source: Callable[[], Source]) -> _RankPlan:
        run, options = self._run, self._options
        run.check()
        # First, since these may be collectives, which a rank that has failed would not join.
        templates = run.states_of(run.state)
        self._allowance = Allowance(options.allow_missing, options.allow_unexpected)
        copies = RankCopies(source(), self._ranks, options.weights_only)
        self._blanks = Blanks(run.model)
        self._undo.callback(self._blanks.dematerialize)
        model = Model(run.model)
        # What was on an accelerator, and has no live tensor to follow, goes to the current one.
        self._until_done.enter_context(devices.made_current(next(iter(model.devices()), None)))
        self.context = context = LoadContext(copies)
        self._match(model, templates)
        self._blanks.check_base_is_loaded(context, self._weights)
        targets = context.decoder.take(context.keymap.targets())
        self._replicas = SharedReads(copies, targets, self._ranks)
        self._reads = copies.saved.reads_for(self._replicas.unshared)
        fingerprint, skipped = copies.saved.load.checkpoint.fingerprint, self._weights.skipped
        offer = self._replicas.offer
        return _RankPlan(
            fingerprint, context.misfits, offer, skipped.partials, context.has_run_hooks
        )

    def _match(self, model: Model, templates: dict[str, object]) -> None:
        context, run, options, saved = self.context, self._run, self._options, self.context.saved
        # A checkpoint with no description has what a wrapper's own state dict gave.
        optimizers = name_optimizers(run.optimizer, model, context.is_described)
        prefix, others = options.model_key, [options.optim_key, schema.OWN, *run.state]
        if prefix == schema.MODEL:
            prefix = naming.find_prefix(saved, model)
            context.misfits.unexpected.extend(naming.keys_beside(saved, prefix, others))
        self._weights = weights = ModelLoad(context, model, prefix, others)
        context.report.weights = len(weights.filled)
        context.report.renamed = {name: key for name, key in weights.spelled.items() if key != name}
        if model.regroups_buckets():
            context.note(
                "DDP regroups its gradient buckets after its first backward, and from three ranks "
                "on the grouping changes how sums are rounded, so the run may not go on bit for "
                "bit. With find_unused_parameters=True and no static_graph in both runs, it does"
            )
        self._masters, elementwise = MastersLoad(context, weights), Elementwise(context, weights)
        self._states = OptimizerLoad(context, weights, elementwise, optimizers, options.optim_key)
        self._gradients = GradientsLoad(context, run, weights, elementwise)
        self._entries = EntriesLoad(
            context, run, model, self._states, templates, options.on_world_change
        )
        self._modules = [weights, *self._entries.modules.values()]
        context.end_planning()

    def reduce(self, plans: list[_RankPlan]) -> list[tuple[Misfits, Part | None]]:
        """The parts are None if no rank has anything that others may hold too."""
        saved, options = self.context.saved, self._options
        first = plans[0].fingerprint
        if others := [rank for rank, plan in enumerate(plans) if plan.fingerprint != first]:
            what = "saves" if saved.format == "dcp" else "files"
            raise different_saves(saved.path, f"rank 0 and ranks {others}", what)
        found = merge_misfits([plan.misfits for plan in plans])
        absent, differing = self._weights.skipped.misfits(plan.skipped for plan in plans)
        found.unexpected.extend(absent)
        found.mismatched.update(differing)
        refused = self._allowance.without_excused(found, self._weights.prefix)
        outcome = "nothing was changed"
        if any(plan.has_run_hooks for plan in plans):
            outcome += " but the modules whose load hooks have run"
        # Training on from another base is no partial load, so `strict` does not excuse it.
        if key := next((key for key in differing if key in refused.mismatched), None):
            more = f". So it is with {len(differing) - 1} more weights" * (len(differing) > 1)
            raise CheckpointError(
                f"{saved.path}: {key} was {differing[key]}{more}. {outcome.capitalize()}. First "
                "load the base that the run began with",
                str(saved.path),
                key,
            )
        if options.strict and not refused.is_fit:
            raise misfit_error(refused, saved, self._weights, options.optim_key, outcome)
        return [(found, part) for part in share_out([plan.offer for plan in plans])]

    def accept(self, found: Misfits) -> LoadReport:
        context, report = self.context, self.context.report
        report.missing, report.unexpected, report.mismatched, unread = found
        refused = self._allowance.without_excused(found, self._weights.prefix)
        has_none = not report.weights and bool(self._weights.model.weights)
        if refused.unexpected or refused.mismatched or (refused.missing and not report.weights):
            context.warnings.append(misfit_warning(refused, has_loaded=report.weights > 0))
        elif has_none and not found.is_fit and self._options.strict:
            context.warnings.append("every misfit was allowed, but no weight was loaded at all")
        if unread:
            self._states.warn_of_unread(unread)
        return report

    @torch.no_grad()
    def take_share(self, part: Part) -> None:
        self._reads += self._replicas.take_share(part)

    @torch.no_grad()
    def read(self) -> None:
        for module in self._modules:
            module.model.prepare_for_load()
        self._blanks.initialize(self.context, self._weights)
        self.context.saved.fill(self._reads)
        self.context.decoder.fill()

    def pass_on(self) -> None:
        self._replicas.pass_on()

    @torch.no_grad()
    def check(self, is_filled: bool) -> str:
        if not is_filled:
            self.read()
        (load := self.context.saved.load).log()
        for module in self._modules:
            module.check_ties(self._options.strict)
        self._masters.check_order()
        return load.stats.verified

    def finish(self) -> None:
        with torch.no_grad():
            self._weights.finish(self._options.strict)
        self._states.finish()
        self._entries.finish(self._options.strict)
        # After the entries, since an optimizer's `load_state_dict` may clear them.
        self._gradients.finish()
