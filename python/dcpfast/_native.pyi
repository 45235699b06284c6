"""The Rust core. It works without the GIL, and trusts the addresses that it is given.

A *row* is one stored thing: a chunk of a tensor, or a non-tensor value.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, final, type_check_only

from dcpfast._io.native import Entry, Piece, Request
from dcpfast._io.team import Team
from dcpfast._tensors.shards import AnyBox

VERSION: str
DEBUG_BUILD: bool
DTYPES: list[str]
"""The dtypes whose records the core makes and parses."""
SCHEMA: dict[str, str]
"""The keys that `format/schema.rs` names, with no dot after a prefix."""
WRAPPERS: list[str]
DATA_PARALLEL: str
PEFT: dict[Literal["base", "adapted", "original", "copies", "magnitudes"], str]
"""The parts of a weight's name that `format/module_names.rs` describes."""

def bare(key: str) -> str:
    """Returns the key without the names that wrappers added."""

def without_adapter(name: str, adapter: str) -> str | None:
    """Returns the key that peft's file has for a weight, or None if it is not that adapter's."""

_Dims: TypeAlias = tuple[int, ...]
_Mode: TypeAlias = Literal["direct", "buffered"]

@final
class Location:
    """A path in a store, with the options of its use. Its `str` is the path.

    It refuses to be pickled if it holds a credential.
    """

    def __new__(
        cls,
        text: str,
        direct_io: bool | None = None,
        sync: bool = True,
        storage: Sequence[tuple[str, str]] = ...,
    ) -> Location: ...
    @property
    def path(self) -> Path | str:
        """A `Path` for a local location, and text for a URL."""

    @property
    def storage(self) -> list[tuple[str, str]]: ...
    def reduce_for_another_process(self) -> tuple[type[Location], tuple[Any, ...]]:
        """As `__reduce__`, credentials and all."""

    def with_path(self, text: str) -> Location:
        """Parses another path, with the same storage options."""

    def names(self) -> list[str]:
        """Lists the folder."""

    def delete(self, names: list[str]) -> None:
        """Durably removes those of the folder's files that are there."""

    def __deepcopy__(self, memo: object, /) -> Location: ...
    def with_options(self, *, direct_io: bool | None, sync: bool, ranks: int = 1) -> Location:
        """So many `ranks` share an object store's rates."""

    def absolute(self) -> Location: ...

@final
class Context:
    """The threads that an operation may use."""

    def __new__(cls, *, threads: int | None, node_ranks: int) -> Context: ...

@final
class Properties:
    """The fields of torch's `TensorProperties`, by their names in `torch`."""

    dtype: str
    layout: str
    requires_grad: bool
    memory_format: int
    pin_memory: bool
    def __new__(
        cls, *, dtype: str, layout: str, requires_grad: bool, memory_format: int, pin_memory: bool
    ) -> Properties: ...

@final
class TableEntry:
    key: str
    properties: Properties | None
    """None for a value."""
    shape: _Dims

@final
class Row:
    number: int
    dtype: str | None
    """None for a value."""
    length: int
    """Of its record."""

@final
class Record:
    file: str
    offset: int
    length: int
    is_compressed: bool

@final
class Overlap:
    """The box that a wanted box and a stored chunk have in common."""

    wanted: int
    """The wanted box's position among those that were given."""
    wanted_offsets: _Dims
    in_wanted: _Dims
    stored: int
    """The chunk's position among those of its entry."""
    stored_offsets: _Dims
    in_stored: _Dims
    sizes: _Dims
    row: Row

@final
class Table:
    """Keys and their rows, in columns. It pickles packed."""

    def __new__(cls, packed: bytes) -> Table: ...
    @staticmethod
    def pack(entries: Sequence[Entry]) -> bytes: ...
    def entries(self) -> list[TableEntry]: ...
    def chunks(self, entry: int) -> list[list[_Dims]]:
        """Returns the offsets and the sizes of each row of an entry."""

    def records(self) -> list[Record | None]:
        """Returns where each row is stored, if it is."""

    def overlaps(self, entry: int, boxes: Sequence[AnyBox]) -> list[Overlap]: ...

