"""Finds what the default load would refuse in a value, by loading it without its tensors' data."""

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from dcpfast._compat import serialization
from dcpfast._pickles import ndarrays
from dcpfast._pickles.calls import Call, Make
from dcpfast._pickles.loading import name_refused_by
from dcpfast._pickles.policy import Policy
from dcpfast._pickles.unpickler import Unpickler

_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL
_SCALARS = frozenset({type(None), bool, int, float, str})


def refused_name(value: object) -> str | None:
    """The dotted name of the first thing in `value` that the default load would refuse, if any.

    It is None for a value that cannot be pickled, which the save itself reports.
    """
    if type(value) in _SCALARS:
        return None
    stream = io.BytesIO()
    with contextlib.suppress(Exception):
        if serialization.is_weights_only_forced():
            torch.save(value, stream)
            return refused_in_record(stream.getvalue())
        (pickler := _Pickler(stream)).dump(value)
        return _refused_in(stream.getvalue(), pickler.left_out.__getitem__)
    return None


def refused_in_record(record: bytes) -> str | None:
    """The same, for the `torch.save` archive of a value."""
    if serialization.is_weights_only_forced():
        # torch's own unpickler then decides, and it cannot do without the data.
        return _refusal_of(lambda: torch.load(io.BytesIO(record), "cpu", weights_only=True))
    (pickled,) = serialization.archive_members(record, ["data.pkl"])
    return _refused_in(pickled, serialization.meta_storage_for_id)


def _refused_in(pickled: bytes, persistent_load: Callable[[Any], object]) -> str | None:
    with contextlib.suppress(pickle.UnpicklingError):
        _PlainUnpickler(io.BytesIO(pickled)).load()
        return None
    unpickler = Unpickler(io.BytesIO(pickled), _PolicyWithoutData(), encoding="utf-8")
    vars(unpickler)["persistent_load"] = persistent_load
    return _refusal_of(unpickler.load)


def _refusal_of(load: Callable[[], object]) -> str | None:
    try:
        load()
    except pickle.UnpicklingError as error:
        return name_refused_by(error) or "object"
    except Exception:
        # A class that the user allows may need its tensors' data. That is no refusal.
        return None
    return None


class _PlainUnpickler(pickle.Unpickler):
    """Quickly passes a pickle that names nothing, as most do."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError


class _PolicyWithoutData(Policy):
    def maker(self, call: Call) -> Make:
        make = super().maker(call)
        reads_data = any(call.callee is reader for reader in serialization.rebuilds_from_data)
        return (lambda: torch.empty(0, device="meta")) if reads_data else make


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, but for what would take a copy of much data."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, _PROTOCOL)
        self.left_out: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            value = serialization.meta_storage_like(value)
        elif type(value) is not bytes:
            return None
        self.left_out.append(value)
        return len(self.left_out) - 1

    def reducer_override(self, value: Any) -> Any:
        empty = ndarrays.without_data(value)
        return NotImplemented if empty is value else empty.__reduce_ex__(_PROTOCOL)
