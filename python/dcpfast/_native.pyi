"""The Rust core. It works without the GIL, and trusts the addresses that it is given.

A *row* is one stored thing: a chunk of a tensor, or a non-tensor value.
"""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, final

VERSION: str
DEBUG_BUILD: bool
DTYPES: list[str]
"""The dtypes whose records the core makes and parses."""

_Dims: TypeAlias = Sequence[int]
_Mode: TypeAlias = Literal["direct", "buffered"]
_Properties: TypeAlias = tuple[str, str, bool, int, bool]
"""dtype, layout, requires_grad, memory format, pin_memory."""
_Location: TypeAlias = tuple[str, int, int, bool]
"""File, offset, length, whether it is compressed."""
_Row: TypeAlias = tuple[int, str | None, int]
"""Its number, its dtype if it is a chunk, and the length of its record."""
_Step: TypeAlias = tuple[str | None, tuple[str, _Dims, _Dims] | None, Any, tuple[int, int] | None]
"""(key, (dtype, offsets, sizes), owner, (address, length)).

A key starts a record; None continues the last. A value has no chunk. With an address, the bytes
are a chunk's elements; without, the owner is the `bytes` of a whole record.
"""
_Request: TypeAlias = tuple[int, _Dims, int, _Dims, _Dims, int]
"""Row, offsets in its chunk; the destination's address, sizes, strides and element size."""

_Entry: TypeAlias = tuple[str, tuple[_Properties, _Dims, list[Any] | tuple[Table, int]] | None]
"""A key and, of a tensor, its properties, shape and chunks: as a list, or as a table's entry."""
_Overlap: TypeAlias = tuple[int, _Dims, int, _Dims, _Dims, _Dims]
"""A wanted chunk's number and the offsets in it; a stored chunk's number, its offsets and the
offsets in it; the lengths."""

@final
class Table:
    """Keys and their rows, in columns. It pickles packed."""

    def __new__(cls, packed: bytes) -> Table: ...
    @staticmethod
    def pack(entries: Sequence[_Entry]) -> bytes: ...
    def entries(self) -> list[tuple[str, _Properties | None, tuple[int, ...]]]:
        """Key, properties and shape."""

    def chunks(self, entry: int) -> list[list[tuple[int, ...]]]:
        """The offsets and sizes of each row of an entry."""

    def locations(self) -> list[_Location | None]: ...
    def overlaps(self, entry: int, chunks: Sequence[Any]) -> list[_Overlap]: ...

def plan_save(tables: list[bytes], to_lowest_rank: bool) -> tuple[Table, list[bytes]]:
    """Join the ranks' packed plans. Each rank gets a bit for each of its items, set to write it."""

@final
class Settings:
    def __new__(cls, threads: int | None, local_ranks: int, direct_io: bool | None) -> Settings: ...

@final
class Destination:
    """Where one save goes, and how it is committed."""

    def __new__(
        cls,
        directory: str | os.PathLike[str],
        settings: Settings,
        *,
        save_id: str,
        world_size: int,
        alone_as: int | None,
        overwrite: bool,
        sync: bool,
        shared_filesystem: bool,
        visibility_timeout: float | None,
        stock_file_names: bool = False,
    ) -> Destination: ...
    def check(self) -> None:
        """Raise if it holds a checkpoint that this save may not replace."""

    def commit(self, entries: list[_Entry], attributes: bytes, reports: list[bytes]) -> Table:
        """Check the ranks' reports against the planned entries, and publish the metadata."""

    def discard(self, reports: list[bytes]) -> None:
        """Remove the files of a save that will not be committed."""

@final
class Writer:
    """One rank's data files. Closing it before `finish` has succeeded removes them."""

    def __new__(cls, destination: Destination, rank: int, file_per_record: bool) -> Writer: ...
    def write(self, steps: list[_Step]) -> int:
        """Start writing a batch, and return its number. Its memory must stay as it is."""

    def wait(self, batch: int) -> None:
        """Wait until the memory of this batch, and of all before it, may be used again."""

    def finish(self) -> tuple[bytes, int, _Mode, bool]:
        """Sync. Return the packed report, the file count, the mode, and whether syncing works."""

    def close(self) -> None: ...

@final
class Checkpoint:
    def __new__(
        cls, directory: str | os.PathLike[str], settings: Settings, own_rank: int
    ) -> Checkpoint: ...
    @property
    def fingerprint(self) -> str:
        """Equal in two processes that opened the same save."""

    @property
    def is_ours(self) -> bool: ...
    def attributes(self) -> bytes:
        """A pickle of Metadata's other attributes, and those of its entries by key."""

    @property
    def table(self) -> Table: ...
    def find(self, key: str, offsets: _Dims | None, hint: int | None) -> _Row: ...
    def describe(self, row: int) -> _Row | None: ...
    def key_of(self, row: int) -> str | None: ...
    def broken_keys(self) -> list[str]:
        """Those whose chunks do not make up the tensor exactly."""

    def check_key(self, key: str) -> None:
        """Raise if the key is broken."""

    def check_files(self, rows: list[int]) -> None:
        """Raise if a file of these rows is missing or has the wrong size."""

@final
class Reader:
    """Nothing that it has read may be trusted until `finish` has returned."""

    def __new__(cls, checkpoint: Checkpoint, verify: bool) -> Reader: ...
    def read(self, requests: list[_Request]) -> list[int]:
        """Fill the destinations. Return the rows left out because only torch can decode them."""

    def read_records(self, rows: list[int]) -> list[bytes]: ...
    def is_stock(self) -> bool: ...
    def damage(self, row: int, problem: str) -> Exception:
        """The error that blames a row's file and key."""

    def finish(self) -> tuple[_Mode, int, int]:
        """Return the mode, the bytes read, and how many records had no checksum."""

# The tools return their reports as JSON.

def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    settings: Settings,
    request: dict[str, Any],
) -> str: ...
def inspect(path: str | os.PathLike[str], settings: Settings) -> str: ...
def verify(path: str | os.PathLike[str], settings: Settings) -> str: ...
def diff(a: str | os.PathLike[str], b: str | os.PathLike[str], settings: Settings) -> str: ...
def clean(path: str | os.PathLike[str], settings: Settings, remove: bool) -> str: ...
def run_command(name: str, arguments: list[str]) -> int:
    """Run `reshard` or `dcpfast`, and return its exit status. It takes over SIGINT and SIGTERM."""
