"""A Hugging Face folder into an FSDP2 model that was built on the meta device.

Every load runs in fresh processes, with the folder evicted from the page cache.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import dcpfast
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import evict, measure, on_ranks, print_table, typical
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, DTYPE = 2048, torch.bfloat16
LAYER_BYTES = 4 * WIDTH**2 * DTYPE.itemsize
LAYERS_PER_FILE = 15


def layer():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=DTYPE) for _ in range(4)))


def publish(folder, layers):
    weights, places = layer().state_dict(), {}
    starts = range(0, layers, LAYERS_PER_FILE)
    for number, start in enumerate(starts, 1):
        name = f"model-{number:05}-of-{len(starts):05}.safetensors"
        own = range(start, min(start + LAYERS_PER_FILE, layers))
        tensors = {f"{n}.{key}": it + n for n in own for key, it in weights.items()}
        save_file(tensors, folder / name)
        places |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    os.sync()


def by_torch(folder, model):
    state = model.to_empty(device="cpu").state_dict()
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


@torch.no_grad()
def by_slices(folder, model):
    state = model.to_empty(device="cpu").state_dict()
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                shard = state[key].to_local()
                start = dist.get_rank() * len(shard)
                shard.copy_(opened.get_slice(key)[start : start + len(shard)])


LOADS = {
    "safetensors slices": by_slices,
    "HuggingFaceStorageReader": by_torch,
    "dcpfast.load": dcpfast.load,
}


def timed(name, folder, layers):
    with torch.device("meta"):
        model = nn.Sequential(*(layer() for _ in range(layers)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    evict(folder)
    shards = layers * LAYER_BYTES // dist.get_world_size()
    cost = measure(lambda: LOADS[name](folder, model), allocates=shards)
    assert abs(model[-1][0].bias.to_local()[0].item() - (layers - 1)) < 2
    return cost._replace(extra_mib=cost.extra_mib - shards / 2**20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    layers, costs = round(args.gb * 1e9 / LAYER_BYTES), {name: [] for name in LOADS}
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        on_ranks(1, publish, Path(scratch), layers)
        for _ in range(args.rounds):
            for name in LOADS:
                costs[name].append(on_ranks(2, timed, name, Path(scratch), layers))
    medians = {name: typical(it) for name, it in costs.items()}
    peer = min(it.seconds for name, it in medians.items() if name != "dcpfast.load")
    rows = [
        [name, f"{it.seconds:.2f}", f"{peer / it.seconds:.2f}x", f"{it.extra_mib:.0f}"]
        for name, it in medians.items()
    ]
    print_table(["", "seconds", "speed", "MiB beyond the shards"], rows)


if __name__ == "__main__":
    main()
