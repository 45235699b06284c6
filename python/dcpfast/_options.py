"""Checks of the arguments that the writer and the reader share."""

import os
import re
from pathlib import Path

from . import _native
from .errors import NotSupported

PathLike = str | os.PathLike[str]

# pathlib turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[a-z0-9]+)*:/")


def is_local(path: PathLike) -> bool:
    return not _URL.match(os.fsdecode(path))


def local_path(path: PathLike) -> Path:
    name = os.fsdecode(path)
    if not is_local(name):
        raise NotSupported(
            f"{name}: URLs are not supported. Use a local or mounted directory, "
            "or torch's own writer and reader",
            name,
        )
    return Path(name)


def check_thread_count(thread_count: int | None) -> int | None:
    if thread_count is not None and (not isinstance(thread_count, int) or thread_count < 1):
        raise NotSupported(f"thread_count must be a positive integer or None, not {thread_count!r}")
    return thread_count


def settings(thread_count: int | None, direct_io: bool | None) -> _native.Settings:
    # The ranks on a node share its cores. torchrun says how many they are.
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    direct = None if direct_io is None else bool(direct_io)
    return _native.Settings(thread_count, int(ranks) if ranks.isdecimal() else 1, direct)
