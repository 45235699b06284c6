"""`.metadata` against Python's own pickle, and what a stranger's file cannot do."""

import collections
import copy
import dataclasses
import decimal
import enum
import os
import pickle
import pickletools
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import (
    CheckpointError,
    CorruptCheckpoint,
    FastReader,
    IncompleteCheckpoint,
    NotSupported,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import (
    WRITERS,
    assert_same,
    fails_with,
    load,
    loaded_like,
    rewrite_as_stock,
    save,
    stock_metadata,
)

STATE = {"model": {"w": torch.randn(3, 4), "b": torch.ones(2, dtype=torch.int8)}, "step": 3}


class Annotating(dcp.DefaultSavePlanner):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def create_global_plan(self, all_plans):
        plans, metadata = super().create_global_plan(all_plans)
        metadata.extra = metadata.state_dict_metadata["model.w"].note = self.extra
        return plans, metadata


@dataclasses.dataclass
class Recipe:
    name: str
    parts: list


class Color(enum.Enum):
    RED = 1


class Sized:
    def __new__(cls, *, size):
        instance = super().__new__(cls)
        instance.size = size
        return instance

    def __getnewargs_ex__(self):
        return (), {"size": self.size}

    def __eq__(self, other):
        return type(other) is Sized and other.size == self.size


@dataclasses.dataclass
class Made:
    number: int

    @classmethod
    def make(cls, number):
        return cls(number)

    def __reduce__(self):
        return Made.make, (self.number,)


OBJECTS = [
    Recipe("r", [Recipe("inner", []), Recipe("inner", [])]),
    Color.RED,
    Sized(size=4),
    decimal.Decimal("1.5"),
    collections.deque([1, 2]),
    collections.defaultdict(list, a=[1]),
    Recipe,
    Made(3),
    [dcp.metadata.MetadataIndex("k", [n, 1 << 40], n) for n in range(4)],
]


@WRITERS
def test_it_equals_what_pickle_reads(path, writer):
    save(STATE, path, writer)
    found, expected = FastReader(path).read_metadata(), stock_metadata(path)
    expected.storage_meta.load_id = found.storage_meta.load_id
    for entry in expected.state_dict_metadata.values():
        if hasattr(getattr(entry, "properties", None), "strides"):
            entry.properties.strides = None
    assert type(found) is dcp.Metadata
    assert found == expected
    assert copy.deepcopy(found) == expected
    again = pickle.dumps(FastReader(path).read_metadata())
    assert b"dcpfast" not in again
    assert pickle.loads(again).storage_data == expected.storage_data


def test_the_pickle_suits_older_torch_and_python(path):
    save(STATE, path)
    raw = (path / ".metadata").read_bytes()
    modules = {arg.split()[0] for op, arg, _ in pickletools.genops(raw) if op.name == "GLOBAL"}
    assert all(module.startswith("torch") for module in modules)
    assert stock_metadata(path).storage_meta.checkpoint_id == str(path)

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            spy = type(name, (), {"__setstate__": lambda _, state: lengths.append(len(state))})
            return spy if name == "TensorProperties" else super().find_class(module, name)

    lengths = []
    with open(path / ".metadata", "rb") as stream:
        Spy(stream).load()
    assert lengths == [5, 5]


def test_stock_torch_loads_it_without_dcpfast(path):
    save({"w": torch.arange(100_000.0), "step": 3}, path)
    program = f"""
import sys; sys.modules["dcpfast"] = None
import torch, torch.distributed.checkpoint as dcp
state = {{"w": torch.zeros(100_000), "step": 0}}
dcp.load(state, checkpoint_id={str(path)!r})
assert state["step"] == 3 and torch.equal(state["w"], torch.arange(100_000.0))
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)


ATOMS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()
)
VALUES = st.recursive(
    ATOMS | st.sets(ATOMS, max_size=3) | st.frozensets(ATOMS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(ATOMS, inner),
    max_leaves=15,
)


@settings(max_examples=80)
@given(value=VALUES, protocol=st.sampled_from([4, 5]))
def test_any_plain_value_that_a_planner_adds_survives(value, protocol):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        save(STATE, path, planner=Annotating(value), sync_files=False)
        assert stock_metadata(path).extra == value
        assert FastReader(path).read_metadata().extra == value
        (path / ".metadata").write_bytes(pickle.dumps(stock_metadata(path), protocol))
        assert FastReader(path).read_metadata().state_dict_metadata["model.w"].note == value


def test_sharing_and_cycles_survive(path):
    loop = [list(range(2500))]
    loop += [loop[0], (loop,)]
    save(STATE, path, planner=Annotating(loop))
    for found in (stock_metadata(path).extra, FastReader(path).read_metadata().extra):
        assert found[0] == loop[0] and found[1] is found[0] and found[2][0] is found


@WRITERS
def test_unknown_objects_are_inert_and_can_be_written_back(tmp_path, writer):
    save(STATE, tmp_path / "first", writer, Annotating(OBJECTS))
    inert = FastReader(tmp_path / "first").read_metadata().extra
    assert not isinstance(inert[0], Recipe)
    assert inert[0].parts[0].name == "inner"
    save(STATE, tmp_path / "second", planner=Annotating(copy.deepcopy(inert)))
    assert stock_metadata(tmp_path / "second").extra == OBJECTS
    assert b"dcpfast._inert" not in pickletools.optimize(
        (tmp_path / "second/.metadata").read_bytes()
    )


def test_trusted_classes_are_rebuilt(path):
    save(STATE, path, planner=Annotating(OBJECTS))
    assert (
        FastReader(path, trusted_classes=[Recipe, Color]).read_metadata().extra[:2] == OBJECTS[:2]
    )


def test_nothing_is_executed(path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(path / "sprung"),)

    save(STATE, path)
    rewrite_as_stock(path, lambda metadata: setattr(metadata, "trap", Trap()))
    assert_same(loaded_like(STATE, path), STATE)
    assert not (path / "sprung").exists()
    stock_metadata(path)
    assert (path / "sprung").exists()


@dataclasses.dataclass
class OwnStorageInfo:
    relative_path: str
    offset: int
    length: int


def move_files(metadata, to):
    for index, info in metadata.storage_data.items():
        metadata.storage_data[index] = OwnStorageInfo(
            to(info.relative_path), info.offset, info.length
        )


def test_storage_records_are_known_by_their_fields(path):
    save(STATE, path / "rank 0")
    (path / "rank 0/.metadata").rename(path / ".metadata")
    rewrite_as_stock(path, lambda metadata: move_files(metadata, "rank 0/{}".format))
    assert_same(loaded_like(STATE, path), STATE)


@pytest.mark.parametrize("prefix", ["../checkpoint/", "{path}/"])
def test_no_path_leads_out_of_the_directory(path, prefix):
    save(STATE, path)
    rewrite_as_stock(path, lambda m: move_files(m, lambda name: prefix.format(path=path) + name))
    with fails_with(CorruptCheckpoint, "names the data file"):
        loaded_like(STATE, path)


def test_what_could_not_be_read_back_is_not_saved(path):
    deep = []
    for _ in range(200):
        deep = [deep]
    with fails_with(NotSupported, "128 levels"):
        save(STATE, path, planner=Annotating(deep))
    with fails_with(CheckpointError, "cannot be pickled"):
        save(STATE, path, planner=Annotating(lambda: None))
    assert list(path.iterdir()) == []


def test_a_huge_file_is_refused_unread(path):
    save(STATE, path)
    os.truncate(path / ".metadata", 5 << 30)
    with pytest.raises(NotSupported, match="4 GiB"):
        FastReader(path).read_metadata()


def test_an_unknown_extension_is_refused(path):
    def transform(metadata):
        next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.rot13/1"]

    save(STATE, path)
    rewrite_as_stock(path, transform)
    with pytest.raises(NotSupported, match="extension"):
        FastReader(path).read_metadata()


def test_a_subclass_may_rename_keys_in_the_metadata(path):
    class Renaming(FastReader):
        def read_metadata(self):
            metadata = super().read_metadata()
            entries = metadata.state_dict_metadata
            entries["renamed"] = entries.pop("model.w")
            metadata.storage_data = {
                dataclasses.replace(index, fqn=index.fqn.replace("model.w", "renamed")): info
                for index, info in metadata.storage_data.items()
            }
            return metadata

    save(STATE, path)
    found = {"renamed": torch.zeros(3, 4)}
    load(found, path, Renaming)
    assert_same(found["renamed"], STATE["model"]["w"])

    rewrite_as_stock(
        path, lambda m: setattr(m.state_dict_metadata["model.w"], "size", torch.Size([6, 4]))
    )
    with fails_with(IncompleteCheckpoint, "12 of the 24"):
        load({"renamed": torch.zeros(6, 4)}, path, Renaming)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("share", [False, True], ids=["distinct", "shared sizes"])
def test_thousands_of_chunks_equal_what_pickle_reads(path, protocol, share):
    """Enough of them to cross frames, to need long references, and to be decoded in batches."""
    entries, table = {}, {}
    for dims in range(1, 11):
        key, ones = f"t{dims}" * (40 if dims > 8 else 1) * dims, (1,) * (dims - 1)
        starts = [n * 7**dims for n in range(300)]
        chunks = [
            dcp.ChunkStorageMetadata(
                torch.Size((at, *[0] * len(ones))), torch.Size((7**dims, *ones))
            )
            for at in starts
        ]
        size = torch.Size((300 * 7**dims, *ones))
        entries[key] = dcp.TensorStorageMetadata(dcp.metadata.TensorProperties(), size, chunks)
        for n, chunk in enumerate(chunks):
            index = dcp.metadata.MetadataIndex(key, chunk.offsets, n if n % 5 else None)
            if share:
                vars(index)["offset"] = chunk.offsets
            table[index] = dcp.filesystem._StorageInfo(f"__{n}_0.distcp", n << 4 * dims, n)
    path.mkdir()
    (path / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, None, table), protocol))
    found = FastReader(path).read_metadata()
    assert found.state_dict_metadata == entries
    assert found.storage_data == table
