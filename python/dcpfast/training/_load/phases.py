"""The phases of a load. The ranks finish each one together, and only then start the next."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import nn

from dcpfast._io.load import different_saves
from dcpfast._tensors import devices
from dcpfast.errors import ResumeWarning
from dcpfast.stats import logger
from dcpfast.training._load.context import LoadContext
from dcpfast.training._load.entries import EntriesLoad, OnWorldChange, policies_by_name
from dcpfast.training._load.misfits import (
    Allowance,
    Misfits,
    merge_misfits,
    misfit_error,
    misfit_warning,
)
from dcpfast.training._load.model import ModelLoad
from dcpfast.training._load.optim.planning import OptimizerLoad
from dcpfast.training._load.published import blanks
from dcpfast.training._load.saved.contents import Saved, Source
from dcpfast.training._ranks import Ranks
from dcpfast.training._state import schema
from dcpfast.training._state.model.mapping import Model, listed
from dcpfast.training._state.optimizers import name_optimizers
from dcpfast.training._state.run import Run
from dcpfast.training.report import LoadReport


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
        # What was saved from an accelerator, with no live tensor to follow, goes to the current one.
        with devices.made_current(load.device):
            load.accept(ranks.decide(load.plan, load.judge))
            undo.pop_all()
            ranks.run_on_each(load.read)
            ranks.run_on_each(load.finish)
    logger.info("%s", report)
    for message in load.context.warnings:
        warnings.warn(f"{report.path}: {message}", ResumeWarning, stacklevel=3)
    return report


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
            if not context.is_same_world and saved.load.checkpoint.differing_keys():
                # Ranks that each took their own part's copy would blend them.
                context = LoadContext(Saved(source, 0, ranks.size, options.weights_only), ranks)
        self.context = context
        # A checkpoint with no description has what a wrapper's own state dict gave.
        self._optimizers = name_optimizers(run.optimizer, self._model, self.context.is_described)

    @torch.no_grad()
    def plan(self) -> tuple[str, Misfits]:
        """Returns the fingerprint of what this rank has opened, and what does not fit."""
        context, run, model, options = self.context, self._run, self._model, self._options
        # First, since these may be collectives, which a rank that has failed would not join.
        templates = run.states_of(run.state)
        others = [options.optim_key, schema.OWN, *run.state]
        self._weights = ModelLoad(context, model, options.model_key, others, self._blank)
        self._states = OptimizerLoad(
            context, model, self._weights, self._optimizers, options.optim_key
        )
        self._entries = EntriesLoad(context, run, model, self._states, templates, self._policies)
        self._fill = context.prepare()
        report = context.report
        found = Misfits(report.missing, self._weights.spare, report.mismatched, self._states.unread)
        return context.saved.load.checkpoint.fingerprint, found

    def judge(self, of_ranks: list[tuple[str, Misfits]]) -> Misfits:
        saved, options = self.context.saved, self._options
        if others := [
            rank for rank, (opened, _) in enumerate(of_ranks) if opened != of_ranks[0][0]
        ]:
            what = "saves" if saved.format == "dcp" else "files"
            raise different_saves(saved.path, f"rank 0 and ranks {others}", what)
        found = merge_misfits([found for _, found in of_ranks])
        refused = self._allowance.without_excused(found, self._weights.prefix)
        if options.strict and not refused.is_fit:
            raise misfit_error(refused, saved, self._weights, options.optim_key)
        return found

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
    def read(self) -> None:
        self._model.prepare_for_load()
        self._weights.initialize_blanks()
        self._fill()
        self._weights.check_ties(self._options.strict)
        self.context.saved.load.log()
        self.context.report.verified = self.context.saved.load.stats.verified

    def finish(self) -> None:
        self._weights.finish(self._options.strict)
        self._states.finish()
        self._entries.finish()
