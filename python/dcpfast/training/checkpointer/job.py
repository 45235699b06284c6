"""The parts of a Checkpointer that outlast its `with` blocks, and how they mark and save a step."""

import dataclasses
import warnings

from dcpfast._io.ranks import Ranks
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.training.checkpointer.background import BackgroundSaver
from dcpfast.training.checkpointer.schedule import Schedule
from dcpfast.training.checkpointer.states import Event, State, StateMachine
from dcpfast.training.folder import RunFolder
from dcpfast.training.rescue.gradients import Verdict
from dcpfast.training.rescue.marks import Marker
from dcpfast.training.rescue.updates import OptimizerSteps
from dcpfast.training.save.skipping import FrozenBase
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state.model.mapping import check_between_steps
from dcpfast.training.state.run import Run

_MANY_DELAYS = 200
_GRADIENTS_ARE_LEFT = (
    "it left gradients that no update has used, and a checkpoint has none. Under gradient "
    "accumulation, call Checkpointer.step() once for each update. To skip an update, or to drop an "
    "idle optimizer's gradients, call zero_grad() before it"
)


@dataclasses.dataclass
class Job:
    run: Run
    folder: RunFolder
    ranks: Ranks
    machine: StateMachine
    schedule: Schedule
    saves: BackgroundSaver
    updates: OptimizerSteps
    marker: Marker | None
    """None if rescues are off."""
    skips_frozen: bool
    base: FrozenBase | None = None
    """What is skipped, once the run has begun."""
    step: int = 0
    """The number of completed steps."""
    _has_cleared_debris: bool = False
    _most_waived: int = 0
    _has_warned_of_waived: bool = False

    def complete_step(self, is_watched: bool) -> bool:
        """Counts and marks a step. Returns False if it may have left gradients to accumulate."""
        self.step += 1
        if self.saves.overlap is not None:
            self.saves.overlap.end_step(self.updates.uses_graphs)
        if not is_watched:
            self.machine.fire(Event.STEP)
            self.forget_mark()
            return True
        left = self.updates.gradients.end_step()
        is_whole = not (left.needed or left.in_doubt)
        self.machine.fire(Event.STEP if is_whole else Event.STEP_WITH_GRADIENTS)
        # With no update since, the last mark still holds, and it loses no gradients.
        if self.marker is not None and (is_whole or (left.unless and not left.in_doubt)):
            self.marker.take(self.step, only_if=None if is_whole else left.unless)
        if len(left.waived) > self._most_waived:
            self._most_waived = len(left.waived)
            if all(gradient.is_cpu for gradient in left.waived):
                self._warn_of_waived_gradients()
        return is_whole

    def note_base_once(self) -> None:
        """A collective, for when the run begins."""
        if self.skips_frozen and self.base is None:
            self.base = FrozenBase(self.run, self.ranks)

    def without_base(self, snapshot: Snapshot) -> Snapshot:
        if self.base is None:
            return snapshot
        self.base.check_unchanged(snapshot)
        return self.base.left_out_of(snapshot)

    def for_rescue(self, snapshot: Snapshot, holding: str | None) -> Snapshot:
        snapshot = self.without_base(snapshot)
        is_unique = self.saves.has_diverged or bool(snapshot.flat_states)
        return dataclasses.replace(snapshot, holding=None if is_unique else holding)

    def forget_mark(self) -> None:
        if self.marker is not None:
            self.marker.mark = None

    def clear_debris_once(self) -> None:
        """It waits for the first step, since only that shows that this job owns the folder."""
        if not self._has_cleared_debris and self.ranks.rank == 0:
            self._has_cleared_debris = True
            self.folder.clear_debris()

    def vote_on_gradients(self) -> Verdict:
        """Whether the last step left gradients that a later update will use, on any rank."""
        # First, since after a crash the other ranks may not be able to vote.
        check_between_steps(self.run.model, "Checkpointer.save")
        own = Verdict.NONE
        if self.machine.state is State.ACCUMULATING:
            own = self.updates.gradients.leftovers().verdict()
        verdict = Verdict(self.ranks.highest(own))
        if verdict is Verdict.OVERFLOWED and self.ranks.highest(
            self.updates.gradients.has_a_sound_accumulation()
        ):
            return Verdict.IN_DOUBT
        return verdict

    def save_if_due(self) -> None:
        schedule = self.schedule
        if not ((is_due := schedule.is_due_at(self.step)) or schedule.is_owed):
            return
        verdict = self.vote_on_gradients()
        cannot_wait = verdict is Verdict.ACCUMULATING or schedule.is_a_milestone(self.step)
        if verdict.allows_a_save or (is_due and cannot_wait):
            self.save(None, verdict, is_strict=True)
            return
        schedule.is_owed = True
        schedule.delays += 1
        if schedule.delays % _MANY_DELAYS == 0:
            message = f"a save has been put off for {schedule.delays} steps. Step {self.step}"
            warnings.warn(f"{message} cannot be saved: {_GRADIENTS_ARE_LEFT}", ResumeWarning, 3)

    def save(self, tag: str | None, verdict: Verdict, is_strict: bool) -> None:
        """Unless it `is_strict`, gradients that are accumulating cause only a warning."""
        if verdict is Verdict.ACCUMULATING and is_strict:
            raise CheckpointError(f"step {self.step} cannot be saved: {_GRADIENTS_ARE_LEFT}")
        if not verdict.allows_a_save:
            message = f"step {self.step} may not resume exactly: {_GRADIENTS_ARE_LEFT}"
            warnings.warn(message, ResumeWarning, stacklevel=3)
        self._warn_of_waived_gradients()
        self._has_cleared_debris = True
        self.schedule.restart()
        self.note_base_once()
        self.saves.start(
            lambda: self.without_base(Snapshot.of(self.run, self.step)),
            self.step,
            tag,
            is_urgent=self.machine.state is State.STOPPING,
        )

    def _warn_of_waived_gradients(self) -> None:
        """It reads their values, so on an accelerator it runs only at saves."""
        if self._has_warned_of_waived or not self._most_waived:
            return
        if Verdict.of(self.updates.gradients.leftovers().waived) is Verdict.ACCUMULATING:
            self._has_warned_of_waived = True
            warnings.warn(
                f"step {self.step} left gradients that their optimizer has not used. No checkpoint "
                "has them, so a resumed run is exact only if the loop discards them before that "
                "optimizer's next update. To say that it does, call zero_grad() before "
                "Checkpointer.step()",
                ResumeWarning,
                stacklevel=4,
            )
