"""Unpickles the free-form parts of `.metadata` without importing or running what they name.

The core and saved pickles name this module, so it cannot move.
"""

import collections
import copyreg
import functools
import io
import pathlib
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import StorageMeta

_PLAIN_DATA: dict[tuple[str, str], Any] = {
    ("torch", "Size"): torch.Size,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("pathlib", "PosixPath"): pathlib.PosixPath,
    ("pathlib._local", "PosixPath"): pathlib.PosixPath,
    (StorageMeta.__module__, "StorageMeta"): StorageMeta,
}


class _InertType(type):
    """The type of stand-in classes."""

    def __call__(cls: Any, *args: Any) -> Any:
        instance = cls.__new__(cls, *args)
        instance._recipe.callable = cls
        return instance

    def __repr__(cls) -> str:
        return f"<inert {cls.__module__}.{cls.__qualname__}>"


class _Recipe:
    """How the pickle builds an object."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.callable: Any = None
        """The callable that made the object, or None if `__new__` did."""
        self.args, self.kwargs = args, kwargs
        self.state: Any = None
        self.items: list[Any] = []
        self.entries: list[tuple[Any, Any]] = []


class Inert(metaclass=_InertType):
    """Stands in for an object whose class was not imported.

    Its attributes can be read, and a `FastWriter` writes it back as the object that it was.
    """

    _recipe: _Recipe

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "Inert":
        instance = object.__new__(cls)
        instance._recipe = _Recipe(args, kwargs)
        return instance

    def __call__(self, *args: Any) -> Any:
        """Records a call: this object may stand for a method that rebuilds another object."""
        result = type(self)(*args)
        result._recipe.callable = self
        return result

    def __setstate__(self, state: Any) -> None:
        self._recipe.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recipe.entries.append((key, value))

    def append(self, item: Any) -> None:
        self._recipe.items.append(item)

    def __getattr__(self, name: str) -> Any:
        state = self._recipe.state
        if isinstance(state, dict) and name in state and not name.startswith("__"):
            return state[name]
        raise AttributeError(
            f"{self!r} has no attribute {name!r}. For the real object, pass its class in "
            "FastReader(trusted_classes=...)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        cls, recipe = type(self), self._recipe
        make: tuple[Any, tuple[Any, ...]]
        if recipe.callable is not None:
            make = recipe.callable, recipe.args
        elif recipe.kwargs:
            make = copyreg.__newobj_ex__, (cls, recipe.args, recipe.kwargs)  # type: ignore[attr-defined]
        else:
            make = copyreg.__newobj__, (cls, *recipe.args)  # type: ignore[attr-defined]
        return *make, recipe.state, iter(recipe.items), iter(recipe.entries)

    def __repr__(self) -> str:
        return f"<inert {type(self).__module__}.{type(self).__qualname__} object>"


@functools.cache
def inert_class(module: str, name: str) -> type:
    """Returns the stand-in for a class or a function.

    A stand-in pickles as a call of this function, which the core rewrites to the original name.
    """
    return _InertType("Inert", (Inert,), {"__module__": module, "__qualname__": name})


def _reduce_class(cls: type) -> Any:
    return inert_class, (cls.__module__, cls.__qualname__)


copyreg.pickle(_InertType, _reduce_class)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, trusted: Iterable[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = _PLAIN_DATA | {(cls.__module__, cls.__qualname__): cls for cls in trusted}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        known = self._known.get((module, name))
        return inert_class(module, name) if known is None else known


def loads(data: bytes, trusted: Iterable[Any]) -> Any:
    """Unpickles bytes that the core has checked. Builds only `trusted` classes and plain data."""
    return _Unpickler(data, trusted).load()
