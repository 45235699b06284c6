"""A planner that forwards to another, as one does that only times or logs it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastLoadPlanner, FastSavePlanner, NotSupported
from support.checkpoints import assert_same, blank, fails_with, load, loaded_like, random_bits, save
from support.ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

STATE = {"model": {"w": random_bits((3, 4)), "b": random_bits((4,))}, "step": 7}


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("kind", [dcp.DefaultSavePlanner, FastSavePlanner])
def test_a_wrapped_planner_saves_the_whole_state(path, kind):
    save(STATE, path, planner=Wrapper(kind()))
    assert_same(loaded_like(STATE, path, dcp.FileSystemReader), STATE)


@pytest.mark.parametrize("kind", [dcp.DefaultLoadPlanner, FastLoadPlanner])
def test_a_wrapped_planner_loads_the_whole_state(path, kind):
    save(STATE, path)
    load(found := blank(STATE), path, planner=Wrapper(kind()))
    assert_same(found, STATE)


def test_an_interleaved_shard_behind_a_wrapped_planner_is_refused(path):
    def job(rank):
        mesh, placements = init_device_mesh("cpu", (2,)), [_StridedShard(1, split_factor=2)]
        shard = DTensor.from_local(torch.ones(2, 4), mesh, placements, shape=(2, 8), stride=(8, 1))
        with fails_with(NotSupported, "'w'"):
            save({"w": shard}, path / "new", planner=Wrapper(dcp.DefaultSavePlanner()))
        with fails_with(NotSupported, "'w'"):
            load({"w": shard}, path, planner=Wrapper(dcp.DefaultLoadPlanner()))

    save({"w": torch.zeros(2, 8)}, path)
    run_ranks(2, job)


def test_replicas_that_differ_are_all_kept_behind_a_wrapped_planner(path):
    def job(rank):
        own = {"w": torch.full((3,), float(rank))}
        save(own, path, planner=Wrapper(dcp.DefaultSavePlanner()))
        assert_same(loaded_like(own, path), own)

    run_ranks(2, job)
