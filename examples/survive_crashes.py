"""Trains on the CPU, is killed at random moments, and ends on the same weights.

    torchrun --standalone --nproc-per-node 2 examples/survive_crashes.py runs/calm
    torchrun --standalone --nproc-per-node 2 --max-restarts 6 \\
        examples/survive_crashes.py runs/rough --crashes 6

Both print the same digest of the final weights.
"""

import argparse
import hashlib
import os
import random
import signal
import threading
import time

import dcpfast
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

WIDTH = 32
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


class Batches:
    """Stands for a data loader: each rank's own, with a position to resume from."""

    def __init__(self, rank):
        self.generator = torch.Generator().manual_seed(rank)

    def __next__(self):
        return torch.randn(8, WIDTH, generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


def build_model(wrapper):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU(), nn.Dropout(0.1))
        for _ in range(3)
    ]
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp1":
        policy, cpu = ModuleWrapPolicy({nn.Sequential}), torch.device("cpu")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def sabotage(model, step_seconds):
    """Within a step or so, end this rank in one of three ways, taking turns by attempt."""

    def run_out_of_memory(*_):
        raise MemoryError("out of memory in backward")

    def end_by(number):
        os.kill(os.getpid(), number)

    if ATTEMPT % 3 == 0:
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        layers[1].register_full_backward_hook(run_out_of_memory)
    else:
        delay = random.SystemRandom().uniform(0, step_seconds)
        threading.Timer(
            delay, end_by, [signal.SIGTERM if ATTEMPT % 3 == 1 else signal.SIGKILL]
        ).start()


def train(root, wrapper, steps, crashes):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model, batches = build_model(wrapper), Batches(rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    checkpointer = dcpfast.Checkpointer(
        root,
        model,
        optimizer,
        state={"scheduler": scheduler},
        per_rank={"batches": batches},
        every=5,
        keep=2,
    )
    start = checkpointer.resume()
    if rank == 0:
        origin = checkpointer.report.path.name if checkpointer.report else "scratch"
        print(f"attempt {ATTEMPT}: starting at step {start}, from {origin}", flush=True)

    is_doomed = crashes > ATTEMPT and rank == ATTEMPT % world_size
    doomed_step = start + random.SystemRandom().randint(1, 6) if is_doomed else None
    with checkpointer:
        for step in range(start, steps):
            started = time.perf_counter()
            batch = next(batches)
            (model(batch) - batch.flip(1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            checkpointer.step()
            if step + 1 == doomed_step:
                sabotage(model, time.perf_counter() - started)

    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    weights = [tensor.tolist() for tensor in whole.values()]
    if rank == 0:
        print(f"final weights: {hashlib.sha256(repr(weights).encode()).hexdigest()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="where the checkpoints go")
    parser.add_argument("--wrapper", choices=["fsdp2", "fsdp1", "ddp"], default="fsdp2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--crashes", type=int, default=0, help="how many attempts are cut short")
    arguments = parser.parse_args()

    # torchrun's store outlives a restart, and still has the addresses of the dead ranks.
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {ATTEMPT}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    train(arguments.root, arguments.wrapper, arguments.steps, arguments.crashes)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
