"""Locations, and the options of a save or a load. It imports no torch, since the tools use it."""

import dataclasses
import json
import numbers
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, TypeVar

from dcpfast import _native
from dcpfast._io.launchers import ranks_on_this_node
from dcpfast._names import listed
from dcpfast.errors import NotSupported

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
_Options = TypeVar("_Options", "WriterOptions", "ReaderOptions")

# What `multiprocessing` pickles goes to another process, as for `dcp.async_save`, and to no file.
ForkingPickler.register(_native.Location, _native.Location.reduce_for_another_process)


def locate(path: PathLike, storage_options: StorageOptions = None) -> _native.Location:
    """Parses what a user gave as a path or a URL. A local path has no use for the options."""
    if not isinstance(storage_options, Mapping | None):
        raise NotSupported(
            f"storage_options must be a dict, not a {type(storage_options).__name__}"
        )
    return _native.Location(os.fsdecode(path), storage=[*flattened(storage_options or {})])


class _Concealed(dict[str, str]):
    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, "..."))


class Located:
    """A writer or a reader. Only its location holds its keys, and keeps them out of pickles."""

    _location: _native.Location

    @property
    def storage_options(self) -> StorageOptions:
        """A copy, with nested names joined by dots, whose `repr` shows no value."""
        return _Concealed(self._location.storage) or None

    @storage_options.setter
    def storage_options(self, options: StorageOptions) -> None:
        self._location = locate(self._location.path, options)


def flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """No message shows a value, which may be a secret."""
    for name, value in options.items():
        if value is None or (isinstance(value, Mapping) and not value):
            yield f"{prefix}{name}", ""
        elif isinstance(value, Mapping) and name == "token":
            yield name, json.dumps(dict(value))
        elif isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        elif isinstance(value, str | numbers.Real | os.PathLike):
            yield (
                f"{prefix}{name}",
                os.fspath(value) if isinstance(value, os.PathLike) else str(value),
            )
        else:
            kind = type(value).__name__
            raise NotSupported(f"the storage option '{prefix}{name}' cannot be a {kind}")


def is_supported(path: PathLike, urls: bool = True) -> bool:
    """Whether it is a local path, or else a URL that we take."""
    try:
        return isinstance(locate(path).path, Path) or urls
    except NotSupported:
        return False


def is_local(path: PathLike) -> bool:
    return is_supported(path, urls=False)


def as_integer(value: Any, least: int = 1) -> int | None:
    """Returns any library's integer as an `int`. None for a bool, a lesser one, or another type."""
    try:
        integer = operator.index(value)
    except TypeError:
        return None
    return integer if integer >= least and not isinstance(value, bool) else None


def check_thread_count(thread_count: int | None) -> None:
    if thread_count is not None and as_integer(thread_count) is None:
        raise NotSupported(f"thread_count must be a positive integer or None, not {thread_count!r}")


def native_context(thread_count: int | None, is_beside_training: bool = False) -> _native.Context:
    """Work beside training takes half of the rank's cores. With all, it would delay launches."""
    check_thread_count(thread_count)
    sharers = ranks_on_this_node() * (2 if is_beside_training else 1)
    return _native.Context(threads=thread_count, node_ranks=sharers)


@dataclasses.dataclass(frozen=True)
class WriterOptions:
    """The arguments of `FastWriter` that say how a save is written."""

    single_file_per_rank: bool = True
    sync_files: bool = True
    thread_count: int | None = None
    per_thread_copy_ahead: int = 10_000_000
    cache_staged_state_dict: bool = True
    overwrite: bool = True
    shared_filesystem: bool = True
    visibility_timeout: float | None = None
    direct_io: bool | None = None
    stock_file_names: bool = False

    def __post_init__(self) -> None:
        check_thread_count(self.thread_count)
        if self.visibility_timeout is not None and not self.visibility_timeout >= 0:
            raise NotSupported(
                f"visibility_timeout must be 0 or more, not {self.visibility_timeout}"
            )

    def applied_to(self, location: _native.Location, ranks: int = 1) -> _native.Location:
        return _configured(location, self.direct_io, bool(self.sync_files), ranks)


@dataclasses.dataclass(frozen=True)
class ReaderOptions:
    """The arguments of `FastReader` that say how a checkpoint is read."""

    verify: bool = True
    thread_count: int | None = None
    direct_io: bool | None = None
    trusted_classes: Iterable[type] = ()
    repair: bool = True

    def __post_init__(self) -> None:
        check_thread_count(self.thread_count)

    def applied_to(self, location: _native.Location, ranks: int = 1) -> _native.Location:
        return _configured(location, self.direct_io, True, ranks)


def _configured(
    location: _native.Location, direct_io: bool | None, sync: bool, ranks: int
) -> _native.Location:
    """Applies the options, and makes the location absolute so that `chdir` cannot affect it."""
    direct_io = None if direct_io is None else bool(direct_io)
    return location.absolute().with_options(direct_io=direct_io, sync=sync, ranks=ranks)


def options_of(kind: type[_Options], owner: object) -> _Options:
    """Reads the options from the attributes of a writer or a reader, which a user may change."""
    return kind(**{field.name: getattr(owner, field.name) for field in dataclasses.fields(kind)})


def parse_options(kind: type[_Options], given: Mapping[str, Any] | None) -> _Options:
    """Checks the dict that was passed as `writer_options` or `reader_options`."""
    argument = "writer_options" if kind is WriterOptions else "reader_options"
    if not isinstance(given, Mapping | None):
        raise NotSupported(f"{argument} must be a dict, not a {type(given).__name__}")
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [name for name in given or () if name not in known]:
        raise NotSupported(f"{argument} takes no {listed(unknown)}. It takes {', '.join(known)}")
    return kind(**given or {})
