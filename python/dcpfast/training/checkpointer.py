"""`dcpfast.Checkpointer`."""

import contextlib
import functools
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from torch import nn

from dcpfast import _native
from dcpfast._io.options import (
    PathLike,
    ReaderOptions,
    WriterOptions,
    locate,
    native_context,
    parse_options,
)
from dcpfast.errors import (
    CheckpointError,
    CorruptCheckpoint,
    IncompleteCheckpoint,
    NotSupported,
    ResumeWarning,
)
from dcpfast.stats import logger
from dcpfast.training._load.entries import OnWorldChange
from dcpfast.training._load.phases import LoadOptions, Source, load_run
from dcpfast.training._manager import signals
from dcpfast.training._manager.background import BackgroundSaver, Retention
from dcpfast.training._manager.rescue import Rescue, RescueSettings
from dcpfast.training._manager.updates import Gradients, OptimizerSteps
from dcpfast.training._manager.watchdog import Watchdog
from dcpfast.training._ranks import Ranks
from dcpfast.training._state.digests import digest_of
from dcpfast.training._state.model.mapping import check_between_steps
from dcpfast.training._state.optimizers import NamedOptimizer, Optimizers
from dcpfast.training._state.run import Run
from dcpfast.training._state.wrapping import list_optimizers
from dcpfast.training.report import LoadReport

__all__ = ["Checkpointer"]


class _Guard(NamedTuple):
    """What watches over training inside the `with` block."""

    updates: OptimizerSteps
    rescue: Rescue
    watchdog: Watchdog


