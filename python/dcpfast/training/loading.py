"""`dcpfast.load`."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dcpfast import _native
from dcpfast._io import conversion
from dcpfast._io.groups import ranks_of
from dcpfast._io.options import (
    PathLike,
    ReaderOptions,
    StorageOptions,
    WriterOptions,
    locate,
    native_context,
    parse_options,
)
from dcpfast._io.team import Team
from dcpfast.errors import CheckpointError
from dcpfast.training.checkpointer.resuming import Resumption
from dcpfast.training.folder import RunFolder
from dcpfast.training.load.entries import OnWorldChange
from dcpfast.training.load.phases import LoadOptions, load_run
from dcpfast.training.load.saved.contents import Source
from dcpfast.training.load.saved.renaming import Rename
from dcpfast.training.report import LoadReport
from dcpfast.training.state import schema
from dcpfast.training.state.model.mapping import check_between_steps
from dcpfast.training.state.optimizers import Optimizers
from dcpfast.training.state.run import Run

__all__ = ["load"]


def load(
    path: PathLike,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizers = None,
    *,
    state: MutableMapping[str, Any] | None = None,
    per_rank: MutableMapping[str, Any] | None = None,
    rng: bool | None = None,
    strict: bool = True,
    rename: Rename = None,
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
    weights_only: bool = True,
    on_world_change: OnWorldChange = None,
    model_key: str = schema.MODEL,
    optim_key: str = schema.OPTIM,
    process_group: dist.ProcessGroup | None = None,
    reader_options: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Resume a run, or start from published weights. Every rank calls it, and reads its own parts.

    In `state` and `per_rank`, a module is matched as the model is, and any other `Stateful` is
    given its state. A tensor or an array of the saved shape is refilled, and so is a mutable object
    of the saved class. Anything else is replaced, as is a tensor that shares a module's memory. An
    entry that only the checkpoint has is added, unless it was a `Stateful`, which gives a warning.

    The model's load pre-hooks run once, before it is filled. What they do to their modules stays
    even if the load is then refused. Post-hooks and overrides of `load_state_dict` run only on what
    fits. A buffer must have its saved shape or be None, so a quantization observer needs one
    forward before the load.

    The checkpoint decides which parameters have optimizer state. That state is cast only if it had
    its parameter's dtype, and that dtype has changed. A `torch.save` file's optimizer may be keyed
    by index, if this one has the same groups in the same order.

    Args:
        path: What `save` or torch's own recipe wrote, a Hugging Face folder, or any other
            checkpoint that the tools read. A run's root means its newest checkpoint.
        model: A module under any of torch's wrappers, or a list of this rank's pipeline stages.
        optimizer: One, or a list. It ends with the saved state, settings and gradients, and no
            others.
        state: By name, `Stateful` objects or plain values. It is updated in place.
        per_rank: The same, for what is each rank's own.
        rng: Whether to set the global random generators. By default they are set unless only a
            model is passed.
        strict: If false, what is missing, unexpected or of the wrong shape is only reported.
        rename: Prefixes of saved keys and what replaces them, as in `{"bert.": ""}`, or a function
            from a saved key to its new name. A weight's optimizer state follows it.
        allow_missing: Shell patterns of the keys that the checkpoint may lack, as of a new head.
        allow_unexpected: The same for saved keys that the model may lack. A weight that was saved
            in another shape is left as it is if both lists allow it.
        weights_only: If false, non-tensor values may be any pickle, which can run code.
        on_world_change: What to do with `per_rank` if another number of ranks saved it: "skip",
            a function `(saved_by_rank, rank, world_size)` that returns this rank's state, or a
            dict of those by name. After a rescue that lost ranks, a function is called on those
            ranks, with None in `saved_by_rank` for each of them.
        model_key: The prefix of the model's keys.
        optim_key: The prefix of the optimizers' keys.
        process_group: The ranks that load. By default, all.
        reader_options: Arguments of `FastReader`, such as `thread_count` or `direct_io`.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Raises:
        CheckpointError: On every rank. If the checkpoint does not fit, nothing has been changed;
            if it is damaged, the weights and the optimizer's state are undefined.
    """
    check_between_steps(model, "dcpfast.load")

    if rng is None:
        rng = any(part is not None for part in (optimizer, state, per_rank))

    def source(path: PathLike = path) -> Source:
        options = parse_options(ReaderOptions, reader_options)
        return Source(locate(path, storage_options), options, only_dcp=False, rename=rename)

    run, ranks = Run.of(model, optimizer, state, per_rank, rng), ranks_of(process_group)
    options = LoadOptions(
        strict, weights_only, on_world_change, model_key, optim_key, allow_missing, allow_unexpected
    )
    try:
        return load_run(source, run, options, ranks)
    except FileNotFoundError as error:
        # A run's root is no checkpoint, which a load finds before it changes anything.
        location, reader_settings, *_ = source()
        folder = RunFolder(location, WriterOptions(), keep=None, keep_every=None)
        if str(error.filename) != str(location.absolute().path):
            raise
        if ranks.run_on_first(lambda: _is_a_frameworks(folder)):
            step = _step_of_framework(location, Team(process_group))
            return load_run(lambda: source(step), run, options, ranks)
        if not ranks.run_on_first(lambda: _has_steps(folder)):
            raise
    _, report = Resumption(folder, ranks, None, is_exact=rng).load(
        run, options, reader_settings, rename
    )
    assert report is not None
    return report


def _has_steps(folder: RunFolder) -> bool:
    try:
        return folder.catalog.search(None, set()).get("found") is not None
    except (CheckpointError, OSError):
        return False


def _is_a_frameworks(folder: RunFolder) -> bool:
    try:
        return folder.catalog.is_a_frameworks()
    except OSError:
        return False


def _step_of_framework(root: _native.Location, team: Team) -> str:
    found = conversion.parsed(_native.latest(root, native_context(None), team))
    if step := conversion.newest_step(found, str(root), team.rank > 0 or not found["path"]):
        return step
    # It must not pass for a run that has yet to start, as a FileNotFoundError would.
    reasons = (f"{step['name']}: {step['reason']}" for step in found["passed_over"])
    raise CheckpointError("\n  ".join([f"{root}: none of its steps loads", *reasons]), str(root))
