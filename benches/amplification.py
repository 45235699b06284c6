"""Bytes read from storage for each byte of the checkpoint, when a job loads it in another layout.

Each simulated rank does a real, verified load of its part.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastLoadPlanner, FastReader, FastWriter
from dcpfast._compat import Boxed
from measure import print_table

WIDTH = 4096
SAVED_ON = 8
# The dimension that is split, into how many shards, and how many replicas each has.
LOADS = {
    "the same 8 row shards": (0, 8, 1),
    "3 row shards": (0, 3, 1),
    "24 row shards": (0, 24, 1),
    "4 column shards": (1, 4, 1),
    "HSDP, 2 replicas of 4 shards": (0, 4, 2),
    "DDP, 8 replicas": (0, 1, 8),
}


def shards(shape, dim, count):
    start = 0
    for shard in torch.zeros(shape).chunk(count, dim):
        yield torch.Size([start, 0][:: -1 if dim else 1]), shard.contiguous()
        start += shard.size(dim)


def ratios(shape, folder, dim, count, replicas):
    needed = read = 0
    for offsets, shard in [*shards(shape, dim, count)] * replicas:
        reader = FastReader(folder)
        state = {"w": Boxed(shape, torch.float32, {offsets: shard})}
        dcp.load(state, storage_reader=reader, planner=FastLoadPlanner())
        needed, read = needed + reader.stats.bytes, read + reader.stats.bytes_read
    return f"{read / needed:.2f}", f"{read / (4 * shape.numel()):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="times the usual number of rows")
    shape = torch.Size([WIDTH * parser.parse_args().scale, WIDTH])
    warnings.filterwarnings("ignore", "torch.distributed is")
    with tempfile.TemporaryDirectory() as root:
        folders = {FastWriter: Path(root, "ours"), dcp.FileSystemWriter: Path(root, "stock")}
        for writer, folder in folders.items():
            state = {"w": Boxed(shape, torch.float32, dict(shards(shape, 0, SAVED_ON)))}
            dcp.save(state, storage_writer=writer(folder))
        rows = [
            [name, *(ratio for at in folders.values() for ratio in ratios(shape, at, *layout))]
            for name, layout in LOADS.items()
        ]
    print(f"float32 {list(shape)}, saved as {SAVED_ON} row shards\n")
    header = [f"{who}: per byte {of}" for who in ("ours", "stock's") for of in ("needed", "saved")]
    print_table(["loaded as", *header], rows)


if __name__ == "__main__":
    main()