@final
class Replicas:
    """The sets of ranks that hold the same chunks. They are numbered from 1."""

    holders: list[bytes]
    """For each rank, a `u32` for each of its rows: its set, or 0 if no other rank holds it."""
    first_holders: list[int]
    """The lowest rank of each set."""
    spared_bytes: int
    """What the ranks hold and do not write."""

def plan_save(tables: list[bytes], to_lowest_rank: bool) -> tuple[Table, list[bytes], Replicas]:
    """Join the ranks' packed plans. Each rank gets a bit for each of its items, set to write it."""

@final
class Destination:
    """Where one save goes, and how it is committed."""

    def __new__(
        cls,
        folder: Location,
        context: Context,
        *,
        save_id: str,
        world_size: int,
        alone_as: int | None,
        overwrite: bool,
        shared_filesystem: bool,
        visibility_timeout: float | None,
        stock_file_names: bool,
    ) -> Destination: ...
    def check(self) -> None:
        """Raise if it holds a checkpoint that this save may not replace."""

    def commit(self, entries: list[Entry], attributes: bytes, reports: list[bytes]) -> Table:
        """Check the ranks' reports against the planned entries, and publish the metadata."""

    def discard(self, reports: list[bytes]) -> None:
        """Remove the files of a save that will not be committed."""

    def discard_by_token(self, token: str) -> None:
        """The same, for a save whose reports never arrived."""

@final
class WriteSummary:
    report: bytes
    """A packed table of what was written where."""
    files: int
    io_mode: _Mode
    is_synced: bool
    """False if the file system cannot sync."""

@final
class GroupFile:
    """The file of a group of tensors that may be shared with an earlier checkpoint."""

    def __new__(cls, group: int, offered: list[str], barred: list[str]) -> GroupFile: ...
    @property
    def has_earlier(self) -> bool: ...

def checksums_by_key(report: bytes) -> dict[str, int]:
    """A hint of which keys have changed between two saves."""

def digests(
    context: Context, owner: object, addresses: list[int], lengths: list[int], offset: int
) -> list[int]:
    """Of spans of host memory that `owner` holds. Each starts `offset` bytes into its tensor."""

def transpose(target: int, source: int, shape: tuple[int, ...], stride: int, itemsize: int) -> None:
    """Copies a matrix whose columns are `stride` elements apart, from one address to another."""

def digest_coefficients() -> list[int]:
    """One for each word of a block."""

def digests_of_block_sums(sums: bytes, runs: list[tuple[int, int]]) -> list[int]:
    """Each run of the sums is given by the number of its first block, and its count."""

def fingerprint(
    context: Context, shape: Sequence[int], chunk: Any, element: int, owner: object, address: int
) -> int:
    """Of a box in host memory. Those of a tensor's boxes add up, modulo 2**128, to its own."""

@final
class Writer:
    """One rank's data files. Closing it before `finish` has succeeded removes them."""

    def __new__(
        cls,
        destination: Destination,
        *,
        rank: int,
        token: str | None,
        file_per_record: bool,
        planned_bytes: int,
    ) -> Writer: ...
    @staticmethod
    def of_group(
        destination: Destination,
        *,
        rank: int,
        token: str,
        planned_bytes: int,
        file: GroupFile,
        earlier: Location | None,
    ) -> Writer:
        """With `earlier`, it shares that folder's file, and fails if its bytes differ."""

    @property
    def lanes(self) -> int:
        """How many records may be given piece by piece in turn. Each goes into another file."""

    def write(self, pieces: list[Piece], may_change: bool) -> int:
        """Start writing a batch, and return its number. What `may_change` is copied first."""

    def wait(self, batch: int) -> None:
        """Wait until the memory of this batch, and of all before it, may be used again."""

    def digests(self) -> list[int]:
        """Of what was written for each array that may change, once all batches are waited for."""

    def non_finite(self) -> list[int]:
        """By then too, the numbers of the weights' arrays that have a NaN or an infinity."""

    def finish(self) -> WriteSummary: ...
    def close(self) -> None: ...

