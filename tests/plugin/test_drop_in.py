"""Whatever works with FileSystemWriter and FileSystemReader: options, planners and reuse."""

import dataclasses
import inspect
import io
import logging
import pickle
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import (
    CheckpointError,
    CheckpointExists,
    FastReader,
    FastWriter,
    IncompleteCheckpoint,
    NotSupported,
)
from support.checkpoints import (
    READERS,
    WRITERS,
    assert_same,
    blank,
    fails_with,
    listing,
    load,
    loaded_like,
    random_bits,
    save,
    stock_metadata,
)
from support.ranks import run_ranks

STATE = {"a": random_bits((50, 60), seed=1), "b": random_bits((50, 60), seed=2), "step": 4}


@pytest.mark.parametrize(
    ("ours", "stock"), [(FastWriter, dcp.FileSystemWriter), (FastReader, dcp.FileSystemReader)]
)
def test_stock_arguments_are_taken_in_order_and_with_their_defaults(path, ours, stock):
    parameters = inspect.signature(stock).parameters
    assert list(inspect.signature(ours).parameters)[: len(parameters)] == list(parameters)
    assert ours(path, **{n: p.default for n, p in parameters.items() if n != "path"}).path == path


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (FastWriter, "_extensions", [object()]),
        (FastWriter, "serialization_format", "safetensors"),
        (FastWriter, "thread_count", 0),
        (FastWriter, "visibility_timeout", -1),
        (FastReader, "_extension_registry", object()),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, make, name, value):
    with pytest.raises(NotSupported, match=name):
        make(path, **{name: value})


@pytest.mark.parametrize("make", [FastWriter, FastReader])
@pytest.mark.parametrize("url", ["nosuch://b/run", Path("nosuch://b/run"), "simplecache::s3://b"])
def test_a_url_of_an_unknown_kind_is_refused(path, make, url):
    assert not make.validate_checkpoint_id(url) and make.validate_checkpoint_id(path)
    with pytest.raises(NotSupported, match="URLs are not supported"):
        make(url)
    with pytest.raises(NotSupported, match="URLs are not supported"):
        make(path).reset(url)


def test_one_writer_and_reader_for_many_checkpoints(tmp_path):
    writer, reader = FastWriter("unused"), FastReader("unused")
    names = ["a b/größe", "second", "a b/größe"]
    for step, name in enumerate(names):
        dcp.save({"step": step}, storage_writer=writer, checkpoint_id=tmp_path / name)
        found = {"step": None}
        dcp.load(found, storage_reader=reader, checkpoint_id=str(tmp_path / name))
        assert found == {"step": step}
    assert pickle.loads(pickle.dumps(writer)).path == pickle.loads(pickle.dumps(reader)).path


def test_each_save_has_its_own_id(path):
    writer = FastWriter(path)
    assert len({dcp.save(STATE, storage_writer=writer).storage_meta.save_id for _ in range(2)}) == 2


@WRITERS
def test_overwrite_false(path, writer):
    save(STATE, path, writer, overwrite=False)
    with fails_with(CheckpointExists, "already holds a checkpoint"):
        save({"step": 5}, path, overwrite=False)
    assert_same(loaded_like(STATE, path), STATE)


@pytest.mark.parametrize(
    ("options", "files"),
    [({"thread_count": 1}, 1), ({"thread_count": 3}, 3), ({"single_file_per_rank": False}, 5)],
)
def test_how_many_files(path, options, files):
    state = {str(n): torch.full((1_200_000,), float(n)) for n in range(5)}
    assert save(state, path, **options).stats.files == files == len(listing(path)) - 1
    assert_same(loaded_like(state, path, dcp.FileSystemReader), state)


