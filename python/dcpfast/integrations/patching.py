"""Implements `dcpfast.patch`.

The patch changes torch's classes, not the names that refer to them, so it also reaches code that
has already imported them. Each stock writer or reader is turned into ours as it is constructed.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from dcpfast._compat import patching as points
from dcpfast._io.options import PathLike, is_local, is_supported
from dcpfast.errors import NotSupported
from dcpfast.integrations import _accelerate, _composer, _megatron
from dcpfast.integrations._routed import RoutedReader, RoutedWriter, as_stock_reads
from dcpfast.plugin.reader import FastReader
from dcpfast.plugin.writer import FastWriter
from dcpfast.stats import logger

__all__ = ["Patch", "patch"]


class _Change(NamedTuple):
    owner: type
    name: str
    stock: Any


# A framework does not close what it takes for a stock writer, so by default keep no buffers.
_UNCACHED: dict[str, Any] = {"cache_staged_state_dict": False}

_lock = threading.Lock()
_in_force: list["Patch"] = []
_changes: list[_Change] = []


class Patch:
    """A call of `patch` that is in force. As a context manager it undoes itself."""

    def __init__(
        self, writer: Mapping[str, Any], reader: Mapping[str, Any], urls: bool = False
    ) -> None:
        self._writer, self._reader, self._urls = dict(writer), dict(reader), urls

    def undo(self) -> None:
        """Restores torch's own code, unless another patch is in force.

        Writers and readers that were built under the patch keep using dcpfast.
        """
        with _lock:
            if self in _in_force:
                _in_force.remove(self)
            while _changes and not _in_force:
                setattr(*_changes.pop())

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def patch(
    *,
    writer_options: Mapping[str, Any] | None = None,
    reader_options: Mapping[str, Any] | None = None,
    urls: bool = False,
) -> Patch:
    """Route DCP's file-system saves and loads through `FastWriter` and `FastReader`.

    Call it on every rank, before the framework loads or saves. Safetensors, stream extensions and
    unknown subclasses are left to stock torch, as are writers and readers that were built earlier.
    It reaches the thread and the process of `dcp.async_save`. Patches nest. A leading `~` stays a
    folder's name, as it is to stock torch, since the framework looks there.

    Args:
        writer_options: Arguments for each `FastWriter`. They win over the framework's.
        reader_options: Arguments for each `FastReader`.
        urls: Also take s3://, gs:// and az://, which are otherwise left to stock torch too.

    Raises:
        NotSupported: Something that the patch relies on is missing from torch or from a framework
            that is imported. Nothing has then been changed.
    """
    this = Patch(writer_options or {}, reader_options or {}, urls)
    # A bad option is better found now than at the first save.
    FastWriter("", **this._writer), FastReader("", **this._reader)
    _accelerate.check()
    _composer.check()
    with _lock:
        if not _changes:
            _install()
        _in_force.append(this)
    return this


def _install() -> None:
    url_writer, url_reader = map(points.fsspec_class, ("FsspecWriter", "FsspecReader"))
    wanted: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (points.storage_class("FileSystemWriter"), "__init__", _building(_route_writer)),
        (points.storage_class("FileSystemReader"), "__init__", _building(_route_reader)),
        (points.file_system_class(), "validate_checkpoint_id", _taking_our_paths),
        (url_writer, "__init__", _building_for_a_url(url_writer, RoutedWriter)),
        (url_reader, "__init__", _building_for_a_url(url_reader, RoutedReader)),
        *((executor, "execute_save", _with_writer) for executor in points.async_executors()),
    ]
    for owner, name, _ in wanted:
        if name not in vars(owner):
            raise points.gone(f"{owner.__name__} has no {name} of its own")
    for owner, name, wrap in wanted:
        _changes.append(_Change(owner, name, vars(owner)[name]))
        setattr(owner, name, wrap(vars(owner)[name]))
    logger.info(
        "patched torch.distributed.checkpoint to use FastWriter and FastReader: %s",
        ", ".join(f"{owner.__name__}.{name}" for owner, name, _ in _changes),
    )


def _building(route: Callable[[Any, dict[str, Any], FrameType, Patch], None]) -> Any:
    def wrap(stock: Any) -> Any:
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def build(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            given["path"] = as_stock_reads(given["path"])
            for latest in _in_force[-1:]:
                if is_supported(given["path"], latest._urls):
                    route(self, given, sys._getframe(1), latest)

        return build

    return wrap


def _takes(path: PathLike) -> bool:
    return is_supported(as_stock_reads(path), any(latest._urls for latest in _in_force[-1:]))


def _building_for_a_url(built: type, kind: Any) -> Any:
    """fsspec's writer and reader are not built at all, since they would need s3fs or its like."""

    def wrap(stock: Any) -> Any:
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def build(self: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            if (
                type(self) is built
                and _takes(path := as_stock_reads(given["path"]))
                and not is_local(path)
            ):
                store = {"storage_options": given.pop("kwargs", None)}
                if kind is RoutedWriter:
                    options = _UNCACHED | given | store | _in_force[-1]._writer
                else:
                    # The other arguments of fsspec's reader only tune its own batches.
                    options = {"path": given["path"]} | store | _in_force[-1]._reader
                _become(self, kind, options)
            if type(self) is not kind:
                stock(self, *args, **kwargs)

        return build

    return wrap


def _route_writer(writer: Any, given: dict[str, Any], caller: FrameType, patch: Patch) -> None:
    built: type = type(writer)
    if _megatron.is_background_writer(built):
        _megatron.check_background_writer()
        options = given | _megatron.DEFAULTS | patch._writer
        with _or_left_to_stock(FastWriter, options):
            _megatron.take_over(writer, caller, options)
        return None
    if built is not FileSystemWriter:
        return _leave(built)
    adapted = _composer.writer_for(caller) or _megatron.writer_for(caller)
    kind, defaults = adapted or _accelerate.writer_for(caller) or (RoutedWriter, {})
    return _become(writer, kind, _UNCACHED | given | defaults | patch._writer)


def _route_reader(reader: Any, given: dict[str, Any], caller: FrameType, patch: Patch) -> None:
    built: type = type(reader)
    if built is FileSystemReader:
        kind = _accelerate.reader_for(caller) or RoutedReader
    elif (derived := _composer.reader_for(built) or _megatron.reader_for(built)) is not None:
        kind = derived
    else:
        return _leave(built)
    return _become(reader, kind, given | patch._reader)


def _become(stock: Any, kind: Any, options: dict[str, Any]) -> None:
    base = FastWriter if issubclass(kind, FastWriter) else FastReader
    with _or_left_to_stock(base, options):
        ours = base(**options)
        stock.__class__ = kind
        # Ours keeps the path as a parsed location, behind a property.
        vars(stock).pop("path", None)
        vars(stock).update(vars(ours))


@contextlib.contextmanager
def _or_left_to_stock(base: type, options: dict[str, Any]) -> Iterator[None]:
    if unknown := options.keys() - inspect.signature(base).parameters.keys():
        raise points.gone(f"{base.__name__} takes no {min(unknown)!r}")
    try:
        yield
    except NotSupported as reason:
        logger.warning("%s is left to stock torch, unverified: %s", options["path"], reason)


@functools.cache
def _leave(subclass: type) -> None:
    """Warns once that a subclass is left to torch, since it may rely on anything in its base."""
    if not subclass.__module__.startswith(("torch.", "dcpfast.")):
        name = f"{subclass.__module__}.{subclass.__qualname__}"
        logger.warning("%s is left to stock torch, unverified: it is a subclass", name)


def _taking_our_paths(stock: Any) -> Any:
    """Accepts every path that the patch takes as a `checkpoint_id`.

    Stock gives a path with no writable parent to fsspec's reader, which verifies nothing.
    """

    def validate(cls: type, checkpoint_id: PathLike) -> bool:
        return _takes(checkpoint_id) or bool(stock.__func__(cls, checkpoint_id))

    return classmethod(validate)


def _with_writer(stock: Any) -> Any:
    """Builds the writer of an `async_save` at once.

    Stock builds it later, when the patch may have been undone, or in another process.
    """

    @functools.wraps(stock)
    def execute_save(*args: Any, **kwargs: Any) -> Any:
        path = kwargs.get("checkpoint_id")
        if kwargs.get("storage_writer") is None and path and _takes(path):
            kwargs["storage_writer"] = FileSystemWriter(path)
        return stock(*args, **kwargs)

    return execute_save
