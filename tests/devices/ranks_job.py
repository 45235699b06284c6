"""One of two ranks whose default group refuses CPU tensors. `test_ranks.py` starts it."""

import sys
from pathlib import Path

import dcpfast
import dcpfast._compat
import torch
import torch.distributed as dist
from dcpfast.training.load import replicas
from dcpfast.training.save import plan
from support import simulator
from support.checkpoints import assert_same
from support.devices import Training, backend, held, notes_of_crash
from support.subclasses import local_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


class Sharded(Training):
    """Replicas, and one weight that is sharded."""

    def __init__(self, device, mesh, seed=0):
        super().__init__(device, seed=seed)
        local = torch.full([3, 4], seed + rank + 1.0, device=device)
        shard = DTensor.from_local(local, mesh, [Shard(0)])
        self.model.sharded = torch.nn.Parameter(shard)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1, foreach=False)

    def update(self):
        self.model.sharded.grad = self.model.sharded.detach().cos()
        super().update()

    def contents(self):
        moment = self.optimizer.state[self.model.sharded]["exp_avg"]
        return [local_of(it).detach().cpu() for it in (*self.model.parameters(), moment)]


def check(folder, device):
    def assert_resumes(root, step):
        resumed = Sharded(device, mesh, seed=5)
        assert resumed.checkpointer(root).resume() == step
        assert_same(resumed.contents(), Sharded(device, mesh).train(step).contents())

    def crash_while_stuck(stack):
        run.train(3, checkpointer.step)
        stack.enter_context(held(device, seconds=5))
        simulator.machine.calls.clear()

    def crash_behind_the_first(stack):
        run.train(3, checkpointer.step)
        if rank == 0:
            stack.enter_context(held(device, seconds=8))
            run.train(2, checkpointer.step)
            store.set("is ahead", "")
        store.wait(["has crashed" if rank == 0 else "is ahead"])

    with backend(device).device(device):
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    run = Sharded(device, mesh).train(2)
    dcpfast.save(folder / "blocking/step-000002", run.model, run.optimizer)
    dcpfast.load(
        folder / "blocking/step-000002", (found := Sharded(device, mesh, 5)).model, found.optimizer
    )
    assert_same(found.contents(), run.contents())

    run = Sharded(device, mesh)
    with run.checkpointer(folder / "overlapped", every=1, overlap=True) as checkpointer:
        run.train(3, checkpointer.step)
    assert_resumes(folder / "overlapped", 3)

    checkpointer = (run := Sharded(device, mesh)).checkpointer(folder / "rescued")
    notes = notes_of_crash(checkpointer, crash_while_stuck)
    assert "step 3 was rescued" in notes, notes
    assert not simulator.machine.logged("allocate") + simulator.machine.logged("wait")
    assert_resumes(folder / "rescued", 3)

    checkpointer = (run := Sharded(device, mesh)).checkpointer(folder / "ahead")
    notes = notes_of_crash(checkpointer, crash_behind_the_first)
    store.set("has crashed", "")
    assert "step 3 was rescued" in notes, notes
    assert_resumes(folder / "ahead", 3)


if __name__ == "__main__":
    kind, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    # So that even these small replicas are staged and read by one rank.
    replicas.LEAST_BYTES = plan._LEAST_SPARED = 1
    if kind == "sim":
        simulator.install()
        dcpfast._compat.has_context = torch.sim.has_context
    store = dist.FileStore(str(folder / "store"), 2)
    only_for_gpus = "nccl" if kind == "cuda" else "cuda:gloo"
    dist.init_process_group(only_for_gpus, store=store, rank=rank, world_size=2)
    check(folder, torch.device(kind, last := getattr(torch, kind).device_count() - 1))
    has_context = torch.sim.has_context if kind == "sim" else torch._C._cuda_hasPrimaryContext
    assert [*filter(has_context, range(last + 1))] == [last]
