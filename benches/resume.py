"""dcpfast.save and dcpfast.load beside torch's recipe over FastWriter and FastReader.

torchrun --standalone --nproc-per-node 2 benches/resume.py [--dir DIRECTORY] [--scale 10]
"""

import argparse
import gc
import statistics
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import dcpfast
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

SHAPES = {"large": (8, 2048), "small": (100, 64)}
"""Layers and their width: 384 MiB and 5 MiB, with AdamW's state."""


def build(wrapper, layers, width):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    if wrapper == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "FSDP1":
        policy, cpu = ModuleWrapPolicy({nn.Linear}), torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def recipe_save(path, model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments}, storage_writer=dcpfast.FastWriter(path))


def recipe_load(path, model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optim": moments}, storage_reader=dcpfast.FastReader(path))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def seconds(call, *arguments):
    dist.barrier()
    started = time.perf_counter()
    call(*arguments)
    dist.barrier()
    return time.perf_counter() - started


def compare(folder, model, optimizer, repeats):
    """By operation, our median and the recipe's. They take turns."""
    peers = {"ours": (dcpfast.save, dcpfast.load), "recipe": (recipe_save, recipe_load)}
    times = {operation: {peer: [] for peer in peers} for operation in ("save", "load", "reload")}
    for _ in range(repeats):
        for peer, (save, load) in peers.items():
            arguments = folder / peer, model, optimizer
            times["save"][peer].append(seconds(save, *arguments))
            optimizer.state.clear()
            times["load"][peer].append(seconds(load, *arguments))
            times["reload"][peer].append(seconds(load, *arguments))
    return {name: [*map(statistics.median, by_peer.values())] for name, by_peer in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default=".", help="on the disk to be measured")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--scale", type=int, default=1, help="times the layers; 10 takes 17 GiB")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo")
    with TemporaryDirectory(dir=arguments.dir) as own_folder:
        folder = [Path(own_folder)]
        dist.broadcast_object_list(folder)
        for name in arguments.shapes:
            layers, width = SHAPES[name]
            for wrapper in ("DDP", "FSDP1", "FSDP2"):
                run = build(wrapper, layers * arguments.scale, width)
                medians = compare(folder[0], *run, arguments.repeats)
                del run
                gc.collect()
                cells = (
                    f"{op} {a:.3f} s / {b:.3f} s = {a / b:.2f}x" for op, (a, b) in medians.items()
                )
                if dist.get_rank() == 0:
                    print(name, wrapper, *cells, sep=" | ", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
