"""The training run whose checkpoints are in `tests/corpus/dcpfast-training-*`.

`python tests/compat/released_runs.py FOLDER` writes them with the installed dcpfast, once for each
version of the training layout. The run must stay as it is, since those folders describe it.
"""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path

import dcpfast
import numpy
import torch
import torch.distributed as dist
from support.ranks import run_ranks
from support.training import OLD_FSDP2, mesh, optimizer_state, weights
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

WRAPPERS = ["fsdp2", "fsdp1", "fsdp1-flat"]
WORLD_SIZE = 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 5), nn.Linear(5, 2)
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, batch):
        self.seen += batch[0, :2]
        return self.last(self.first(batch).tanh())


class Loader:
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Run:
    def __init__(self, wrapper, seed):
        torch.manual_seed(seed)
        self.model = _wrapped(Net(), wrapper)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.125)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.state = {"scheduler": scheduler, "losses": {}, "total": torch.zeros(2)}
        self.per_rank = {"loader": Loader()}
        for generator in (random.seed, numpy.random.seed, torch.manual_seed):
            generator(10 * seed + dist.get_rank())

    def call(self, function, path, **options):
        entries = {"state": self.state, "per_rank": self.per_rank}
        return function(path, self.model, self.optimizer, **entries, **options)

    def step(self):
        scale = random.random() + numpy.random.rand()
        (self.model(torch.randn(4, 3)).square().mean() * scale).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["scheduler"].step()
        self.state["losses"][len(self.state["losses"])] = ("step", 0.25)
        self.state["total"] += 1
        self.per_rank["loader"].position += 1 + dist.get_rank()

    def shared_values(self):
        """What every rank has, gathered by stock torch, as JSON holds it."""
        moments = optimizer_state(self.model, self.optimizer)
        return {
            "weights": {k: v.tolist() for k, v in weights(self.model).items() if k != "seen"},
            "moments": {k: {f: v.tolist() for f, v in s.items()} for k, s in moments.items()},
            "lr": self.optimizer.param_groups[0]["lr"],
            "epoch": self.state["scheduler"].last_epoch,
            "losses": repr(self.state["losses"]),
            "total": self.state["total"].tolist(),
        }

    def own_values(self):
        """What is this rank's alone, with the numbers that its generators would draw next."""
        states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]
        random.setstate(states[0]), numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
        (seen,) = self.model.buffers()
        return {"seen": seen.tolist(), "position": self.per_rank["loader"].position, "draws": draws}


def _wrapped(model, wrapper):
    if wrapper == "fsdp2":
        options = {"reshard_after_forward": False} if OLD_FSDP2 else {}
        return fully_shard(model, mesh=mesh(dist.get_world_size()), **options)
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, use_orig_params=wrapper == "fsdp1", device_id=cpu)


def _write(rank, folder, wrapper):
    """Step 1 by `save`; step 2 by a periodic save; step 3 by a rescue; step 4 refused."""
    run, values = Run(wrapper, seed=0), {}
    for last in (3, 4):
        checkpointer = run.call(dcpfast.Checkpointer, folder / "run", every=2 if last == 3 else 99)
        start = checkpointer.resume()
        with contextlib.suppress(MemoryError), checkpointer:
            for step in range(start + 1, last + 1):
                run.step()
                values[step] = run.shared_values(), run.own_values()
                if step == 1:
                    run.call(dcpfast.save, folder / "saved")
                checkpointer.step()
                checkpointer.wait()
            if last == 4:
                run.step()
            dist.barrier()
            raise MemoryError
        dist.barrier()
    return values


def write(folder):
    for wrapper in WRAPPERS:
        by_rank = run_ranks(WORLD_SIZE, _write, folder / wrapper, wrapper)
        expected = {
            step: {"shared": by_rank[0][step][0], "own": [values[step][1] for values in by_rank]}
            for step in (1, 2, 3)
        }
        (folder / wrapper / "expected.json").write_text(json.dumps(expected) + "\n")
        # What a save leaves when it is killed before its commit.
        run = folder / wrapper / "run"
        (run / "step-000006").mkdir()
        (run / "step-000006/.dcpfast-unfinished").touch()
        shutil.copy(min((run / "step-000002").glob("__1_*")), run / "step-000006")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
