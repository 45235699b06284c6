"""Writes checkpoints under one torch, to be checked under another.

    python exchange.py write FOLDER; other-python exchange.py check FOLDER

`tests/corpus/dcpfast-format-1` holds the same state, so it must never change.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import FastReader, FastSavePlanner, FastWriter
from support.checkpoints import assert_same, load, loaded_like, save
from support.ranks import run_ranks
from support.sharding import sharded
from torch.distributed.device_mesh import init_device_mesh

WAYS = {
    "default-planner": (FastWriter, dcp.DefaultSavePlanner),
    "fast-planner": (FastWriter, FastSavePlanner),
    "stock": (dcp.FileSystemWriter, dcp.DefaultSavePlanner),
}


def counting(shape, dtype):
    """Values that need no random generator, which may differ between releases."""
    return (torch.arange(torch.Size(shape).numel()) % 113).view(shape).to(dtype)


def whole_state():
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int64)
    model = {str(dtype): counting((3, 5), dtype) for dtype in dtypes}
    model |= {"rows": counting((5, 7), torch.float32), "columns": counting((2, 9), torch.float16)}
    model |= {"two_blocks": counting((270_000,), torch.uint8), "größe": torch.tensor(2.5)}
    return {"model": model | {"empty": torch.zeros(0, 4)}, "step": 12, "betas": (0.9, 0.95)}


def sharded_state():
    state, mesh = whole_state(), init_device_mesh("cpu", (dist.get_world_size(),))
    for dim, key in enumerate(["rows", "columns"]):
        state["model"][key] = sharded(state["model"][key], mesh, [dim])
    return state


def write(folder):
    def job(rank):
        for name, (writer, planner) in WAYS.items():
            save(sharded_state(), folder / name, writer, planner())

    run_ranks(2, job)


def check(folder):
    for name, (writer, _) in WAYS.items():
        # Stock torch before 2.15 cannot read what later stock torch wrote.
        for reader in [FastReader, dcp.FileSystemReader][: 2 if writer is FastWriter else 1]:
            assert_same(loaded_like(whole_state(), folder / name, reader), whole_state())
        level = load(whole_state(), folder / name).stats.verified
        print(f"torch {torch.__version__} loads {folder.name}/{name}, verified: {level}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is")
    torch.set_num_threads(1)
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
