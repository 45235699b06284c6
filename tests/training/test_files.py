"""A `torch.save` file is verified as it is loaded."""

import collections
import contextlib
import os
import zipfile

import dcpfast
import numpy
import pytest
import torch
from dcpfast import CheckpointError, CorruptCheckpoint, NotSupported
from support.checkpoints import assert_same, flip_bit
from support.ranks import run_ranks
from torch import nn


def saved_to(file, seed=0):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    state = {"model": model.state_dict(), "pair": (7, torch.rand(2)), "none": torch.zeros(0)}
    torch.save(state | {"unread": torch.full([4], 1.5)}, file)
    return model, state["pair"]


def loaded_from(file):
    model, state = nn.Linear(3, 2), {"pair": None}
    report = dcpfast.load(file, model, state=state)
    return {"model": model.state_dict(), **dict(enumerate(state["pair"]))}, report.verified


def test_no_flipped_byte_loads_wrongly(tmp_path):
    model, pair = saved_to(file := tmp_path / "model.pt")
    expected = {"model": model.state_dict(), **dict(enumerate(pair))}
    for offset in range(0, file.stat().st_size, 5):
        flip_bit(file, offset, offset % 8)
        with contextlib.suppress(CheckpointError):
            assert_same(loaded_from(file)[0], expected, f"with byte {offset} flipped")
        flip_bit(file, offset, offset % 8)
    assert loaded_from(file)[1] == "records"


def test_only_what_is_loaded_is_checked(tmp_path):
    model, _ = saved_to(file := tmp_path / "model.pt")
    flip_bit(file, file.read_bytes().index(torch.full([4], 1.5).numpy().tobytes()))
    assert_same(loaded_from(file)[0]["model"], model.state_dict())
    with pytest.raises(CorruptCheckpoint, match=r"model\.pt: it has been damaged"):
        dcpfast.load(file, model, state={"unread": None})


def test_a_file_with_no_checksums_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        model, _ = saved_to(tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    found, verified = loaded_from(tmp_path / "model.pt")
    assert_same(found["model"], model.state_dict())
    assert verified == "partly"


def test_a_file_that_was_zipped_again_is_not_mapped(tmp_path):
    saved_to(tmp_path / "model.pt")
    with (
        zipfile.ZipFile(tmp_path / "model.pt") as stored,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    with pytest.raises(NotSupported, match="it has been compressed"):
        loaded_from(tmp_path / "small.pt")


def test_ranks_that_open_different_files_fail_together(tmp_path):
    def job(rank):
        saved_to(tmp_path / f"{rank}.pt", seed=rank)
        with pytest.raises(CheckpointError, match=r"ranks \[1\] opened different files"):
            loaded_from(tmp_path / f"{rank}.pt")

    run_ranks(2, job)


def test_containers_keys_and_odd_tensors_come_back_as_they_were(tmp_path):
    shared, tied = torch.arange(6.0), torch.rand(2)
    entry = {
        "counts": collections.Counter({3: 1}),
        "by_number": collections.OrderedDict([(2, tied), (1, [tied, {}])]),
        "dotted": {"a": torch.rand(1), "a.b": torch.rand(2)},
        "views": {"turned": shared.view(2, 3).t(), "in_a_tuple": (shared[1:],)},
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": torch.eye(2).to_sparse(),
        "parameter": nn.Parameter(torch.rand(2)),
    }
    file = tmp_path / os.fsdecode(b"caf\xe9.pt")
    torch.save({"model": {}, "entry": entry}, file)
    state = {"entry": None}
    assert dcpfast.load(file, nn.Identity(), state=state).verified == "records"
    torch.testing.assert_close(state["entry"], entry, rtol=0, atol=0)
    assert {k: type(v) for k, v in state["entry"].items() if isinstance(v, dict)} == {
        k: type(v) for k, v in entry.items() if isinstance(v, dict)
    }
    assert list(state["entry"]["by_number"]) == [2, 1]


def test_damage_to_a_tensor_inside_a_value_is_found(tmp_path):
    _, (_, inner) = saved_to(file := tmp_path / "model.pt")
    flip_bit(file, file.read_bytes().index(inner.numpy().tobytes()))
    with pytest.raises(CorruptCheckpoint, match="fail their checksum"):
        loaded_from(file)


class Statistics:
    """It looks at its tensor as it is unpickled."""

    def __init__(self, counts):
        self.counts, self.total = counts, int(counts.sum())

    def __reduce__(self):
        return Statistics, (self.counts,)


def test_a_file_with_objects_of_other_libraries_is_loaded_and_verified(tmp_path):
    model, counts = nn.Linear(3, 2), torch.arange(40, 50)
    torch.save({"model": model.state_dict(), "seen": Statistics(counts)}, file := tmp_path / "a.pt")

    def load(**options):
        dcpfast.load(file, found := nn.Linear(3, 2), state=(state := {"seen": None}), **options)
        return {"model": found.state_dict(), "total": state["seen"].total}

    with pytest.raises(NotSupported, match=r"holds a test_files\.Statistics"):
        load()
    assert_same(load(weights_only=False), {"model": model.state_dict(), "total": 445})
    for tensor in (counts, model.weight.detach()):
        flip_bit(file, offset := file.read_bytes().index(tensor.numpy().tobytes()))
        with pytest.raises(CorruptCheckpoint, match="it has been damaged"):
            load(weights_only=False)
        flip_bit(file, offset)


def test_a_file_with_numpy_values_loads_by_default(tmp_path):
    model, rate = nn.Linear(3, 2), numpy.cos(0.5)
    torch.save({"model": model.state_dict(), "rate": rate}, tmp_path / "a.pt")
    dcpfast.load(tmp_path / "a.pt", found := nn.Linear(3, 2), state=(state := {"rate": 0}))
    assert_same(found.state_dict(), model.state_dict())
    assert state["rate"] == rate and type(state["rate"]) is numpy.float64
