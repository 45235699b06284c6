"""Checkpoints that other releases of torch, and other projects, wrote."""

import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
from dcpfast import FastReader, IncompleteCheckpoint
from support.checkpoints import bits, fails_with, load
from torch.distributed.checkpoint import TensorStorageMetadata

OWN = Path(__file__).parent.parent / "corpus"


def public(name):
    if "DCPFAST_CORPUS" not in os.environ:
        pytest.skip("DCPFAST_CORPUS is not set")
    return Path(os.environ["DCPFAST_CORPUS"]) / name


def check(folder):
    expected = json.loads((folder / "expected.json").read_text())
    tensors = {k: t for k, t in expected["tensors"].items() if hasattr(torch, t["dtype"])}
    values = expected.get("values", {})
    state = {
        k: torch.empty(t["shape"], dtype=getattr(torch, t["dtype"])) for k, t in tensors.items()
    }
    # torch 2.3 stores the items of a list under keys of their own.
    stored = FastReader(folder / "checkpoint").read_metadata().state_dict_metadata
    state |= {k: None if k in stored else [None] * len(value) for k, value in values.items()}
    reader = load(state, folder / "checkpoint")
    for key, tensor in tensors.items():
        assert hashlib.sha256(bits(state[key])).hexdigest() == tensor["sha256"], key
    assert json.loads(json.dumps({key: state[key] for key in values})) == values
    return reader


@pytest.mark.parametrize("folder", sorted(OWN.glob("torch-*")), ids=lambda folder: folder.name)
def test_stock_checkpoints(folder):
    stats = check(folder).stats
    assert stats.verified == ("partly" if "no-crc" in folder.name else "records")


def test_class_names_of_torch_2_0():
    assert check(public("public-lightning-2023")).stats.verified == "records"


def test_megatron_metadata_without_data():
    path = public("public-bionemo-metadata") / "checkpoint"
    metadata = FastReader(path).read_metadata()
    assert (len(metadata.state_dict_metadata), len(metadata.storage_data)) == (51, 111)
    assert metadata.mcore_data.keys() <= metadata.state_dict_metadata.keys()
    key, entry = next(iter(metadata.state_dict_metadata.items()))
    assert isinstance(entry, TensorStorageMetadata)
    with fails_with(IncompleteCheckpoint, "data file is missing"):
        load({key: torch.empty(entry.size)}, path)
