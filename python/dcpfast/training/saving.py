"""`dcpfast.save`."""

import functools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dcpfast._io.groups import ranks_of
from dcpfast._io.options import PathLike, StorageOptions, WriterOptions, locate, parse_options
from dcpfast._io.ranks import Ranks
from dcpfast._io.save import Save
from dcpfast._io.writing import audit_live
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.training.save import writing
from dcpfast.training.save.plan import Planner
from dcpfast.training.save.sharing import Shares
from dcpfast.training.save.skipping import FrozenBase
from dcpfast.training.save.writing import Destination
from dcpfast.training.state import gradients
from dcpfast.training.state.contents import Item, live_items
from dcpfast.training.state.model.mapping import Model, check_between_steps
from dcpfast.training.state.optimizers import Optimizers
from dcpfast.training.state.run import Run

__all__ = ["save"]

_planners: "weakref.WeakKeyDictionary[Ranks, Planner]" = weakref.WeakKeyDictionary()
_planner_of_one_rank = Planner()


def save(
    path: PathLike,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizers = None,
    *,
    state: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    rng: bool = True,
    skip_frozen: bool = False,
    process_group: dist.ProcessGroup | None = None,
    writer_options: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Save a training run so that `load` resumes it exactly. Every rank calls it, between steps.

    The result is an ordinary checkpoint with keys `model.*` and `optim.*`, and replaces any that
    is at `path` atomically. Nothing is gathered, and the run is not altered.

    With an optimizer, it also saves each gradient that no update has used. It refuses a gradient
    that is not zero where it cannot tell: with master weights, with an optimizer's step inside a
    graph, or with an optimizer that was made before dcpfast was imported and has not stepped since.

    Args:
        path: A local or mounted directory, or an s3://, gs:// or az:// URL.
        model: A module under any of torch's wrappers, or a list of this rank's pipeline stages.
        optimizer: One, or a list.
        state: By name, `Stateful` objects or plain values that are the same on every rank.
        per_rank: The same, for what is each rank's own, such as the position of a data loader.
        rng: Whether to save each rank's global random generators.
        skip_frozen: Leave out the parameters that need no gradient. A load then checks that the
            model has the same ones already.
        process_group: The ranks that save. By default, all.
        writer_options: Arguments of `FastWriter`, such as `thread_count` or `direct_io`.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Raises:
        CheckpointError: On every rank. The checkpoint that was at `path` is still there.
    """
    check_between_steps(model, "dcpfast.save")
    ranks = ranks_of(process_group)
    run = Run.of(model, optimizer, state, per_rank, rng)
    base = FrozenBase(run, ranks) if skip_frozen else None
    saves: list[Save] = []

    def take() -> list[Item]:
        options = parse_options(WriterOptions, writer_options)
        destination = Destination(locate(path, storage_options), options)
        saves.append(destination.opened(ranks.size, is_blocking=True))
        if ranks.rank == 0 or not options.shared_filesystem:
            saves[0].destination.check()
        if (mapped := Model(model)).hides_gradients() and run.has_optimizers():
            raise CheckpointError(f"nothing was saved: {gradients.ARE_HIDDEN}")
        items = live_items(run, mapped, ranks.rank)
        return base.left_out_of(items) if base else items

    planner = _planners.setdefault(ranks, Planner()) if ranks.size > 1 else _planner_of_one_rank
    planned = planner.plan(take, ranks)
    assert planned is not None
    snapshot = functools.cache(planned.snapshot.resolved)
    plan = planned.plan.settled(snapshot, ranks)
    shares = Shares(writing.writes_of(snapshot(), plan), plan)
    written = writing.write(saves[0], plan, planned.token, ranks, shares, audit=audit_live)
    saves[0].log()
    for message in written.warnings:
        warnings.warn(message, ResumeWarning, stacklevel=2)
