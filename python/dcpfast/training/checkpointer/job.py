"""The parts of a Checkpointer that outlast its `with` blocks, and how they mark and save a step."""

import dataclasses
import warnings

from dcpfast._compat.training import has_torchs_state_dict
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.devices import with_streams
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training.checkpointer.background import BackgroundSaver, Take
from dcpfast.training.checkpointer.resuming import Resumption
from dcpfast.training.checkpointer.schedule import Schedule
from dcpfast.training.checkpointer.states import State, StateMachine
from dcpfast.training.folder import RunFolder
from dcpfast.training.rescue.marks import Marker
from dcpfast.training.rescue.updates import Updates
from dcpfast.training.save.skipping import WatchedBase
from dcpfast.training.state import gradients
from dcpfast.training.state.contents import Item, RunMap, live_items
from dcpfast.training.state.model.mapping import check_between_steps
from dcpfast.training.state.run import Run

_MANY_DELAYS = 200


@dataclasses.dataclass
class Job:
    run_map: RunMap
    folder: RunFolder
    ranks: Ranks
    machine: StateMachine
    schedule: Schedule
    local_schedule: Schedule
    saves: BackgroundSaver
    updates: Updates
    marker: Marker
    rescues: bool
    skips_frozen: bool
    base: WatchedBase | None = None
    """What is skipped, once the run has begun."""
    step: int = 0
    """The number of completed steps."""
    is_stopping: bool = False
    """Whether the ranks have agreed to stop, so that a save waits for no `on_commit`."""
    has_begun: bool = False
    """Whether a step or a save has been made since the last resume."""
    is_from_local: bool = False
    """Whether the last resume took a step that the root may lack."""
    _is_hidden: bool = False
    """Whether FSDP hid gradients at the last step."""
    _is_root_slow: bool = False
    _is_put_off: bool = False

    @property
    def run(self) -> Run:
        return self.run_map.run

    def start_at(self, step: int, resumption: Resumption) -> None:
        """Goes on from what was loaded. The first step makes up for what a crash has cut short."""
        resumption.set_start()
        self.step, self.has_begun = step, False
        self.is_from_local = resumption.local.loaded is not None
        self.saves.committed = resumption.last_saved
        self.schedule.restart()
        self.schedule.is_owed = self.schedule.has_been_due(self.saves.committed, step)
        self.local_schedule.restart()
        self.local_schedule.is_owed = resumption.local.lacks_copies
        if self.saves.local is not None:
            self.saves.local.restart(resumption.local.loaded)

    def complete_step(self, is_watched: bool) -> bool:
        """Counts and marks a step. Returns whether this rank could save it."""
        self.step += 1
        self.machine.state = State.READY
        self.updates.end_step()
        self._is_hidden = is_watched and self.run_map.hides_gradients()
        if self._is_hidden:
            # With no update since, the last mark still holds.
            self.note_gradients()
        elif is_watched:
            self.marker.take(self.step)
        else:
            self.note_gradients()
            self.forget_mark()
        return not self._is_hidden

    def note_gradients(self) -> None:
        self.updates.gradients.end_step(self.run_map.params)

    def note_base_once(self) -> None:
        """A collective, for when the run begins."""
        if self.skips_frozen and self.base is None:
            self.base = WatchedBase(self.run, self.ranks)

    def without_base(self, items: list[Item]) -> list[Item]:
        if self.base is None:
            return items
        self.base.check_unchanged(items)
        return self.base.left_out_of(items)

    def forget_mark(self) -> None:
        self.marker.mark, self._is_hidden = None, False

    def take_over_once(self, means_to_write: bool = True, can_prepare: bool = False) -> bool:
        """A collective until the run has begun. Only a step or a save shows that it will write.

        Returns whether the run begins now, and every rank `can_prepare` to save.
        """

        def reduce(votes: list[tuple[bool, bool]]) -> tuple[bool, bool]:
            writers, able = zip(*votes, strict=True)
            if any(writers):
                self.folder.begin_run()
            return any(writers), all(able)

        if self.has_begun:
            return False
        self.has_begun, can_all_prepare = self.ranks.decide(
            lambda: (means_to_write, can_prepare), reduce
        )
        return can_all_prepare

    def begin_step(self, is_watched: bool) -> bool:
        """Returns whether all ranks are to mark their first step on a device."""
        self.note_base_once()
        is_first_mark = is_watched and not self.has_begun
        return self.take_over_once(True, is_first_mark and bool(with_streams(self.run_map.devices)))

    def prepare_to_save(self) -> None:
        """A collective. It needs a step, before which an optimizer has no state.

        A resumed run does this at another step than the one that it continues. So it takes the
        mark's copies, and calls no `state_dict` of the user's.
        """

        def take() -> list[Item] | None:
            mark = self.marker.mark
            is_torchs = all(map(has_torchs_state_dict, self.run.all_optimizers()))
            return mark.items(self.ranks.rank) if mark is not None and is_torchs else None

        self.saves.prepare(self._leaving_base_out(take), self.step)

    def can_save(self) -> bool:
        """A collective. False until the next update, if FSDP hides gradients on any rank."""
        return not self.ranks.highest(self.run_map.hides_gradients())

    def save_if_due(self) -> None:
        """A step that is due for both tiers is staged once."""
        schedule, is_local = self.schedule, self._is_local_due()
        is_due = schedule.is_due_at(self.step)
        can_wait = not (is_due and schedule.is_a_milestone(self.step))
        if (is_due or schedule.is_owed) and not (can_wait and self._puts_root_off()):
            if not self.save(can_wait=can_wait, is_local_too=is_local):
                self._note_delay()
        elif is_local:
            check_between_steps(self.run.model, "Checkpointer.step")
            if self.saves.start_local(self._leaving_base_out(self._live_items), self.step):
                self.local_schedule.restart()

    def _is_local_due(self) -> bool:
        """A save that is due while the last is in flight on any rank is skipped."""
        schedule, local = self.local_schedule, self.saves.local
        schedule.is_owed |= schedule.is_due_at(self.step)
        if local is None or not schedule.is_owed:
            return False
        if self.ranks.highest(local.staged is not None):
            schedule.restart()
        local.warn()
        return schedule.is_owed

    def _puts_root_off(self) -> bool:
        """With a local tier, training goes on beside a root that is stuck."""
        if (local := self.saves.local) is None:
            return False
        patience = 0 if self._is_root_slow else local.patience
        is_busy = bool(self.ranks.highest(not self.saves.ends_within(patience)))
        if is_busy and not self._is_root_slow:
            path = self.folder.path
            logger.warning("a save to %s is put off, since the one before has not ended", path)
        # It counts as slow until a save has found it free in time.
        self._is_root_slow, self._is_put_off = is_busy or self._is_put_off, is_busy
        self.schedule.is_owed |= is_busy
        return is_busy

    def warn_if_only_local(self) -> None:
        if self.saves.local and self.schedule.is_owed and self.step != self.saves.committed:
            warnings.warn(
                f"{self.folder.path} lacks a save that was due, and has only step "
                f"{self.saves.committed} of {self.step}. The end of a `with` block makes up for "
                "that, and so does save()",
                ResumeWarning,
                stacklevel=3,
            )
            self.schedule.is_owed = False

    def take_over_if_from_local(self) -> None:
        """A collective. The first step may need a rescue, in which no rank waits for another."""
        if self.is_from_local and self.rescues:
            self.take_over_once()

    def _note_delay(self) -> None:
        schedule = self.schedule
        schedule.is_owed = True
        schedule.delays += 1
        if schedule.delays % _MANY_DELAYS == 0:
            message = f"a save has been put off for {schedule.delays} steps"
            warnings.warn(f"{message}: {gradients.ARE_HIDDEN}", ResumeWarning, stacklevel=4)

    def save(
        self, tag: str | None = None, can_wait: bool = False, is_local_too: bool = False
    ) -> bool:
        """A collective. Returns False if the save `can_wait` for the next update, and has to."""
        # First, since after a crash the other ranks may not be able to join a collective.
        check_between_steps(self.run.model, "Checkpointer.save")
        if not (has_started := self._start(self._live_items, tag, is_local_too)) and not can_wait:
            raise CheckpointError(f"step {self.step} cannot be saved: {gradients.ARE_HIDDEN}")
        return has_started

    def _live_items(self) -> list[Item] | None:
        if self.run_map.hides_gradients():
            return None
        model = self.run_map.for_a_save()
        return live_items(self.run, model, self.ranks.rank, self.updates.gradients)

    def check_marked(self) -> None:
        """Raises unless this rank can `save_marked`."""
        if (mark := self.marker.mark) is not None:
            mark.verified()
        else:
            self.machine.check("save")
            check_between_steps(self.run.model, "Checkpointer.save")
        if self._is_hidden or (mark is None and self.run_map.hides_gradients()):
            raise CheckpointError(gradients.ARE_HIDDEN)

    def save_marked(self) -> None:
        """A collective, for after `check_marked`. Saves the run as it was at the last `step()`."""
        if (mark := self.marker.mark) is None:
            self.save()
        else:
            self._start(lambda: mark.items(self.ranks.rank), None)

    def _start(self, take: Take, tag: str | None, is_local_too: bool = False) -> bool:
        self.note_base_once()
        self.take_over_once()
        take = self._leaving_base_out(take)
        if has_started := self.saves.start(take, self.step, tag, self.is_stopping, is_local_too):
            self.schedule.restart()
            if is_local_too:
                self.local_schedule.restart()
        return has_started

    def _leaving_base_out(self, take: Take) -> Take:
        return lambda: (items := take()) and self.without_base(items)
