"""States of torchao's tensor subclasses, saved and loaded by `dcp.save` and `dcp.load`.

make bench-subclasses [ARGS="--scale 10 --repeats 1"]
"""

import argparse
import functools
import random
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import dcpfast
import torch
import torch.distributed.checkpoint as dcp
from measure import evict, measure, on_ranks, print_table, typical
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.quantization import Float8WeightOnlyConfig, quantize_

WIDTH = 4096
PEERS = {
    "stock": (dcp.FileSystemWriter, dcp.FileSystemReader),
    "dcpfast": (dcpfast.FastWriter, dcpfast.FastReader),
}


def adam_moment():
    moment = OptimState8bit.zeros((WIDTH, WIDTH))
    moment.codes.random_(256)
    return moment


def float8_training_weight():
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(torch.nn.Linear(WIDTH, WIDTH), config=config).weight.detach()


def float8_weight():
    quantize_(layer := torch.nn.Linear(WIDTH, WIDTH), Float8WeightOnlyConfig())
    return layer.weight.detach()


STATES = {
    "8-bit Adam": (adam_moment, 64),
    "float8 training weights": (float8_training_weight, 16),
    "float8 weights": (float8_weight, 64),
}
"""What makes one tensor, and how many make 1 GiB."""


def compare(name, arguments):
    make, count = STATES[name]
    state = {"tensors": {str(n): make() for n in range(count * arguments.scale)}}
    costs = {(peer, call): [] for peer in PEERS for call in ("save", "load")}
    with TemporaryDirectory(dir=arguments.dir) as folder:
        path, order = Path(folder, "checkpoint"), random.Random(0)
        for _ in range(arguments.repeats + 1):
            for peer in order.sample(list(PEERS), len(PEERS)):
                writer, reader = PEERS[peer]
                save = functools.partial(dcp.save, state, storage_writer=writer(path))
                costs[peer, "save"].append(measure(save, allocates=arguments.scale << 30))
                evict(path)
                load = functools.partial(dcp.load, state, storage_reader=reader(path))
                costs[peer, "load"].append(measure(load, allocates=arguments.scale << 30))
                shutil.rmtree(path)
    row = [name]
    for call in ("save", "load"):
        stock, ours = (typical(costs[peer, call][1:]) for peer in PEERS)
        row += [f"{it.seconds:.2f} s, {it.extra_mib:.0f} MiB" for it in (stock, ours)]
        row.append(f"{stock.seconds / ours.seconds:.1f}x")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=Path())
    parser.add_argument("--scale", type=int, default=1, help="GiB of state")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    header = ["State", "Save: stock", "dcpfast", "speed", "Load: stock", "dcpfast", "speed"]
    print_table(header, [on_ranks(1, compare, name, arguments) for name in STATES])


if __name__ == "__main__":
    main()
