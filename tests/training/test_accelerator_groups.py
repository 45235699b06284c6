"""What a run on accelerators needs of its process group and of DTensor, checked on the CPU."""

import types

import dcpfast
import pytest
import torch
import torch.distributed as dist
from support.jobs import Job
from support.ranks import run_ranks
from support.warned import warns_only
from torch.distributed.tensor import _random


def test_a_default_group_that_refuses_cpu_tensors(tmp_path):
    def job(rank):
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        saved, found = Job(tmp_path / "run", every=2), Job(tmp_path / "other", seed=1)
        assert "step 3 was rescued" in saved.notes_after(3)
        for _ in range(2):
            dcpfast.save(tmp_path / "saved", saved.model, saved.optimizer, per_rank={"rank": rank})
        dcpfast.load(
            tmp_path / "saved", found.model, found.optimizer, per_rank=(own := {"rank": 9})
        )
        assert found.weights() == saved.weights() and own == {"rank": rank}
        with pytest.raises(dcpfast.CheckpointError, match="on rank 1"):
            dcpfast.load(tmp_path / ("absent" if rank else "saved"), found.model)
        return Job(tmp_path / "run").checkpointer.resume()

    assert run_ranks(2, job, backend="cuda:gloo") == [3, 3]


def test_dtensors_own_generator_is_resumed(path, monkeypatch):
    """Older versions of torch keep one, once a random operator has run on an accelerator."""

    def use_tracker(byte):
        states = {"parallel-rng": torch.full([16], byte, dtype=torch.uint8)}
        monkeypatch.setattr(_random, "_rng_tracker", types.SimpleNamespace(rng_states=states))
        return states

    use_tracker(1)
    dcpfast.save(path, model := torch.nn.Linear(2, 2))
    states = use_tracker(2)
    dcpfast.load(path, model, rng=True)
    assert states["parallel-rng"].tolist() == [1] * 16
    monkeypatch.undo()
    with warns_only("no generator for 'dtensor.parallel-rng'"):
        dcpfast.load(path, model, rng=True)
