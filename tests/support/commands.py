"""Runs the native executables, which `make build` makes, and reads results with stock torch."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from .checkpoints import bits, stock_metadata

ROOT = Path(__file__).parents[2]
BIN = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
CORPUS = ROOT / "tests" / "corpus"


def command_line(name, *args):
    program = [BIN / "reshard"] if name == "reshard" else [BIN / "dcpfast", name]
    return [str(part) for part in (*program, *args)]


def run(name, *args, status=0, **options):
    done = subprocess.run(command_line(name, *args), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(name, *args, status=0):
    return json.loads(run(name, *args, "--json", status=status).stdout)


def refusal(name, *args, status=2):
    """What it said, having printed no report."""
    done = run(name, *args, status=status)
    assert done.stdout == ""
    return done.stderr


def stock_load(path):
    """Every key of a checkpoint, flat, as stock torch reads it."""
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, dcp.TensorStorageMetadata)
        else None
        for key, entry in stock_metadata(path).state_dict_metadata.items()
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(state, storage_reader=dcp.FileSystemReader(path), planner=planner)
    return state


def chunks_of(path, key):
    chunks = stock_metadata(path).state_dict_metadata[key].chunks
    return [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks]


def snapshot(folder):
    """The bytes of every file under a folder, hidden ones too; None for a folder."""
    return {
        str(file.relative_to(folder)): file.read_bytes() if file.is_file() else None
        for file in folder.rglob("*")
    }


def corpus_tensors(folder):
    """The tensors of a corpus folder that this torch has dtypes for, and flags to skip others."""
    tensors = json.loads((folder / "expected.json").read_text())["tensors"]
    known = {key: tensor for key, tensor in tensors.items() if hasattr(torch, tensor["dtype"])}
    return known, [f"--exclude={key}" for key in tensors if key not in known]


def assert_as_expected(state, tensors):
    for key, expected in tensors.items():
        found = state[key]
        assert (str(found.dtype), list(found.shape)) == (
            f"torch.{expected['dtype']}",
            expected["shape"],
        )
        assert hashlib.sha256(bits(found.contiguous())).hexdigest() == expected["sha256"], key
