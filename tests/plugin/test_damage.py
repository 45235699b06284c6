"""A load is right or it raises."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint, FastReader, IncompleteCheckpoint
from support.checkpoints import (
    WRITERS,
    assert_same,
    blank,
    damage,
    fails_with,
    flip_bit,
    load,
    loaded_like,
    random_bits,
    record_of,
    rewrite_as_stock,
    save,
)
from torch.distributed.checkpoint import ChunkStorageMetadata

STATE = {
    "small": random_bits((2000,)),
    "large": random_bits((700, 1000), seed=1),
    "notes": "n" * 9000,
}


@WRITERS
@pytest.mark.parametrize("key", STATE)
def test_a_flipped_bit_names_the_file_and_the_key(path, writer, key):
    save(STATE, path, writer)
    file = damage(path, key)
    with fails_with(CorruptCheckpoint, "checksum.*Restore") as failure:
        loaded_like(STATE, path)
    error = pickle.loads(pickle.dumps(failure.error))
    assert (error.path, error.key) == (str(file), key)
    assert file.name in str(error) and key in str(error)
    others = {name: value for name, value in STATE.items() if name != key}
    assert_same(loaded_like(others, path), others)


@WRITERS
def test_no_flipped_byte_of_any_file_loads_wrongly(path, writer):
    state = {"t": torch.arange(6.0).view(2, 3), "step": 7}
    save(state, path, writer)
    # A stock .metadata has no checksum, and so is left out.
    files = [
        f for f in path.iterdir() if f.suffix == ".distcp" or writer is not dcp.FileSystemWriter
    ]
    refused = 0
    for file in files:
        for offset in range(0, file.stat().st_size, 3):
            flip_bit(file, offset, offset % 8)
            try:
                assert_same(loaded_like(state, path, thread_count=1, direct_io=False), state)
                assert file.name != ".metadata"
            except dcp.CheckpointException as wrapper:
                assert isinstance(wrapper.failures[0][0], CheckpointError), (file, offset)
                refused += 1
            flip_bit(file, offset, offset % 8)
    assert refused > 200


@WRITERS
def test_damage_is_found_on_the_way_through_the_ring(path, writer):
    save(STATE, path, writer)
    damage(path, "large")
    with fails_with(CorruptCheckpoint, "key .large."):
        load({"large": torch.zeros(1000, 700).t()}, path)


@WRITERS
def test_verify_false_loads_what_is_there(path, writer):
    save(STATE, path, writer)
    damage(path, "large")
    found = blank(STATE)
    assert load(found, path, verify=False).stats.verified == "no"
    assert (found["large"].view(torch.int32) != STATE["large"].view(torch.int32)).sum() == 1


def test_a_valid_record_in_the_wrong_place_is_caught(tmp_path):
    for name, seed in [("a", 1), ("b", 2)]:
        save({"t": random_bits((100,), seed=seed)}, tmp_path / name)
    shutil.copy(record_of(tmp_path / "b", "t")[0], record_of(tmp_path / "a", "t")[0])
    with fails_with(CorruptCheckpoint):
        load({"t": torch.zeros(100)}, tmp_path / "a")


def test_a_stock_record_of_another_shape_is_caught(tmp_path):
    for name, shape in [("a", (4, 6)), ("b", (6, 4))]:
        save({"t": torch.zeros(shape)}, tmp_path / name, dcp.FileSystemWriter)
    shutil.copy(tmp_path / "b" / "__0_0.distcp", tmp_path / "a")
    with fails_with(CorruptCheckpoint, r"\[6, 4\]"):
        load({"t": torch.zeros(4, 6)}, tmp_path / "a")


@WRITERS
def test_a_zeroed_value_is_caught(path, writer):
    save(STATE, path, writer)
    file, offset, length = record_of(path, "notes")
    with open(file, "r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(length))
    with fails_with(CorruptCheckpoint, "key .notes."):
        loaded_like(STATE, path)


@WRITERS
def test_a_short_file_is_found_before_any_tensor_is_touched(path, writer):
    save(STATE, path, writer)
    file = record_of(path, "large")[0]
    os.truncate(file, file.stat().st_size - 1)
    found = blank(STATE)
    with fails_with(IncompleteCheckpoint, file.name):
        load(found, path, verify=False)
    assert_same(found, blank(STATE))


def test_a_long_file_is_refused(path):
    save(STATE, path)
    with open(record_of(path, "large")[0], "ab") as stream:
        stream.write(b"x")
    with fails_with(CorruptCheckpoint, "bytes, not"):
        loaded_like(STATE, path)


def shrink(metadata):
    metadata.state_dict_metadata["small"].chunks[0].sizes = torch.Size([1999])


def unlist(metadata):
    metadata.storage_data = {i: s for i, s in metadata.storage_data.items() if i.fqn != "small"}


def overlap(metadata):
    metadata.state_dict_metadata["small"].chunks.append(ChunkStorageMetadata((5,), (9,)))
    info = next(s for i, s in metadata.storage_data.items() if i.fqn == "small")
    metadata.storage_data[dcp.metadata.MetadataIndex("small", [5])] = info


@pytest.mark.parametrize(
    ("edit", "kind"),
    [(shrink, IncompleteCheckpoint), (unlist, IncompleteCheckpoint), (overlap, CorruptCheckpoint)],
)
def test_chunks_that_do_not_make_up_the_tensor(path, edit, kind):
    save(STATE, path)
    rewrite_as_stock(path, edit)
    found = blank(STATE)
    with fails_with(kind, "key .small."):
        load(found, path)
    assert_same(found, blank(STATE))
    assert_same(loaded_like({"large": STATE["large"]}, path), {"large": STATE["large"]})


def test_ours_pickled_again_is_verified_as_stock(path):
    save(STATE, path)
    assert load(blank(STATE), path).stats.verified == "checkpoint"
    rewrite_as_stock(path)
    assert load(blank(STATE), path).stats.verified == "records"
    damage(path, "large")
    with fails_with(CorruptCheckpoint):
        loaded_like(STATE, path)


def cut_metadata(path):
    os.truncate(path / ".metadata", (path / ".metadata").stat().st_size - 5)


def fifo_for_metadata(path):
    (path / ".metadata").unlink()
    os.mkfifo(path / ".metadata")


@pytest.mark.parametrize(
    ("harm", "kind"),
    [
        (cut_metadata, CorruptCheckpoint),
        (lambda path: (path / ".metadata").write_bytes(b""), CorruptCheckpoint),
        (lambda path: (path / ".metadata").write_bytes(pickle.dumps([1])), CorruptCheckpoint),
        (lambda path: (path / ".metadata").unlink(), IncompleteCheckpoint),
        (shutil.rmtree, FileNotFoundError),
        (fifo_for_metadata, OSError),
    ],
)
def test_bad_metadata_gives_the_same_error_directly_and_through_dcp(path, harm, kind):
    save(STATE, path)
    harm(path)
    with pytest.raises(kind, match=str(path)):
        FastReader(path).read_metadata()
    with fails_with(kind, str(path)):
        loaded_like(STATE, path)
