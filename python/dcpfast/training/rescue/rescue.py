"""Writes the last completed step from this rank's shards alone, with no collective."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from dcpfast._io.options import ReaderOptions
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.folder import RunFolder
from dcpfast.training.load.saved.contents import Saved, Source
from dcpfast.training.rescue.marks import Mark, Marker, Verified
from dcpfast.training.rescue.part import write_part
from dcpfast.training.rescue.soundness import why_unsound
from dcpfast.training.save import agreement
from dcpfast.training.save.listing import Differences
from dcpfast.training.state import contents, schema, wrapping
from dcpfast.training.state.contents import Item, Role, RunMap, Volatile, own_item
from dcpfast.training.state.inventory import Snapshot
from dcpfast.training.state.optimizers import name_optimizers


class CommittedSteps(Protocol):
    """What a rescue needs to know of the run's background saves."""

    differences: Differences
    """What the last one found."""

    def is_safe(self, step: int) -> bool:
        """Whether a step needs no rescue."""


class RescueOutcome(NamedTuple):
    step: int
    refusal: str | None


class Rescue:
    """This rank's side of the rescues of one `with` block. Any thread may write.

    Attributes:
        is_abandoned: Set once the block has stopped waiting for it. Nothing is then committed.
    """

    def __init__(
        self,
        marker: Marker,
        folder: RunFolder,
        ranks: Ranks,
        token: str,
        saves: CommittedSteps,
        without_base: Callable[[list[Item]], list[Item]],
        device_timeout: float,
    ) -> None:
        """A collective: it settles what the ranks cannot ask each other after a crash."""
        self._marker, self._reserve, self._gate = marker, marker.begin_block(), marker.updates.gate
        self._folder, self._catalog, self._ranks, self._token = folder, folder.catalog, ranks, token
        self._saves, self._without_base, self._device_timeout = saves, without_base, device_timeout
        self._differences, self._holding = _compare_ranks(marker.run_map, ranks)
        self._outcomes: dict[int, RescueOutcome | None] = {}
        self.is_abandoned = False

    def _name(self, step: int) -> str:
        return self._folder.line.rescue_name(step, self._token)

    def write(self, needed_step: int | None = None) -> RescueOutcome | None:
        """Writes the marked step. Returns None if none has been since the last checkpoint."""
        with self._gate:
            latest = self._marker.mark_at(needed_step)
            if self._saves.is_safe(0 if latest is None else latest.step) or latest is None:
                return None
            if latest.step not in self._outcomes:
                self._outcomes[latest.step] = self._attempt(latest, needed_step)
            return self._outcomes[latest.step]

    def is_whole(self, step: int) -> bool:
        return self._catalog.committed_parts(self._name(step)) == self._ranks.size

    def conclude(self, step: int) -> None:
        """On the first rank, checks a whole rescue, and then deletes those that it replaces."""
        name = self._name(step)
        if not self.is_whole(step):
            return
        if reason := why_unsound(Saved(Source(self._catalog.location(name), ReaderOptions()), 0)):
            self._catalog.record_refusal(name, 0, reason)
        else:
            self._folder.end_rescue(name)

    def describe(self, outcome: RescueOutcome | None) -> str:
        if outcome is None:
            return "no rescue: no step was marked in this block since the last checkpoint"
        step, name, size = outcome.step, self._name(outcome.step), self._ranks.size
        path = self._catalog.location(name)
        refusal = outcome.refusal or self._catalog.first_refusal(name)
        parts = self._catalog.committed_parts(name) if self._holding or not refusal else 0
        shortfall = f"the rescue of step {step} in {path} has only {parts} of {size} parts"
        if self._holding and 0 < parts < size:
            advice = "Checkpointer.resume(exact=False) will take it if they cover every tensor"
            return f"{shortfall} ({refusal}). {advice}" if refusal else f"{shortfall}. {advice}"
        if refusal:
            return f"no rescue of step {step}: {refusal}"
        if parts < size:
            return shortfall
        # A job that took over before the last commit has refused this rescue.
        self._catalog.check_writer()
        return f"step {step} was rescued to {path}, and Checkpointer.resume() will take it"

    def _attempt(self, latest: Mark, needed_step: int | None) -> RescueOutcome | None:
        mark = latest
        try:
            if needed_step not in (None, latest.step):
                raise CheckpointError(
                    f"it had {latest.step} steps, and the failed one {needed_step}"
                )
            # The training streams may be stuck behind a collective, so the rescue has its own.
            with self._reserve.in_use(self._gives_up):
                mark = latest.to_rescue()
                if mark.step in self._outcomes or self._saves.is_safe(mark.step):
                    return self._outcomes.get(mark.step)
                self._write_part(mark)
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else repr(error)
            try:
                self._catalog.record_refusal(self._name(mark.step), self._ranks.rank, reason)
            except OSError as failure:
                reason += f" (and that could not be recorded: {failure})"
            return RescueOutcome(mark.step, reason)
        return self._outcomes.setdefault(mark.step, RescueOutcome(mark.step, None))

    def _gives_up(self, waited: float) -> bool:
        return waited > self._device_timeout or self.is_abandoned

    def _write_part(self, mark: Mark) -> None:
        ranks, found = self._ranks, self._saves.differences
        differences = self._differences._replace(
            reshaped={**found.reshaped, **self._differences.reshaped}
        )

        def take() -> list[Item]:
            items = self._without_base(mark.items(ranks.rank))
            if not self._holding or found.diverged or any(i.role is Role.FLAT_STATE for i in items):
                return items
            return [*items, own_item(self._holding, True)]

        def verify() -> Verified:
            verified = mark.verified()
            self._catalog.check_writer()
            if self.is_abandoned:
                raise CheckpointError("the rescue missed its deadline")
            return verified

        def begin() -> None:
            if ranks.rank == 0:
                self._catalog.begin_rescue(self._folder.line)

        if ranks.rank == 0:
            self._folder.take_over()
        destination = self._folder.destination(self._name(mark.step))
        save_id = f"{self._token}/{mark.step}"
        save = destination.opened(ranks.size, save_id, alone_as=ranks.rank, is_blocking=True)
        write_part(save, take, mark.step, ranks, differences, verify, begin)


