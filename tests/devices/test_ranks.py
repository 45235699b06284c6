"""Process groups of NCCL alone, and FSDP2 with its own streams."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import assert_same
from support.devices import Training, backend, notes_of_crash
from support.subclasses import local_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

HERE = Path(__file__).parent


def run_job(script, count, device, folder):
    search = os.pathsep.join([str(HERE.parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": search, "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    environment |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    command = [sys.executable, HERE / script, device.type, folder]
    # NCCL refuses two ranks of one host on one card.
    ranks = [
        subprocess.Popen([*command, rank], env=environment | {"NCCL_HOSTID": f"rank-{rank}"})
        for rank in map(str, range(count))
    ]
    try:
        assert [rank.wait(100) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.one_order
def test_two_ranks_whose_default_group_refuses_cpu_tensors(tmp_path, device):
    run_job("ranks_job.py", 2, device, tmp_path)


@pytest.mark.one_order
def test_ranks_pass_tensors_between_their_devices_or_through_the_host(tmp_path, device):
    run_job("passing_job.py", 4, device, tmp_path)


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with backend(device).device(device):
        kind = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(kind, store=dist.HashStore(), rank=0, world_size=1)
        yield DeviceMesh.from_group(dist.group.WORLD, device.type)
        dist.destroy_process_group()


class FullySharded(Training):
    def __init__(self, device, mesh, policy, seed=0):
        super().__init__(device, seed=seed, dropout=0.2)
        for half in self.model:
            fully_shard(half, mesh=mesh, offload_policy=policy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)

    def contents(self):
        return [local_of(it).to("cpu", copy=True) for it in self.model.state_dict().values()]


@pytest.mark.parametrize("policy", [OffloadPolicy(), CPUOffloadPolicy(pin_memory=False)], ids=str)
def test_fsdp2_resumes_exactly_from_a_save_and_from_a_rescue(tmp_path, device, mesh, policy):
    expected = FullySharded(device, mesh, policy).train(5).contents()
    run = FullySharded(device, mesh, policy)
    checkpointer = run.checkpointer(tmp_path, every=2, overlap=True)
    notes = notes_of_crash(checkpointer, lambda _: run.train(3, checkpointer.step))
    assert "step 3 was rescued" in notes
    checkpointer.close()
    for step in (2, 3):
        resumed = FullySharded(device, mesh, policy, seed=1)
        assert resumed.checkpointer(tmp_path).resume(at=step) == step
        assert_same(resumed.train(5 - step).contents(), expected)