class Checkpointer:
    """Saves a run in the background, resumes it, and rescues its last step if it crashes.

    Every rank makes one, and makes the same calls on it:

        checkpointer = Checkpointer(root, model, optimizer, every=500, keep=3)
        start = checkpointer.resume()
        with checkpointer:
            for step in range(start, total):
                train_one_step()
                checkpointer.step()

    Inside the block, SIGTERM ends in a checkpoint and `SystemExit(143)`.

    Args:
        root: The directory of this run's checkpoints.
        model, optimizer, state, per_rank: As for `dcpfast.save`.
        every: Save after every so many steps. By default, only when `save` is called.
        keep: Delete all but this many of the newest checkpoints. By default, none is deleted.
        keep_every: Also keep those whose step is a multiple of this.
        rescue: When an exception leaves the block, write the last completed step. This needs an
            optimizer, and is experimental on accelerators.
        deadline: The most seconds that a rescue may take, or a SIGTERM wait for a step to end.
        writer_options: Arguments of `FastWriter` for saves and rescues, such as `thread_count`.
        reader_options: Arguments of `FastReader` for `resume`.

    Attributes:
        report: What `resume` loaded; None if it loaded nothing.
    """

    def __init__(
        self,
        root: PathLike,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizers = None,
        *,
        state: MutableMapping[str, Any] | None = None,
        per_rank: MutableMapping[str, Any] | None = None,
        every: int | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        rescue: bool = True,
        deadline: float = 60.0,
        writer_options: Mapping[str, Any] | None = None,
        reader_options: Mapping[str, Any] | None = None,
    ) -> None:
        for name, count in {"every": every, "keep": keep, "keep_every": keep_every}.items():
            if count is not None and (type(count) is not int or count < 1):
                raise CheckpointError(f"{name} must be a positive integer or None, not {count!r}")
        if not isinstance(deadline, int | float) or not 0 < deadline < 1e6:
            raise CheckpointError(
                f"deadline must be a positive number of seconds, not {deadline!r}"
            )
        self._writer_options = writing = parse_options(WriterOptions, writer_options)
        self._reader_options = parse_options(ReaderOptions, reader_options)
        if writing.stock_file_names or not writing.shared_filesystem or not writing.overwrite:
            raise NotSupported(
                "a Checkpointer's writer_options cannot have stock_file_names=True, "
                "shared_filesystem=False or overwrite=False: its rescue, its retention and its "
                "replacing of a damaged step need the defaults"
            )
        location = writing.applied_to(locate(root))
        self._root = location.path
        self._catalog = _native.Catalog(location, native_context(writing.thread_count))
        self._run = Run.of(model, optimizer, state, per_rank, rng=True)
        self._run.check()
        self._every, self._deadline = every, deadline
        self._rescues = rescue and bool(list_optimizers(optimizer))
        self._ranks = Ranks.on_a_new_group()
        self._retention = Retention(keep, keep_every)
        self._saves = BackgroundSaver(self._catalog, writing, self._ranks, self._retention)
        self._must_resume = self._ranks.run_on_first(self._catalog.has_checkpoints)
        self._step = self._updates_at_step = 0
        self._guard: _Guard | None = None
        self._has_stopped = self._left_mid_step = self._has_unused_gradients = False
        self.report: LoadReport | None = None

    def resume(
        self,
        *,
        strict: bool = True,
        weights_only: bool = True,
        on_world_change: OnWorldChange = None,
    ) -> int:
        """Load the newest whole checkpoint, and return its number of completed steps.

        With no checkpoint it returns 0. One that is incomplete or damaged is skipped, with a
        `ResumeWarning`. The arguments are those of `dcpfast.load`.

        Raises:
            CheckpointError: There are checkpoints and none loads; the newest whole one does not
                fit; or there is none, and this Checkpointer has been training.
        """
        check_between_steps(self._run.model, "Checkpointer.resume")
        self.wait()
        if self._guard is not None:
            self._guard.rescue.mark = None
        has_trained = self._step > 0 or self._left_mid_step or self._has_updated_since_step()
        # A load that fails can leave anything in the weights.
        self._must_resume = True
        options = LoadOptions(strict, weights_only, on_world_change)
        step, report = self._load_newest(options)
        if has_trained and report is None:
            raise CheckpointError(
                f"{self._root} has no checkpoint, and this run is no longer at its start. To start "
                "again, build the model, the optimizer and the Checkpointer again",
                str(self._root),
            )
        self._step, self.report = step, report
        if has_trained:
            # Gradients that were left would be added to those of the next step.
            for optimizer in list_optimizers(self._run.optimizer):
                optimizer.zero_grad()
        self._must_resume = self._left_mid_step = self._has_unused_gradients = False
        self._saves.committed = self._step
        self._mark()
        return self._step

    def _load_newest(self, options: LoadOptions) -> tuple[int, LoadReport | None]:
        found = self._ranks.run_on_first(self._catalog.entries)
        skipped: list[str] = []
        damage: CheckpointError | None = None
        for entry in found:
            reason = self._ranks.run_on_first(
                functools.partial(self._catalog.why_unfinished, entry, found)
            )
            location = self._catalog.location(entry)
            if reason is None:
                source = functools.partial(Source, location, self._reader_options)
                try:
                    report = load_run(source, self._run, options, self._ranks)
                except (CorruptCheckpoint, IncompleteCheckpoint) as error:
                    reason, damage = str(error), damage or error
                    self._retention.damaged.add(entry.name)
                else:
                    report.notes += skipped
                    return entry.step if report.step is None else report.step, report
            skipped.append(f"skipped {location}: {reason}")
            warnings.warn(skipped[-1], ResumeWarning, stacklevel=3)
        if damage is not None:
            message = f"{self._root}: none of its checkpoints loads. To start again, move them away"
            raise type(damage)("\n  ".join([message, *skipped]), str(self._root))
        return 0, None

    def step(self) -> None:
        """Mark a step as completed, and start a save if one is due.

        Call it last in the step: after the optimizer, the scheduler, and any change to `state`.
        Under gradient accumulation, call it once for each update, not for each micro-batch.
        """
        self._check_resumed()
        self._step += 1
        guard = self._guard
        self._left_mid_step = False
        self._has_unused_gradients = (
            guard is not None
            and guard.updates.begun == self._updates_at_step
            and bool(self._run.optimizer and guard.updates.model.gradients())
        )
        self._mark()
        self._saves.poll()
        if guard is not None and guard.watchdog.should_stop() and not self._is_accumulating():
            self._stop(guard)
        if self._every is not None and self._step % self._every == 0:
            self.save()

    def _mark(self) -> None:
        if (guard := self._guard) is None:
            return
        self._updates_at_step = guard.updates.begun
        # With no update since, the last mark still holds, and it loses no gradients.
        is_needless = self._has_unused_gradients or self._step == self._saves.committed
        if guard.rescue.is_on and not is_needless:
            guard.rescue.take_mark(self._step)
        guard.watchdog.note(self._step)

    def _is_accumulating(self) -> bool:
        """Whether the last step left gradients that a later update will use. The ranks vote."""
        if self._guard is None:
            return False
        model = self._guard.updates.model
        own = Gradients.of(model) if self._has_unused_gradients else Gradients.NONE
        return self._ranks.highest(own) == Gradients.ACCUMULATING

    def _has_updated_since_step(self) -> bool:
        return self._guard is not None and self._guard.updates.begun != self._updates_at_step

    def save(self) -> None:
        """Start saving the last completed step, once the save before it has ended."""
        self._check_resumed()
        check_between_steps(self._run.model, "Checkpointer.save")
        if self._left_mid_step:
            raise CheckpointError(
                "Checkpointer.save was called after the `with` block was left in the middle of a "
                "training step, so there is no completed step to save. The rescue takes care of "
                "that. To stop early, save inside the block"
            )
        if self._has_updated_since_step():
            raise CheckpointError(
                "Checkpointer.save was called in the middle of a training step: the optimizer has "
                "stepped since the last Checkpointer.step(). Call that first"
            )
        if self._is_accumulating():
            raise CheckpointError(
                f"step {self._step} cannot be saved: it left gradients that no update has used, "
                "and a checkpoint has none. Under gradient accumulation, call Checkpointer.step() "
                "once for each update. To skip an update, call optimizer.zero_grad() before it"
            )
        self._saves.start(self._run, self._step)

    def wait(self) -> None:
        """Wait until the save in the background is committed, or raise its error."""
        self._saves.wait()

    def __enter__(self) -> "Checkpointer":
        if self._guard is not None:
            raise CheckpointError("this Checkpointer's `with` block has been entered already")
        model, optimizers = self._ranks.run_on_each(self._run.mapped)
        token, has_stages = self._ranks.decide(
            lambda: _groups_digest(optimizers),
            lambda digests: (secrets.token_hex(4), len(set(digests)) > 1),
        )
        saves = self._saves
        settings = RescueSettings(
            self._catalog,
            self._writer_options,
            token,
            has_stages,
            self._rescues,
            lambda: saves.committed,
        )
        updates = OptimizerSteps(model, self._deadline)
        rescue = Rescue(settings, self._run, self._ranks, updates)
        watchdog = Watchdog(self._ranks, token, rescue, self._step, self._deadline)
        self._guard = _Guard(updates, rescue, watchdog)
        self._updates_at_step, self._has_stopped = 0, False
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (guard := self._guard) is None:
            return
        self._left_mid_step |= (
            error is not None and not self._has_stopped
        ) or self._has_updated_since_step()
        try:
            if error is None:
                self._finish(guard)
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                if error is not None and not self._has_stopped:
                    self._after_failure(guard, error)
            finally:
                self._guard = None
                self._saves.release()
                guard.rescue.is_abandoned = True
                guard.updates.close()
                guard.watchdog.close(pass_on_signal=error is None)

    def _finish(self, guard: _Guard) -> None:
        self.wait()
        if self._ranks.highest(guard.watchdog.was_told_to_stop):
            self._stop(guard)

    def _stop(self, guard: _Guard) -> None:
        guard.watchdog.leave()
        self.wait()
        if self._saves.committed != self._step:
            self.save()
            self.wait()
        logger.warning("exiting on SIGTERM: step %d is saved under %s", self._step, self._root)
        self._has_stopped = True
        raise SystemExit(signals.EXIT_STATUS)

    def _after_failure(self, guard: _Guard, error: BaseException) -> None:
        """Whatever goes wrong here becomes a note, so that it cannot hide `error`."""
        give_up = time.monotonic() + self._deadline
        notes: list[str] = []
        with _noted(notes):
            # With no rescue too, so that the other ranks do not wait for this one on a SIGTERM.
            outcome = guard.watchdog.rescue_after_failure()
            notes += [outcome] if guard.rescue.is_on else []
        with _noted(notes):
            self._saves.wait(max(0.0, give_up - time.monotonic()))
        for note in notes:
            logger.warning("after %s: %s", type(error).__name__, note)
            # As add_note, which Python 3.10 lacks.
            vars(error).setdefault("__notes__", []).append(f"dcpfast: {note}")

    def _check_resumed(self) -> None:
        if self._must_resume:
            raise CheckpointError(
                f"{self._root} has not been resumed, so a save could replace its checkpoints with "
                "worse. Call resume() first, or use another root",
                str(self._root),
            )


def _groups_digest(optimizers: list[NamedOptimizer]) -> bytes:
    groups = (group for named in optimizers for group in named.groups)
    return digest_of([[parameter.names[0] for parameter in group] for group in groups])


@contextlib.contextmanager
def _noted(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        notes.append(str(failure))