def _compare_ranks(run_map: RunMap, ranks: Ranks) -> tuple[Differences, str | None]:
    """Returns how their optimizers differ, and the key that says what this rank's part holds.

    There is such a key only if some ranks are replicas of others, so that a rescue can do without.
    """
    if ranks.size == 1:
        return Differences(), None
    structure: list[tuple[agreement.Claim, Hashable]] = []

    def local() -> tuple[bytes, bytes | None]:
        run, model = run_map.run, run_map.model
        optimizers = name_optimizers(run.optimizer, model)
        nothing = Volatile({}, {}, {}, {}, None, {}, set())
        items = contents.items_of(run, model, optimizers, nothing, ranks.rank)
        snapshot = Snapshot.of([item for item in items if item.role is not Role.VARYING])
        structure.extend(agreement.structure_of(snapshot.inventory))
        if not model.is_kept_equal():
            return agreement.summary_of(structure), None
        weights = zip(snapshot.inventory.items, snapshot.inventory.leaves, strict=True)
        trained = (param for one in optimizers for param in wrapping.params_of(one.state_owner))
        holding = [
            [(item.path, own[0].boxes) for item, own in weights if item.role is Role.WEIGHT],
            digests_of(model.weight_memory()),
            [param.names for holder in trained for param in model.held_by(holder)],
            [*model.buffers, *model.extras],
        ]
        return agreement.summary_of(structure), agreement.summary_of(holding)

    def reduce(found: list[tuple[bytes, bytes | None]]) -> list[tuple[list[int], str | None]]:
        structures, holdings = zip(*found, strict=True)
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(holdings))}
        has_spares = len(numbers) < len(holdings) and None not in numbers
        senders = agreement.senders_of(structures)
        return [
            (senders, schema.holding(numbers[own], len(numbers)) if has_spares else None)
            for own in holdings
        ]

    senders, holding = ranks.decide_for_each(local, reduce)
    return agreement.compare_structures(lambda: structure, ranks, senders), holding
