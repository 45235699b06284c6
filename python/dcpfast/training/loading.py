"""`dcpfast.load`."""

import dataclasses
import warnings
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.planner import LoadPlan

from .. import _options
from .._options import PathLike
from ..errors import ResumeWarning
from ..stats import logger
from . import _entries, _findings, _keys, _load_entries, _model, _optimizers
from ._findings import Findings
from ._load_entries import EntriesLoad, OnWorldChange
from ._load_model import ModelLoad
from ._load_optimizers import OptimizerLoad
from ._ranks import Ranks
from ._reading import Reading
from ._saved_directory import SavedDirectory
from ._saved_file import SavedFile
from ._snapshot import Run
from .report import LoadReport

__all__ = ["load"]


def load(
    path: PathLike,
    model: nn.Module | Sequence[nn.Module],
    optimizer: _optimizers.Optimizers = None,
    *,
    state: MutableMapping[str, Any] | None = None,
    per_rank: MutableMapping[str, Any] | None = None,
    rng: bool = True,
    strict: bool = True,
    weights_only: bool = True,
    on_world_change: OnWorldChange = None,
    model_key: str = _keys.MODEL,
    optim_key: str = _keys.OPTIM,
    process_group: dist.ProcessGroup | None = None,
) -> LoadReport:
    """Resume a training run. Every rank calls it, and reads only its own parts.

    Args:
        path: What `save` or torch's own recipe wrote, or a `torch.save` file.
        model: A module under any of torch's wrappers, or a list of this rank's pipeline stages.
        optimizer: One, or a list. It ends with the saved state and settings, and no other state.
        state: By name, `Stateful` objects or plain values. It is updated in place.
        per_rank: The same, for what is each rank's own.
        rng: Whether to set the global random generators.
        strict: If false, what is missing, unexpected or of the wrong shape is only reported.
        weights_only: If false, non-tensor values may be any pickle, which can run code.
        on_world_change: What to do with `per_rank` if another number of ranks saved it: "skip",
            a function `(saved_by_rank, rank, world_size)` that returns this rank's state, or a
            dict of those by name.
        model_key: The prefix of the model's keys.
        optim_key: The prefix of the optimizers' keys.
        process_group: The ranks that load. By default, all.

    Raises:
        CheckpointError: On every rank. If the checkpoint does not fit, nothing has been changed;
            if it is damaged, the weights and the optimizer's state are undefined.
    """
    _model.check_between_steps(model, "dcpfast.load")
    options = Options(strict, weights_only, on_world_change, model_key, optim_key)
    return read(path, Run.of(model, optimizer, state, per_rank, rng), options, Ranks(process_group))


@dataclasses.dataclass(frozen=True)
class Options:
    strict: bool = True
    weights_only: bool = True
    on_world_change: OnWorldChange = None
    model_key: str = _keys.MODEL
    optim_key: str = _keys.OPTIM


def read(path: PathLike, run: Run, options: Options, ranks: Ranks) -> LoadReport:
    load = ranks.each(lambda: _Load(path, run, options, ranks))
    report = load.reading.report
    report.missing, report.unexpected, report.mismatched = ranks.decide(load.plan, load.judge)
    ranks.each(load.read)
    ranks.each(load.finish)
    logger.info("%s", report)
    for message in load.reading.warnings:
        warnings.warn(f"{report.path}: {message}", ResumeWarning, stacklevel=3)
    return report


class _Load:
    """One rank's load, by phase. Nothing changes until every rank has planned."""

    def __init__(self, path: PathLike, run: Run, options: Options, ranks: Ranks) -> None:
        run.check()
        self._run, self._options = run, options
        self._policies = _load_entries.policies(options.on_world_change, run.per_rank)
        self._model = _model.Model(run.model)
        self._optimizers = _optimizers.named(run.optimizer, self._model)
        local = _options.local_path(path)
        kind = SavedFile if local.is_file() else SavedDirectory
        self.reading = Reading(kind(local, options.weights_only), ranks)

    @torch.no_grad()
    def plan(self) -> tuple[LoadPlan, Findings]:
        reading, run, model, options = self.reading, self._run, self._model, self._options
        # First, since these may be collectives, which a rank that has failed would not join.
        templates = {name: _entries.state_of(entry) for name, entry in run.state.items()}
        others = [options.optim_key, _keys.OWN, *run.state]
        self._weights = ModelLoad(reading, model, options.model_key, others)
        self._states = OptimizerLoad(
            reading, model, self._weights, self._optimizers, options.optim_key
        )
        self._entries = EntriesLoad(reading, run, model, templates, self._policies)
        self._fill = reading.saved.prepare(reading.targets)
        found = Findings(reading.report.missing, self._weights.spare, reading.report.mismatched)
        return reading.saved.identity(), found

    def judge(self, of_ranks: list[tuple[LoadPlan, Findings]]) -> Findings:
        saved, options = self.reading.saved, self._options
        saved.check_identities([identity for identity, _ in of_ranks])
        found = _findings.merged([found for _, found in of_ranks])
        if options.strict and any(found):
            raise _findings.error(found, saved, self._weights.prefix, options.optim_key)
        return found

    @torch.no_grad()
    def read(self) -> None:
        self._model.prepare_for_load()
        self._fill()
        self._weights.check_ties(self._options.strict)
        self.reading.report.verified = self.reading.saved.verified

    def finish(self) -> None:
        self._weights.finish()
        self._states.finish()
        self._entries.finish(self._states)
