"""Composer: it uploads a rank's data by its stock name, and reads through its own subclasses."""

import functools
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from .._compat import patching as points
from .._directories import sync_directory
from ..stats import logger
from ._routed import RoutedReader, RoutedWriter

_MODULE, _VALIDATING = "composer.utils.checkpoint", "FileSystemReaderWithValidation"
_METADATA = ".metadata"
# Inside a checkpoint's directory: the checkpoint that a save is replacing.
_REPLACED = "dcpfast-replaced"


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
    # Its ranks often save to node-local disks, and upload from there.
    return ComposerWriter, {"stock_file_names": True, "shared_filesystem": False}


@functools.cache
def reader_for(subclass: type) -> type[RoutedReader] | None:
    """The same reader, with ours between it and the stock one, so that its `super()` is ours."""
    if subclass.__module__ != _MODULE or not issubclass(subclass, _validating_reader()):
        return None
    return type(subclass.__name__, (subclass, ComposerReader), {})


class ComposerWriter(RoutedWriter):
    """Stock names cannot replace a checkpoint, so it first puts the old one aside, whole."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # Other ranks would race with the coordinator, and refuse the checkpoint as it leaves.
        if not self._current_save().commits:
            return plan
        if self.overwrite and (self.path / _METADATA).exists():
            _put_aside(self.path)
        return super().prepare_local_plan(plan)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)
        _remove_replaced(self.path)


class ComposerReader(RoutedReader):
    def read_metadata(self) -> Metadata:
        if not (self.path / _METADATA).exists() and (self.path / _REPLACED / _METADATA).exists():
            logger.warning("%s: its last save did not end, so the one before is read", self.path)
            self.path /= _REPLACED
        return super().read_metadata()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # The object store reader downloads the files in `read_data`, which checks them too.
        return self._signed(plan)


def _put_aside(directory: Path) -> None:
    """At every moment one of the two places holds the whole checkpoint."""
    aside = directory / _REPLACED
    names = [*(file.name for file in directory.glob("*.distcp")), _METADATA]
    _remove_replaced(directory)
    aside.mkdir()
    try:
        for name in names:
            os.link(directory / name, aside / name)
    except OSError as error:
        # The old checkpoint then stays where it is, and the save is refused.
        logger.warning("%s: the checkpoint cannot be put aside: %s", directory, error)
        _remove_replaced(directory)
        return
    sync_directory(aside)
    sync_directory(directory)
    (directory / names.pop()).unlink()
    sync_directory(directory)
    for name in names:
        (directory / name).unlink()


def _remove_replaced(directory: Path) -> None:
    aside = directory / _REPLACED
    if aside.is_dir():
        for file in [aside / _METADATA, *aside.glob("*.distcp")]:
            file.unlink(missing_ok=True)
        aside.rmdir()
