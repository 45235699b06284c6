"""Making archives of any pickle, and loading them by default."""

import io
import re
import zipfile

import numpy as np
import torch
from dcpfast import NotSupported
from dcpfast._pickles import unpickled


class Reduced:
    """Is pickled as the reduction that it is given."""

    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def archive(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


def with_pickle(pickled, like=None):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive(like))) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))
    return stream.getvalue()


def loads(record):
    return unpickled(record, True, "here", "key")


def refusal(record):
    try:
        loads(record)
    except NotSupported as error:
        return re.search(r"holds an? (\S+), which could run code", str(error))[1]
    return None


def described(value):
    """Equal for values that are equal and of the same types throughout."""
    if isinstance(value, torch.Tensor):
        content = None if value.is_meta else repr(value.detach())
        return type(value), value.shape, value.dtype, value.layout, content, described(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), described(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, np.dtype):
        return value, repr(value), value.metadata
    if isinstance(value, dict):
        items = [(described(key), described(inner)) for key, inner in value.items()]
        return type(value), getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple):
        return type(value), [*map(described, value)], getattr(value, "__dict__", None)
    return type(value), value, None if isinstance(value, int | set | frozenset) else repr(value)