@final
class Checkpoint:
    def __new__(
        cls, folder: Location, context: Context, own_rank: int, world_size: int
    ) -> Checkpoint:
        """Where each rank stored its own copy of a key, `own_rank`'s is used."""

    @property
    def fingerprint(self) -> str:
        """Equal in two processes that opened the same save."""

    @property
    def is_ours(self) -> bool: ...
    @property
    def saved_world_size(self) -> int | None:
        """Stock torch records none."""

    def file_sizes(self) -> dict[str, int | None]: ...
    def audit_file(self, name: str) -> None:
        """Raise unless every byte of a data file is as it was written."""

    def attributes(self) -> bytes:
        """A pickle of Metadata's other attributes, and those of its entries by key."""

    @property
    def table(self) -> Table: ...
    def find(self, key: str, offsets: Sequence[int] | None, hint: int | None) -> Row: ...
    def row(self, number: int) -> Row | None: ...
    def key_of(self, row: int) -> str | None: ...
    def broken_keys(self) -> list[str]:
        """Those whose chunks do not make up the tensor exactly."""

    def check_key(self, key: str) -> None:
        """Raise if the key is broken."""

    def check_files(self, rows: list[int]) -> None:
        """Raise if a file of these rows is missing or has the wrong size."""

    def own_copies(self) -> dict[str, tuple[list[int], list[int]]]:
        """The keys that stand for this rank's own copy, each with that copy's offsets and sizes."""

    def foreign_copies(self) -> set[str]:
        """The other keys that were kept by rank."""

    def has_copies(self) -> bool:
        """Whether ranks' copies stand beside their usual keys, as `dcpfast.save` leaves them."""

    def with_own_copies(self, rank: int, world_size: int, saved_size: int) -> Checkpoint:
        """Puts `rank`'s copies under their usual keys, if the two sizes are equal."""

    def lost_ranks(self) -> list[int]:
        """Those whose parts a rescue does without."""

    def pack_union(self) -> bytes | None:
        """Packs a rank-local save of ours, so that another rank need read only its own part."""

    def differing_keys(self) -> set[str] | None:
        """In a rank-local save, those of which the ranks' copies differ. None in any other."""

    def archived_keys(self) -> set[str]:
        """Those of the tensors of which only the records say whether they are plain."""

    def open_wrappers(self, rows: list[int]) -> Wrappers:
        """Finds out which of these rows of tensors are not plain. It reads only their headers."""

    def damage(self, row: int, problem: str) -> Exception:
        """Makes the error for a damaged row, which names its file and its key."""

@final
class Wrappers:
    outlines: dict[int, tuple[bytes, int]]
    """For each row of a wrapper subclass, its outline and the row in `inner` of its first
    stand-in. The outline is a verified `torch.save` archive of a pair: a list of tensors on the
    meta device, and the wrapper, in which they stand for its inner tensors."""
    others: set[int]
    """The rows that only torch can decode."""
    inner: Checkpoint

@final
class Dict:
    """A dict in a `torch.save` file."""

    kind: str
    versions: dict[str, int]
    """Of the modules that made it, by their paths."""
    is_empty: bool

