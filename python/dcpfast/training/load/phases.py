"""The phases of a load. The ranks finish each one together, and only then start the next."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from dcpfast._io.load import different_saves
from dcpfast._io.ranks import Ranks
from dcpfast._tensors import devices
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.entries import EntriesLoad, OnWorldChange, policies_by_name
from dcpfast.training.load.misfits import (
    Allowance,
    Misfits,
    merge_misfits,
    misfit_error,
    misfit_warning,
)
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.load.optim.planning import OptimizerLoad
from dcpfast.training.load.published import blanks
from dcpfast.training.load.replicas import ReplicatedTargets
from dcpfast.training.load.rings import Seats, assign_seats
from dcpfast.training.load.saved.contents import Saved, Source
from dcpfast.training.report import LoadReport
from dcpfast.training.state import schema
from dcpfast.training.state.fingerprints import Partial
from dcpfast.training.state.model.mapping import Model, listed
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
    """`source` is called within the first phase, so that its error too is raised on every rank."""
    with contextlib.ExitStack() as undo:
        load = ranks.run_on_each(lambda: _RankLoad(source(), run, options, ranks, undo))
        report = load.context.report
        # What was on an accelerator, and has no live tensor to follow, goes to the current one.
        with devices.made_current(load.device):
            found, seats = ranks.decide_for_each(load.plan, load.judge)
            load.accept(found)
            fill = ranks.run_on_each(lambda: load.prepare(seats))
            undo.pop_all()
            report.verified = ranks.decide(lambda: load.read(fill), _least_verified)
            ranks.run_on_each(load.pass_on)
            ranks.run_on_each(load.finish)
    logger.info("%s", report)
    for message in load.context.warnings:
        warnings.warn(f"{report.path}: {message}", ResumeWarning, stacklevel=3)
    return report


def _least_verified(of_ranks: list[str]) -> str:
    """What a rank did not read was verified by the rank that did."""
    return "partly" if "partly" in of_ranks else of_ranks[0]


class _Plan(NamedTuple):
    fingerprint: str
    """Of what the rank has opened."""
    found: Misfits
    replicated: list[bytes]
    skipped: dict[str, Partial]


class _RankLoad:
    """One rank's load, by phase. Nothing changes until every rank has planned."""

    def __init__(
        self,
        source: Source,
        run: Run,
        options: LoadOptions,
        ranks: Ranks,
        undo: contextlib.ExitStack,
    ) -> None:
        run.check()
        self._run, self._options = run, options
        self._policies = policies_by_name(options.on_world_change, run.per_rank)
        self._allowance = Allowance(options.allow_missing, options.allow_unexpected)
        saved = Saved(source, ranks.rank, ranks.size, options.weights_only)
        # A run is resumed into a model that has been set up, but it starts from published weights.
        roots = listed(run.model, nn.Module, "model")
        self._blank = set() if saved.format == "dcp" else blanks.materialize(roots)
        undo.callback(blanks.dematerialize, roots, self._blank)
        self._model = Model(run.model)
        self.device = next(iter(self._model.devices()), None)
        with devices.made_current(self.device):
            context = LoadContext(saved, ranks)
            if not context.is_same_world and saved.differing_keys:
                # Ranks that each took their own part's copy would blend them.
                context = LoadContext(Saved(source, 0, ranks.size, options.weights_only), ranks)
        self.context = context
        # A checkpoint with no description has what a wrapper's own state dict gave.
        self._optimizers = name_optimizers(run.optimizer, self._model, self.context.is_described)

    @torch.no_grad()
    def plan(self) -> _Plan:
        context, run, model, options = self.context, self._run, self._model, self._options
        # First, since these may be collectives, which a rank that has failed would not join.
        templates = run.states_of(run.state)
        others = [options.optim_key, schema.OWN, *run.state]
        self._weights = ModelLoad(context, model, options.model_key, others, self._blank)
        self._states = OptimizerLoad(
            context, model, self._weights, self._optimizers, options.optim_key
        )
        self._entries = EntriesLoad(context, run, model, self._states, templates, self._policies)
        self._targets = ReplicatedTargets(context.saved, context.all_targets(), context.ranks)
        report = context.report
        found = Misfits(report.missing, self._weights.spare, report.mismatched, self._states.unread)
        fingerprint, skipped = context.saved.load.checkpoint.fingerprint, self._weights.skipped
        return _Plan(fingerprint, found, self._targets.digests(), skipped.partials)

    def judge(self, plans: list[_Plan]) -> list[tuple[Misfits, Seats]]:
        saved, options = self.context.saved, self._options
        if others := [n for n, it in enumerate(plans) if it.fingerprint != plans[0].fingerprint]:
            what = "saves" if saved.format == "dcp" else "files"
            raise different_saves(saved.path, f"rank 0 and ranks {others}", what)
        found = merge_misfits([it.found for it in plans])
        absent, differing = self._weights.skipped.misfits(it.skipped for it in plans)
        found.unexpected.extend(absent)
        found.mismatched.update(differing)
        refused = self._allowance.without_excused(found, self._weights.prefix)
        # Training on from another base is no partial load, so `strict` does not excuse it.
        if key := next((it for it in differing if it in refused.mismatched), None):
            more = f". So it is with {len(differing) - 1} more weights" * (len(differing) > 1)
            raise CheckpointError(
                f"{saved.path}: {key} was {differing[key]}{more}. Nothing was changed. First load "
                "the base that the run began with",
                str(saved.path),
                key,
            )
        if options.strict and not refused.is_fit:
            raise misfit_error(refused, saved, self._weights, options.optim_key)
        return [(found, seats) for seats in assign_seats([it.replicated for it in plans])]

    def accept(self, found: Misfits) -> None:
        report = self.context.report
        report.missing, report.unexpected, report.mismatched, unread = found
        refused = self._allowance.without_excused(found, self._weights.prefix)
        if refused.unexpected or refused.mismatched or (refused.missing and not report.weights):
            self.context.warnings.append(misfit_warning(refused, has_loaded=report.weights > 0))
        elif (
            not found.is_fit and not report.weights and self._model.weights and self._options.strict
        ):
            self.context.warnings.append(
                "every misfit was allowed, but no weight was loaded at all"
            )
        if unread:
            self._states.warn_of_unread(unread)

    @torch.no_grad()
    def prepare(self, seats: Seats) -> Callable[[], None]:
        """Checks the files of what this rank is to read, and returns the function that reads it."""
        return self.context.saved.prepare(self._targets.own_share(seats))

    @torch.no_grad()
    def read(self, fill: Callable[[], None]) -> str:
        self._model.prepare_for_load()
        self._weights.initialize_blanks()
        fill()
        self.context.saved.load.log()
        return self.context.saved.load.stats.verified

    @torch.no_grad()
    def pass_on(self) -> None:
        self._targets.pass_on()
        self._weights.check_ties(self._options.strict)

    def finish(self) -> None:
        self._weights.finish(self._options.strict)
        self._states.finish()
        self._entries.finish()
