"""Writes a snapshot to the nodes on a background thread, and copies each file to a second node."""

import contextlib
import dataclasses
import functools
import threading
import time
import warnings

from dcpfast import _native
from dcpfast._io.options import native_context
from dcpfast._io.writing import most_bytes_of
from dcpfast._tensors import devices
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training.checkpointer.exiting import AtExit
from dcpfast.training.checkpointer.local.nodes import Room, check_room, errands_of
from dcpfast.training.checkpointer.local.tier import Tier
from dcpfast.training.checkpointer.staged import StagedSave, drop_locals
from dcpfast.training.save import writing
from dcpfast.training.save.sharing import Shares


class LocalSaver:
    """A failure is a warning, and never an error: the root has the run.

    Attributes:
        staged: The save in flight on this rank.
        patience: The most seconds for which anything waits for it.
    """

    def __init__(self, tier: Tier, patience: float) -> None:
        self._tier, self.patience = tier, patience
        self._options = dataclasses.replace(
            tier.folder.options, shared_filesystem=False, sync_files=False
        )
        self.staged: StagedSave | None = None
        self._ended = threading.Event()
        self._warnings: list[str] = []
        self._warned: set[str] = set()
        self._is_failing = False
        self.restart(None)

    def restart(self, loaded: str | None) -> None:
        """For a new start of the run, which may have loaded a local step."""
        self._whole = loaded
        self._own: set[str] | None = None
        """The steps that it may remove. Before its first save, those of any earlier job."""

    def start(self, staged: StagedSave) -> None:
        """A collective, for when no rank has a save in flight."""
        self.staged, self._ended = staged, threading.Event()
        at_exit = AtExit(self._wait)
        threading.Thread(
            target=self._run, args=[at_exit], name="dcpfast-local", daemon=True
        ).start()

    def wait(self) -> None:
        self._wait()
        self.warn()

    def require_idle(self) -> None:
        self.wait()
        if (staged := self.staged) is not None:
            raise CheckpointError(f"the local save of step {staged.step} has not ended")

    def warn(self) -> None:
        """Gives the warnings on the caller's thread, whose filters it has set."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), ResumeWarning, stacklevel=1)

    def close(self) -> None:
        if self.staged is None:
            self._tier.ranks.close()

    def _wait(self) -> None:
        ended = self._ended
        if self.staged is not None:
            ended.wait(self.patience)

    # The save's own thread.

    def _run(self, at_exit: AtExit) -> None:
        ended, staged, started = self._ended, self.staged, time.perf_counter()
        assert staged is not None
        try:
            with devices.using(staged.streams):
                written = self._save(staged)
        except BaseException as error:
            drop_locals(error)
            if not self._is_failing:
                self._warnings.append(
                    f"the local save of step {staged.step} failed, so until one succeeds a crash "
                    f"costs more steps: {error}"
                )
            self._is_failing = True
        else:
            self._is_failing = False
            self._warnings += (text for text in written.warnings if text not in self._warned)
            self._warned.update(written.warnings)
            seconds = time.perf_counter() - started
            logger.info("saved step %d on the nodes, in %.2f s", staged.step, seconds)
        self.staged = staged = None
        at_exit.cancel()
        ended.set()

    def _save(self, staged: StagedSave) -> writing.Written:
        ranks, folder = self._tier.ranks, self._tier.folder
        plan, name = staged.settled(ranks), folder.catalog.own_local_step(staged.step)
        run_name = ranks.run_on_first(folder.prepare_local_save)
        node, writes = ranks.run_on_each(
            lambda: (self._cleared(run_name, name), writing.writes_of(staged.landed(), plan))
        )
        self._own = {name} if self._whole is None else {name, self._whole}
        ranks.decide(
            lambda: Room(node.label(folder.root), most_bytes_of(writes), node.free_bytes()),
            check_room,
        )
        try:
            destination = writing.Destination(node.location(name), self._options)
            save = destination.opened(ranks.size, staged.save_id)
            written = writing.write(
                save, plan, staged.token, ranks, Shares(writes, plan), audit=None
            )
            self._copy(node, name)
        except CheckpointError:
            # If a rank has died, what was committed may be the newest step that there is.
            with contextlib.suppress(CheckpointError, OSError):
                ranks.highest(0)
                node.remove(name)
            raise
        self._whole = name
        return written

    def _cleared(self, run_name: str, new: str) -> _native.NodeFolder:
        """Leaves only the last whole step. A job that has lost the root spares its successor's."""
        node = _native.NodeFolder(self._tier.local, run_name)
        for name in node.steps():
            if name != self._whole and (self._own is None or name in self._own):
                # It is a successor's, or else from before the root was emptied.
                if node.is_from_a_later_start(name, new):
                    self._tier.folder.catalog.check_writer()
                node.remove(name)
        return node

    def _copy(self, node: _native.NodeFolder, name: str) -> None:
        tier, ranks = self._tier, self._tier.ranks
        source, files, is_first = ranks.decide_for_each(
            lambda: (node.label(tier.folder.root), node.holding(name)), errands_of
        )
        context = native_context(self._options.thread_count)
        with tier.serving(node, name) as failures:
            fetch = functools.partial(tier.fetch, source)
            ranks.run_on_each(lambda: node.pull(context, name, files, fetch))

        def conclude() -> None:
            if failures:
                raise failures[0]
            if is_first:
                node.note_whole(name)

        ranks.run_on_each(conclude)