def test_more_files_than_descriptors(path):
    def job(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        save(state, path, single_file_per_rank=False, sync_files=False)
        assert_same(loaded_like(state, path), state)

    state = {str(n): torch.tensor(n) for n in range(400)}
    run_ranks(1, job)


def test_data_files_may_be_symlinks_as_in_a_model_cache(tmp_path):
    save(STATE, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{file.name}")
    assert_same(loaded_like(STATE, tmp_path / "snapshot"), STATE)


def test_stats_and_one_line_of_log(path, caplog):
    with caplog.at_level(logging.INFO, "dcpfast"):
        written = save({"a": STATE["a"]}, path, direct_io=False).stats
        read = load({"a": torch.zeros(50, 60)}, path, direct_io=False).stats
    assert (written.bytes, written.io_mode) == (read.bytes, read.io_mode) == (12_000, "buffered")
    assert list(written.seconds) == ["plan", "write", "commit"]
    assert list(read.seconds) == ["metadata", "plan", "read"]
    lines = [record.getMessage() for record in caplog.records if record.name == "dcpfast"]
    assert lines == [f"saved to {path}: {written}", f"loaded from {path}: {read}"]


def test_importing_dcpfast_does_not_import_torch():
    program = "import sys, dcpfast; dcpfast.CorruptCheckpoint; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_core_works_without_the_gil(path):
    """The commit waits for a file, which only another Python thread can put back."""

    class Late(FastWriter):
        def finish(self, metadata, results):
            (file,) = path.iterdir()
            hidden = file.rename(path / "hidden")
            threading.Timer(0.1, hidden.rename, [file]).start()
            super().finish(metadata, results)

    save(STATE, path, Late, visibility_timeout=30)
    assert_same(loaded_like(STATE, path), STATE)


class OneBuffer(dcp.DefaultSavePlanner):
    buffer = torch.empty(50, 60)

    def resolve_data(self, write_item):
        data = super().resolve_data(write_item)
        return self.buffer.copy_(data) if isinstance(data, torch.Tensor) else data


class OneBufferThenCommit(dcp.DefaultLoadPlanner):
    buffer = torch.empty(50, 60)

    def resolve_tensor(self, read_item):
        return self.buffer

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(tensor)


def test_planners_that_hand_out_one_buffer_again_and_again(path, small_ring):
    save(STATE, path, planner=OneBuffer())
    assert_same(loaded_like(STATE, path, planner=OneBufferThenCommit()), STATE)


def test_a_planners_temporaries_do_not_pile_up(path):
    class Cloning(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            assert all(torch._C._storage_Use_Count(s._cdata) == 1 for s in storages)
            copy = super().resolve_data(write_item).clone()
            storages.append(copy.untyped_storage())
            return copy

    storages = []
    save({"a": STATE["a"], "b": STATE["b"], "c": STATE["a"]}, path, planner=Cloning())
    assert len(storages) == 3


class Halving(dcp.DefaultSavePlanner):
    """It hands out another dtype than it planned."""

    def transform_object(self, write_item, value):
        return value.bfloat16()


@WRITERS
@READERS
def test_a_planner_that_casts(path, writer, reader):
    state = {"t": torch.randn(30, 7)}
    save(state, path, writer, Halving())
    assert_same(loaded_like(state, path, reader), {"t": state["t"].bfloat16().float()})


def test_the_metadata_has_the_dtype_that_is_in_the_files(path):
    save({"t": torch.randn(3)}, path, planner=Halving())
    assert stock_metadata(path).state_dict_metadata["t"].properties.dtype is torch.bfloat16


def test_a_planner_that_hands_out_another_shape_is_refused(path):
    class Flattening(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value.flatten()

    with fails_with(CheckpointError, r"'a'.*\[50, 60\].*\[3000\]"):
        save({"a": STATE["a"]}, path, planner=Flattening())


@WRITERS
def test_a_planner_with_its_own_encoding_of_values(path, writer):
    class Text(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return io.BytesIO(value.encode())

    class FromText(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            self.original_state_dict[read_item.dest_index.fqn] = value.read().decode()

    state = {"word": "hello", "nothing": ""}
    save(state, path, writer, Text())
    assert loaded_like(state, path, planner=FromText()) == state


def test_a_planned_item_with_no_result_is_refused(path):
    class Forgetful(FastWriter):
        def write_data(self, plan, planner):
            return super().write_data(dataclasses.replace(plan, items=plan.items[1:]), planner)

    class Dropping(FastWriter):
        def finish(self, metadata, results):
            super().finish(metadata, [results[0][1:]])

    for writer in (Forgetful, Dropping):
        with fails_with(IncompleteCheckpoint, "Nothing was committed"):
            save(STATE, path, writer)


@pytest.mark.skipif(not hasattr(dcp.SavePlanner, "_cached_metadata"), reason="no plan caching")
def test_plan_caching_across_saves_and_writers(tmp_path):
    def job(rank):
        for step, writer in enumerate([FastWriter, FastWriter, dcp.FileSystemWriter, FastWriter]):
            state = {f"r{rank}": torch.full((5,), float(step))}
            save(
                state,
                tmp_path / str(step),
                writer,
                dcp.DefaultSavePlanner(enable_plan_caching=True),
            )

    run_ranks(2, job)
    for step in range(4):
        expected = dict.fromkeys(["r0", "r1"], torch.full((5,), float(step)))
        assert_same(loaded_like(expected, tmp_path / str(step), dcp.FileSystemReader), expected)
        assert b"dcpfast." not in (tmp_path / str(step) / ".metadata").read_bytes()


def test_torchs_own_converter_can_use_the_reader(path):
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

    save({"nested": STATE}, path)
    assert_same(
        _load_state_dict_from_keys({"nested"}, storage_reader=FastReader(path)), {"nested": STATE}
    )


def test_without_flattening(path):
    save(STATE, path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    found = blank(STATE)
    load(found, path, planner=dcp.DefaultLoadPlanner(False, False))
    assert_same(found, STATE)


def test_a_tensor_that_changes_during_the_save_is_refused(path):
    class Meddling(dict):
        def __reduce__(self):
            state["a"].add_(1)
            return dict, ()

    save(STATE, path)
    state = {"a": torch.zeros(50, 60), "later": (Meddling(),)}
    with fails_with(CheckpointError, "'a' was changed"):
        save(state, path)
    assert_same(loaded_like(STATE, path), STATE)
