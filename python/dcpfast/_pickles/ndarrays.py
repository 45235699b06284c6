"""The rules for NumPy's dtypes, scalars and arrays.

NumPy's `__setstate__` methods believe what they are given: a dtype's sizes, its offsets, and the
flag that says that its items are pointers. So none is called. Each object is made in one step, by a
public constructor, from its arguments and its state together.
"""

import functools
import math
import re
import sys
from typing import Any, NamedTuple

from dcpfast._pickles.calls import Call, Make, Refused, Rule, as_asked, name_of

_CODE = re.compile(r"[biufcSUVMm]\d+")
_UNIT = re.compile(r"[A-Za-z]+")
_HAS_OBJECTS, _IS_ALIGNED = 0x01, 0x80


class Tables(NamedTuple):
    globals: dict[str, Any]
    rules: dict[Any, Rule]
    need_state: tuple[Any, ...] = ()
    take_a_global: tuple[Any, ...] = ()
    scalar_types: tuple[type, ...] = ()


def _numpy() -> Any:
    """torch has imported it, if it is installed."""
    return sys.modules.get("numpy")


@functools.cache
def tables() -> Tables:
    if (np := _numpy()) is None:
        return Tables({}, {})
    empty = np.empty(0)
    reconstruct, from_buffer = empty.__reduce__()[0], empty.__reduce_ex__(5)[0]
    scalar = np.float64().__reduce__()[0]
    scalar_types = tuple({np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"})
    names = {name_of(kind): kind for kind in (np.dtype, np.ndarray, *scalar_types)}
    names |= {"numpy.bool": np.bool_, "numpy.bool_": np.bool_}
    for core in ("numpy.core", "numpy._core"):
        names[f"{core}.multiarray._reconstruct"] = reconstruct
        names[f"{core}.multiarray.scalar"] = scalar
        names[f"{core}.numeric._frombuffer"] = from_buffer
    rules: dict[Any, Rule] = {
        np.dtype: _dtype,
        reconstruct: _array,
        scalar: _scalar,
        from_buffer: _from_buffer,
    }
    return Tables(names, rules, (np.dtype, reconstruct), (reconstruct,), scalar_types)


def without_data(value: Any) -> Any:
    """For an array, an empty one that is pickled in the same way. Anything else is returned."""
    np = _numpy()
    is_bytes = np is not None and isinstance(value, np.ndarray) and not value.dtype.hasobject
    if not is_bytes or not value.ndim:
        return value
    # Slicing some subclasses gives a plain array.
    empty = value[:0]
    return empty if type(empty) is type(value) else empty.view(type(value))


def _plain(dtype: Any) -> Any:
    if not isinstance(dtype, _numpy().dtype) or dtype.hasobject:
        raise TypeError("not a dtype of plain bytes")
    return dtype


def _dtype(call: Call) -> Make | None:
    np, code = _numpy(), call.args[0]
    _, order, subarray, names, fields, size, _, flags, *extra = call.state
    if flags & _HAS_OBJECTS:
        raise Refused("numpy.object_")
    if not _CODE.fullmatch(code) or order not in ("<", ">", "|"):
        return None
    metadata: Any = extra[0] if extra else None
    spec: Any = order + code
    if code[0] in "Mm":
        metadata, (unit, count, *_) = metadata
        if type(count) is not int or not _UNIT.fullmatch(unit := unit.decode()):
            return None
        spec += "" if unit == "generic" else f"[{count}{unit}]"
    elif subarray is not None:
        spec = _plain(subarray[0]), subarray[1]
    if names is not None:
        parts = [fields[name] for name in names]
        layout = {
            "names": list(names),
            "formats": [_plain(part[0]) for part in parts],
            "offsets": [part[1] for part in parts],
            "titles": [part[2] if len(part) > 2 else None for part in parts],
            "itemsize": size if code[0] == "V" else np.dtype(spec).itemsize,
            "aligned": bool(flags & _IS_ALIGNED),
        }
        spec = layout if code[0] == "V" else (spec, layout)
    dtype = _plain(np.dtype(spec, metadata=metadata) if metadata else np.dtype(spec))
    return (lambda: dtype) if size in (-1, dtype.itemsize) else None


def _scalar(call: Call) -> Make | None:
    dtype, data = call.args
    is_whole = type(data) is bytes and len(data) >= _plain(dtype).itemsize
    return as_asked(call) if is_whole and dtype.subdtype is None else None


def _array(call: Call) -> Make | None:
    np, (_, shape, dtype, is_fortran, data) = _numpy(), call.state
    if call.args[0] is not np.ndarray or type(data) is not bytes or type(shape) is not tuple:
        return None
    if not all(type(size) is int and size >= 0 for size in shape):
        return None
    if len(data) != math.prod(shape) * _plain(dtype).itemsize:
        return None
    order = "F" if is_fortran else "C"
    return lambda: np.ndarray(shape, dtype, data, order=order).copy(order)


def _from_buffer(call: Call) -> Make | None:
    data, dtype, *_ = call.args
    _plain(dtype)
    return as_asked(call) if type(data) in (bytes, bytearray) else None