@final
class Source:
    """A checkpoint of any format, of which only what lists its keys has been read."""

    def __new__(
        cls,
        location: Location,
        context: Context,
        own_rank: int,
        only_dcp: bool,
        union: bytes | None,
    ) -> Source: ...
    @staticmethod
    def of_base(location: Location, context: Context) -> Source:
        """Opens a Hugging Face folder, which may have only a config."""

    @property
    def config(self) -> str | None:
        """The JSON of a folder that is not DCP."""

    @property
    def adapter_config(self) -> str | None: ...
    def codes(self) -> dict[str, list[str]]:
        """The tensors that mean nothing without scales, each with the scales in its module."""

    @property
    def format(self) -> Literal["dcp", "safetensors", "pt"]: ...
    @property
    def is_folder(self) -> bool: ...
    @property
    def is_by_rank(self) -> bool: ...
    @property
    def doubts(self) -> list[str]: ...
    def keys(self) -> list[str]: ...
    def dicts(self) -> dict[str, Dict]: ...
    def scalars(self) -> dict[str, bool | int | float | str | None]:
        """Those of a `torch.save` file, which need no unpickler."""

    def safetensors_metadata(self) -> dict[str, str]: ...
    def check_is_no_shard(self, key: str) -> None: ...
    def take_own_copies(self, rank: int, world_size: int) -> None:
        """Of what `FastWriter` kept by rank. It must come before any renaming."""

    def rename_prefixes(self, rules: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Returns the rules with their dots. Like `rename_keys`, it comes before `checkpoint`."""

    def rename_keys(self, new_keys: dict[str, str]) -> None: ...
    def checkpoint(self) -> Checkpoint: ...

@final
class ReadSummary:
    io_mode: _Mode
    bytes_read: int
    unverifiable: int
    """How many records had no checksum."""

@final
class StartedRead:
    def wait(self) -> list[int]:
        """Return what `Reader.read` would. It may be called once."""

    def cancel(self) -> None:
        """Make it give up any request over a network."""

@final
class Reader:
    """Nothing that it has read may be trusted until `finish` has returned."""

    def __new__(cls, checkpoint: Checkpoint, verify: bool) -> Reader: ...
    def successor(self) -> Reader:
        """A new one that uses this one's buffers and open files."""

    def cancel(self) -> None:
        """Interrupt its reads and its successors', on whichever thread they wait."""

    def announce(self, rows: list[int]) -> None:
        """Name the rows that `read` and `start` will be asked for."""

    def read(self, requests: list[Request]) -> list[int]:
        """Fill the destinations. Return the rows left out because only torch can decode them."""

    @property
    def bytes_in_flight(self) -> int | None:
        """For an object store, how much should be asked for at once."""

    def start(self, requests: list[Request], owner: object) -> StartedRead:
        """The same in the background. `owner` holds the destinations, and is kept until it ends."""

    def read_records(self, rows: list[int]) -> list[bytes]: ...
    def finish(self) -> ReadSummary: ...

@final
class Line:
    """The line of checkpoints that a run saves to. It pickles."""

    def __new__(cls, number: int, fork: tuple[int, int] | None) -> Line: ...
    def step_name(self, step: int) -> str: ...
    def rescue_name(self, step: int, id: str) -> str: ...

@type_check_only
class Spared(Protocol):
    """What retention cannot tell from the disk."""

    @property
    def rejected(self) -> set[str]: ...
    @property
    def in_use(self) -> set[str]: ...
    @property
    def rescue_id(self) -> str | None: ...

@type_check_only
class Found(TypedDict):
    name: str
    step: int
    is_rescue: bool
    committed: float | None

@type_check_only
class Search(TypedDict):
    found: Found | None
    line: Line
    unfinished: list[tuple[str, str]]
    doubts: list[str]
    mistake: str | None
    start: str

@final
class Catalog:
    """The folders of a run, by name. `rust/core/src/catalog` documents each method.

    A method that returns a list of strings returns its failures, each of which costs only space.
    """

    def __new__(
        cls, root: Location, context: Context, *, keep: int | None, keep_every: int | None
    ) -> Catalog: ...
    def location(self, name: str) -> Location: ...
    def is_a_frameworks(self) -> bool: ...
    def search(self, at: int | str | None, rejected: set[str]) -> Search: ...
    def set_start(
        self, start: str, ranks: int, rejected: list[tuple[str, str]], local: str | None
    ) -> None: ...
    def take_over(self) -> list[str]: ...
    def check_writer(self) -> None: ...
    def note_damage(self, name: str, reason: str, is_incomplete: bool) -> None: ...
    def saved_as(self, line: Line, step: int) -> str | None: ...
    def offers(
        self, line: Line, step: int, rejected: set[str], ranks: int
    ) -> tuple[str | None, list[list[list[str]]]]: ...
    def branch_if_kept(self, line: Line, step: int, tag: str | None) -> Line: ...
    def begin_save(self, line: Line, step: int, tag: str | None) -> None: ...
    def confirm(self, line: Line, name: str, tag: str | None) -> None: ...
    def end_save(self, name: str) -> list[str]: ...
    def begin_rescue(self, line: Line) -> None: ...
    def record_refusal(self, name: str, rank: int, reason: str) -> None: ...
    def first_refusal(self, name: str) -> str | None: ...
    def committed_parts(self, name: str) -> int: ...
    def local_run(self) -> tuple[str, int] | None: ...
    def note_local_run(self, last_saved: int) -> str: ...
    def is_new_line(self, line: Line) -> bool: ...
    def change_line(self, line: Line) -> None: ...
    def own_local_step(self, step: int) -> str: ...
    def local_steps(self, names: list[str]) -> list[tuple[str, int]]: ...
    def clear_dead_saves(self, spared: Spared) -> list[str]: ...
    def clear_rescues(self, line: Line, spared: Spared) -> list[str]: ...
    def apply_retention(self, step: int, spared: Spared) -> list[str]: ...

def why_no_tag(tag: str) -> str | None: ...

_Fetch: TypeAlias = Callable[[str, int, int, int], None]
"""Takes a file's name, an offset, and the address and the length of the memory to fill."""

@final
class NodeFolder:
    """A run's steps on this node. `rust/core/src/catalog/node.rs` documents each method."""

    def __new__(cls, local: Location, name: str) -> NodeFolder: ...
    def label(self, root: Location) -> str: ...
    def id(self) -> str | None: ...
    def free_bytes(self) -> int | None: ...
    def steps(self) -> list[str]: ...
    @staticmethod
    def is_from_a_later_start(step: str, other: str) -> bool: ...
    def location(self, step: str) -> Location: ...
    def holding(self, step: str) -> dict[str, int]: ...
    def remove(self, step: str) -> None: ...
    def pull(self, context: Context, step: str, files: dict[str, int], fetch: _Fetch) -> None: ...
    def note_whole(self, step: str) -> None: ...

@final
class Lender:
    def __new__(cls) -> Lender: ...
    def read(self, folder: NodeFolder, step: str, name: str, offset: int, length: int) -> int:
        """Returns the address of those bytes of a file, which holds until the next call."""

def scattered(folder: Location, files: dict[str, tuple[int, bool]], fetch: _Fetch) -> Location:
    """A folder to read from. Each file has its size, and whether this node has it in `folder`."""

@final
class Deadline:
    """A native thread that ends the process with `status` once it has run out.

    It starts when one of `signals` is written to `wakeup_fd`, or on `start`. It runs out after
    `patience` with no completed write and no call of `extend`. Only `close` ends it.
    """

    def __new__(cls, patience: timedelta, *, signals: Sequence[int], status: int) -> Deadline: ...
    @property
    def wakeup_fd(self) -> int: ...
    @property
    def has_heard(self) -> bool: ...
    def start(self) -> None: ...
    def extend(self) -> None: ...
    def take_signals(self) -> bytes:
        """Returns the numbers of all signals that have arrived since the last call."""
    def close(self) -> None: ...

def fail_after_shutdown() -> bool:
    """Makes the exit status 1. Returns False if the interpreter has no room for that."""

def completed_writes() -> int:
    """Grows while any save of this process makes progress."""

def put_aside(folder: Location) -> str | None:
    """Moves a checkpoint into a subfolder, whole. Returns the reason if the store cannot."""

def remove_aside(folder: Location) -> None: ...
def find_aside(folder: Location) -> Location | None:
    """Returns where the folder's checkpoint is, if its last save left it aside."""

# The tools return their reports as JSON.

@final
class Rewrite:
    def __new__(cls, request: dict[str, Any]) -> Rewrite: ...

def convert(
    source: Location, destination: Location, context: Context, rewrite: Rewrite, team: Team | None
) -> str: ...
def export(
    weights: list[tuple[str, str, list[int]]],
    read: Callable[[list[tuple[Any, ...]]], None],
    destination: Location,
    context: Context,
    rewrite: Rewrite,
    team: Team,
) -> str:
    """Converts a live model. `weights` has each name, dtype and shape.

    `read` fills boxes, each given by its weight's number, its offsets and sizes, and its strides in
    bytes, address and length.
    """

def average(
    sources: list[Location],
    weights: list[float] | None,
    destination: Location,
    context: Context,
    rewrite: Rewrite,
) -> str: ...
def copy(source: Location, destination: Location, context: Context) -> str: ...
def latest(root: Location, context: Context, team: Team | None) -> str: ...
def ls(root: Location, context: Context) -> str: ...
def inspect(path: Location, context: Context, keys: dict[str, Any], values: bool) -> str: ...
def verify(path: Location, context: Context, finite: bool) -> str: ...
def diff(a: Location, b: Location, context: Context, keys: dict[str, Any]) -> str: ...
def clean(path: Location, context: Context, remove: bool, older_than: str | None) -> str: ...
def run_command(name: str, arguments: list[str]) -> int:
    """Run `reshard` or `dcpfast`, and return its exit status. It takes over SIGINT and SIGTERM."""
