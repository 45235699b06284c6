"""What a run of many tiny tensors costs the host for each tensor, under FSDP2.

The unit is one eager operator on a tiny tensor, timed in the same run. Each figure is the CPU time
of one thread, and the median of the rounds after the first. Only public names are used, so
`PYTHONPATH` can point at another release.
"""

import argparse
import os
import statistics
import time
from tempfile import TemporaryDirectory

import dcpfast
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TENSORS_OF_A_PARAMETER = 4
"""The weight, AdamW's two moments, and its step count."""


def build(tensors):
    blocks = [
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
        for _ in range(tensors // TENSORS_OF_A_PARAMETER // 10)
    ]
    model, mesh = nn.Sequential(*blocks), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def update(model, optimizer):
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def seconds(call):
    started = time.thread_time()
    call()
    return time.thread_time() - started


def unit():
    tiny = torch.zeros(8)
    return seconds(lambda: [tiny.add(tiny) is None for _ in range(5000)]) / 5000


def measure(folder, tensors, rounds):
    run, times = build(tensors), {name: [] for name in ("unit", "save", "gil", "step", "load")}
    # Each save has a new thread, which calls `on_commit` last.
    checkpointer = dcpfast.Checkpointer(
        folder, *run, keep=1, on_commit=lambda *_: times["gil"].append(time.thread_time())
    )
    with checkpointer:
        for _ in range(rounds + 1):
            update(*run)
            times["unit"].append(unit())
            times["step"].append(seconds(checkpointer.step))
            times["save"].append(seconds(checkpointer.save))
            checkpointer.wait()
    for _ in range(rounds + 1):
        times["load"].append(seconds(lambda: dcpfast.load(checkpointer.stats.path, *run)))
    checkpointer.close()
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default="/dev/shm")
    parser.add_argument("--tensors", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with TemporaryDirectory(dir=arguments.dir) as folder:
        found = measure(folder, arguments.tensors, arguments.rounds)
    print(
        f"{arguments.tensors} tensors; the unit is {found['unit'] * 1e6:.2f} us. For each tensor:"
    )
    for name, label in {
        "save": "the training thread, in save()",
        "gil": "the save's thread, which bounds what it takes of the GIL",
        "step": "step() with no save due, its read of the state included",
        "load": "dcpfast.load",
    }.items():
        print(f"  {label}: {found[name] / arguments.tensors / found['unit']:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
