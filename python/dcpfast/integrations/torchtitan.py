"""torchtitan's checkpoint manager, on our writer, reader and planners."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save, save
from torchtitan.components.checkpointer import MODEL, AsyncMode, CheckpointManager
from torchtitan.components.checkpointer.base import EMA, OPTIMIZER, TRAIN_STATE
from torchtitan.tools.garbage_collector import GarbageCollector

from dcpfast._compat import patching as points
from dcpfast._io.options import is_local
from dcpfast._io.ranks import Ranks, rank_and_size
from dcpfast.errors import CheckpointError, CorruptCheckpoint, IncompleteCheckpoint, ResumeWarning
from dcpfast.integrations._routed import as_stock_reads
from dcpfast.integrations._stop import Stop
from dcpfast.integrations._unread import Paths, ReportingReader
from dcpfast.plugin.load_planner import FastLoadPlanner
from dcpfast.plugin.save_planner import FastSavePlanner
from dcpfast.plugin.writer import FastWriter
from dcpfast.stats import logger
from dcpfast.training.state import generators

__all__ = ["FastCheckpointManager"]

# An override of a method that has gone would never be called, and nothing would say so.
for _method, _parameter in {
    "dcp_save": "checkpoint_id",
    "_flattened_model_states_sd": "state_dict",
    "_load_checkpoint": "checkpoint_id",
    "_parse_step": "dirname",
    "_save": "last_step",
}.items():
    points.patch_point(CheckpointManager.__module__, f"CheckpointManager.{_method}", _parameter)


class _Reader(ReportingReader):
    states: Collection[str] = ()
    """The states whose tensors must all be read, besides the model's."""

    def expected(self, left: list[str], paths: Paths) -> Iterable[str]:
        # Only the model's tensors are saved at the top level.
        return (k for k in left if len(paths[k]) == 1 or k.partition(".")[0] in self.states)


def _key_of_generators() -> str:
    """No other rank, and no job of another size, has a use for a rank's generators."""
    return "generators.{}-of-{}".format(*rank_and_size(None))


class _ResumePlanner(FastLoadPlanner):
    """Loads this rank's generators too, if the checkpoint has them."""

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if metadata is not None and (key := _key_of_generators()) in metadata.state_dict_metadata:
            state_dict[key] = None
        super().set_up_planner(state_dict, metadata, is_coordinator)


class FastCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """Give a recipe `FastCheckpointManager.Config` in place of `CheckpointManager.Config`.

    Hugging Face files are left to torchtitan. So are URLs, which `patch(urls=True)` then takes.

    It handles SIGTERM unless it is `load_only`, so every rank must build it, and call `save` after
    each step. `keep_latest_k` neither counts nor deletes a step that was skipped as damaged.
    """

    # torchtitan builds the class that declares the Config.
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        writer_options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """Arguments for the `FastWriter`."""
        reader_options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """Arguments for the `FastReader`."""

    def __init__(self, config: Config, **parts: Any) -> None:
        # One writer for the run, so that it can keep its staging buffers.
        self._writer = FastWriter("", **config.writer_options)
        self._reader = _Reader("", **config.reader_options)
        self._damaged: set[int] = set()
        self._stop: Stop | None = None
        super().__init__(config, **parts)
        self._ranks = Ranks(is_private=True)
        if not self.load_only:
            self._stop = Stop(self._ranks)

    def load(self, step: int = -1) -> bool:
        """Restores `step`. By default it takes the newest that is whole, and warns of the rest."""
        if step != -1:
            return bool(super().load(step))
        self._damaged.clear()
        errors: list[CheckpointError] = []
        while True:
            step, unfinished = self._ranks.run_on_first(self._search)
            # A seed or an initial checkpoint would start the run again, and would leave in the
            # optimizer what a failed load has put there.
            if errors and step <= 0:
                message = f"{self.folder}: none of its steps loads. To start again, move them away"
                raise type(errors[0])("\n  ".join([message, *map(str, errors)]), self.folder)
            try:
                # It fills every tensor that a failed load has touched, which set nothing else.
                is_loaded = bool(super().load(step))
            except CheckpointException as failure:
                if step == -1 or (error := _damage_in(failure)) is None:
                    raise
                errors.append(error)
                self._damaged.add(step)
                continue
            for skipped in [*errors, *(f"{path}: its save did not finish" for path in unfinished)]:
                warnings.warn(f"skipped {skipped}", ResumeWarning, stacklevel=2)
            return is_loaded

    def _search(self) -> tuple[int, list[str]]:
        """Returns the newest step that is not known to be damaged, and newer unfinished ones."""
        newest = self._find_load_step()
        names = self._storage.listdir(self.folder) if self._storage.isdir(self.folder) else []
        steps = sorted(step for step in map(self._parse_step, names) if step is not None)
        newer = (self._create_checkpoint_id(step) for step in steps if step > newest)
        return newest, [path for path in newer if not self._is_valid_checkpoint(path)]

    def _parse_step(self, dirname: str) -> int | None:
        # Retention lists the steps through this too, so it neither counts nor deletes these.
        step: int | None = super()._parse_step(dirname)
        return None if step in self._damaged else step

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not last_step and self._stop is not None and self._stop.is_due():
            self._save_before_stopping(curr_step)
            self._stop.exit()
        if is_saved := bool(super()._save(curr_step, last_step)):
            # The next purge waits for this save, and is not reached if it fails.
            self._damaged.discard(curr_step)
        return is_saved

    def _save_before_stopping(self, step: int) -> None:
        for wait in (self.maybe_wait_for_staging, self.maybe_wait_for_saving):
            try:
                wait()
            except (Exception, CheckpointException) as error:
                # The signal may have ended torch's checkpoint process too.
                logger.warning("the save before the stop failed: %r", error)
        self.staging_future = None
        path = self._create_checkpoint_id(step)
        self.dcp_save(self._flattened_model_states_sd(), path, AsyncMode.DISABLED)

    def _flattened_model_states_sd(self, state_dict: Any = None) -> dict[str, Any]:
        flat: dict[str, Any] = super()._flattened_model_states_sd(state_dict)
        # A load names its states, and a save takes all. DCP stores a tuple as one value.
        if state_dict is None:
            flat[_key_of_generators()] = (generators.capture(generators.named_devices([])),)
        return flat

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        if to_hf or not is_local(path := as_stock_reads(checkpoint_id)):
            return super().dcp_save(
                state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf
            )
        options: dict[str, Any] = {
            "checkpoint_id": path,
            "storage_writer": self._writer,
            "planner": FastSavePlanner(),
        }
        if async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
            options["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
            options["async_stager"] = self.stager
        result: object
        if async_mode == AsyncMode.DISABLED:
            result = save(state_dict, **options)
        else:
            result = async_save(state_dict, process_group=self.pg, **options)
        if enable_garbage_collection:
            GarbageCollector.collect("after a checkpoint")
        return result

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf or not is_local(path := as_stock_reads(checkpoint_id)):
            super()._load_checkpoint(
                states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized
            )
            return
        flat = self._flattened_model_states_sd(states)
        is_resume = states.keys() != {MODEL}
        self._reader.states = {OPTIMIZER, EMA} - {*self.exclude_from_loading} if is_resume else ()
        planner = _ResumePlanner() if TRAIN_STATE in states else FastLoadPlanner()
        load(flat, checkpoint_id=path, storage_reader=self._reader, planner=planner)
        # Otherwise the reader would keep the checkpoint's whole index in memory.
        self._reader.reset()
        if MODEL in states:
            states[MODEL].load_state_dict(flat)
        for saved in planner.original_state_dict.get(_key_of_generators(), ()):
            generators.restore(saved, generators.named_devices([]))

    def _close(self) -> None:
        self._writer.close()
        super()._close()
        if self._stop is not None:
            self._stop.close()


def _damage_in(failure: CheckpointException) -> CheckpointError | None:
    """Every rank has every rank's error. Any that is not damage would recur at an older step."""
    errors = [error for _, (error, _) in sorted(failure.failures.items())]
    damage = [e for e in errors if isinstance(e, CorruptCheckpoint | IncompleteCheckpoint)]
    return damage[0] if len(damage) == len(errors) else None
