"""Watches the file operations under a folder, to fail one or to cut the power after each.

Python's are seen through audit events, so none can go unseen. The core's write, commit and opening
of a checkpoint count as one operation each: `engine/tests/crashes.rs` takes those apart, and proves
the syncs that are credited to them here.
"""

import contextlib
import functools
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

from dcpfast import FastReader, FastWriter

_EVENTS = {"open", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.scandir"}
_audited = []
_GONE = object()


@functools.cache
def _start_auditing():
    """Only when it is needed, since a hook slows the process and cannot be removed."""
    sys.addaudithook(lambda event, of: _audited and event in _EVENTS and _audited[0](event, of[0]))


@contextlib.contextmanager
def watching(folder, before, synced=lambda directory: None):
    """Calls `before(operation, path)`, which may raise, and `synced(directory)` after a sync."""
    _start_auditing()
    is_inside = False

    def tell(listener, *arguments):
        nonlocal is_inside
        path = arguments[-1]
        if not is_inside and isinstance(path, str | Path) and Path(path).is_relative_to(folder):
            is_inside = True
            try:
                listener(*arguments[:-1], Path(path))
            finally:
                is_inside = False

    def fsync(descriptor, real=os.fsync):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        tell(before, "os.fsync", path)
        real(descriptor)
        tell(synced, path)

    def of_the_core(kind, name, syncs):
        real = getattr(kind, name)

        def method(self, *arguments):
            tell(before, name, self.path)
            result = real(self, *arguments)
            for directory in [self.path, *self.path.parents][:syncs]:
                tell(synced, directory)
            return result

        return mock.patch.object(kind, name, method)

    with (
        mock.patch.object(os, "fsync", fsync),
        of_the_core(FastReader, "read_metadata", syncs=0),
        of_the_core(FastWriter, "write_data", syncs=1),
        of_the_core(FastWriter, "finish", syncs=None),
    ):
        _audited.append(lambda event, path: tell(before, event, path))
        try:
            yield
        finally:
            _audited.clear()


class Disk:
    """Tells what a folder holds from what is durable. An image is bytes by path, or None for a
    directory. Until a directory is synced, any of the changes to it may be lost, in any order."""

    def __init__(self, folder):
        self._folder = folder
        self._durable = self._seen = self._image()
        self._pending = []

    def _image(self):
        paths = self._folder.rglob("*")
        return {p.relative_to(self._folder): None if p.is_dir() else p.read_bytes() for p in paths}

    def after_a_power_cut(self):
        """Every image that one could leave now."""
        self._note_changes()
        for survives in itertools.product([False, True], repeat=len(self._pending)):
            yield _changed(self._durable, itertools.compress(self._pending, survives))

    def sync(self, directory):
        self._note_changes()
        directory = directory.relative_to(self._folder)
        inside = [change for change in self._pending if next(iter(change)).parent == directory]
        self._pending = [change for change in self._pending if change not in inside]
        self._durable = _changed(self._durable, inside, keep_orphans=True)

    def _note_changes(self):
        before, now = self._seen, self._image()
        gone = dict.fromkeys(sorted(before.keys() - now.keys()), _GONE)
        new = {path: now[path] for path in sorted(now) if before.get(path, _GONE) != now[path]}
        is_rename = len(gone) == len(new) == 1 and before[next(iter(gone))] in new.values()
        changes = [{path: content} for path, content in (new | gone).items()]
        self._pending += [new | gone] if is_rename else changes
        self._seen = now


def _changed(image, changes, keep_orphans=False):
    for change in changes:
        image = image | change
    image = {path: content for path, content in image.items() if content is not _GONE}
    return {
        path: content
        for path, content in image.items()
        if keep_orphans or all(parent in image for parent in path.parents[:-1])
    }


def lay_out(image, folder):
    folder.mkdir()
    for path, content in sorted(image.items()):
        if content is None:
            (folder / path).mkdir()
        else:
            (folder / path).write_bytes(content)
