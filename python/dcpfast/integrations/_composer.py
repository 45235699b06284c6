"""Adapts to Composer, which uploads data files by their stock names and subclasses the reader."""

import functools
import sys
from types import FrameType
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.storage import WriteResult

from dcpfast import _native
from dcpfast._compat import patching as points
from dcpfast.integrations._routed import RoutedReader, RoutedWriter
from dcpfast.stats import logger

_MODULE, _VALIDATING = "composer.utils.checkpoint", "FileSystemReaderWithValidation"


def check() -> None:
    # Other packages are called composer too.
    if "composer.trainer" in sys.modules and not issubclass(_validating_reader(), FileSystemReader):
        raise points.gone(f"{_MODULE}.{_VALIDATING} is not a FileSystemReader")


def _validating_reader() -> Any:
    return points.patch_point(_MODULE, _VALIDATING)


def writer_for(caller: FrameType) -> tuple[type[RoutedWriter], dict[str, Any]] | None:
    if not caller.f_globals.get("__name__", "").startswith("composer."):
        return None
    # Composer may have been imported after the patch.
    check()
    # Composer's ranks often save to node-local disks, and upload from there.
    return ComposerWriter, {"stock_file_names": True, "shared_filesystem": False}


@functools.cache
def reader_for(subclass: type) -> type[RoutedReader] | None:
    """Derives a class from Composer's reader in which `super()` reaches ours, not the stock one."""
    if subclass.__module__ != _MODULE or not issubclass(subclass, _validating_reader()):
        return None
    return type(subclass.__name__, (subclass, ComposerReader), {})


class ComposerWriter(RoutedWriter):
    """Moves the old checkpoint aside first, since files with stock names cannot replace it."""

    def _check_destination(self, call: Any) -> None:
        # Only the coordinator checks the folder. Other ranks would race with the move, and refuse
        # to save over the checkpoint that is being moved.
        if not call.commits:
            return
        if self.overwrite and (reason := _native.put_aside(call.location)):
            # The old checkpoint then stays where it is, and the save is refused.
            logger.warning("%s: the checkpoint cannot be put aside: %s", self.path, reason)
        super()._check_destination(call)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        location = self._current_call().location
        super().finish(metadata, results)
        _native.remove_aside(location)


class ComposerReader(RoutedReader):
    def read_metadata(self) -> Metadata:
        if (aside := _native.find_aside(self._location)) is not None:
            logger.warning("%s: its last save did not end, so the one before is read", self.path)
            self._location = aside
        return super().read_metadata()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # The object store reader downloads the files in `read_data`, which checks them too.
        return self._signed(plan)
