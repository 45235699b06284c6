"""`dcpfast.save`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dcpfast._io.groups import ranks_of
from dcpfast._io.options import PathLike, StorageOptions, WriterOptions, locate, parse_options
from dcpfast.errors import ResumeWarning
from dcpfast.training.save.skipping import FrozenBase
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.save.writing import Destination, PlannedSave
from dcpfast.training.state.model.mapping import check_between_steps
from dcpfast.training.state.optimizers import Optimizers
from dcpfast.training.state.run import Run

__all__ = ["save"]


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

    def prepare() -> tuple[Destination, Snapshot]:
        options = parse_options(WriterOptions, writer_options)
        return Destination(locate(path, storage_options), options), Snapshot.of(run).resolved()

    destination, snapshot = ranks.run_on_each(prepare)
    if skip_frozen:
        snapshot = FrozenBase(run, ranks).left_out_of(snapshot)
    saved = PlannedSave(destination, snapshot, ranks).write()
    saved.save.log()
    for message in saved.warnings:
        warnings.warn(message, ResumeWarning, stacklevel=2)
