"""Shards that take a share of each of several groups, as of Llama 4's fused gate and up."""

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, FastLoadPlanner, FastSavePlanner, FastWriter, NotSupported
from support.checkpoints import assert_same, fails_with, load, loaded_like, random_bits, save
from support.commands import chunks_of, run
from support.ranks import run_ranks
from support.sharding import sharded
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

WHOLE, OTHER = random_bits((6, 24)), random_bits((6, 24), seed=1)
GROUPS = 2


def interleaved(whole, mesh_shape=None, outer=()):
    """The last dimension of the mesh cuts each half of the columns."""
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))
    *first, last = mesh.get_coordinate()
    local = torch.cat([half.chunk(mesh.size(-1), 1)[last] for half in whole.chunk(GROUPS, 1)], 1)
    if Shard(0) in outer:
        local = local.chunk(mesh.size(0))[first[0]].clone()
    placements = [*outer, _StridedShard(1, split_factor=GROUPS)]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def by_plugin(path, target, **options):
    load({"w": target}, path, **options)


def by_our_planner(path, target):
    by_plugin(path, target, planner=FastLoadPlanner())


def by_dcpfast(path, target):
    model = torch.nn.Module()
    model.register_buffer("w", target)
    dcpfast.load(path, model)


def assert_loads(read, path, **layout):
    read(path, target := interleaved(OTHER, **layout))
    assert_same(target.to_local(), interleaved(WHOLE, **layout).to_local())


def save_by_our_planner(state, path):
    save(state, path, planner=FastSavePlanner())


def save_behind(state, path):
    dcp.async_save(state, storage_writer=FastWriter(path)).result()


def save_a_run(state, path):
    model = torch.nn.Module()
    model.register_buffer("w", state["w"])
    dcpfast.save(path.with_name("run"), model)
    if dist.get_rank() == 0:
        dcpfast.reshard(path.with_name("run"), path, 1, include="model.*", rename={"model.": ""})


@pytest.mark.parametrize("write", [save, save_by_our_planner, save_behind, save_a_run])
def test_they_are_saved_as_boxes_that_stock_reads_and_load_onto_any_layout(path, write):
    def job(rank):
        write(state := {"w": interleaved(WHOLE)}, path)
        assert type(state["w"]) is DTensor

    def resume(rank):
        for read in (by_plugin, by_our_planner, by_dcpfast):
            assert_loads(read, path)
            assert_loads(read, path, mesh_shape=(2, 2), outer=[Shard(0)])

    run_ranks(2, job)
    assert_same(loaded_like({"w": WHOLE}, path, dcp.FileSystemReader), {"w": WHOLE})
    run_ranks(4, resume)


def test_replicas_are_written_once_and_compared(path):
    def job(rank):
        layout = {"mesh_shape": (2, 2), "outer": [Replicate()]}
        save({"w": interleaved(WHOLE, **layout)}, path)
        with fails_with(CheckpointError, "replicas of 'w' differ"):
            save({"w": interleaved(WHOLE if rank < 2 else OTHER, **layout)}, path)

    run_ranks(4, job)
    assert len(chunks_of(path, "w")) == 2 * GROUPS
    assert_same(loaded_like({"w": WHOLE}, path), {"w": WHOLE})


def test_shards_whose_rows_other_ranks_read_come_in_their_order(path, monkeypatch):
    def job(rank):
        for layout in [(None, ()), ((2, 2), [Replicate()]), ((2, 2), [Shard(0)])]:
            by_dcpfast(path, found := interleaved(OTHER, *layout))
            assert_same(found.to_local(), interleaved(WHOLE, *layout).to_local())

    monkeypatch.setattr("dcpfast.training.load.replicas.LEAST_BYTES", 1)
    save({"w": WHOLE}, path)
    run_ranks(4, job)


def test_a_cut_that_libraries_disagree_on_is_refused(path):
    def job(rank):
        mesh, placements = init_device_mesh("cpu", (2,)), [_StridedShard(0, split_factor=GROUPS)]
        uneven = DTensor.from_local(torch.ones(5), mesh, placements, shape=(10,), stride=(1,))
        with fails_with(NotSupported, "one box"):
            save({"w": uneven}, path)

    run_ranks(2, job)


def test_what_stock_may_have_stored_out_of_order_is_refused_and_the_advice_works(tmp_path):
    columns, rows = tmp_path / "columns", tmp_path / "rows"

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        save({"w": sharded(WHOLE, mesh, [1])}, columns, dcp.FileSystemWriter)
        save({"w": sharded(WHOLE, mesh, [0])}, rows, dcp.FileSystemWriter)
        with fails_with(NotSupported, "out of order"):
            by_plugin(columns, interleaved(OTHER))
        with pytest.raises(NotSupported, match="out of order"):
            by_dcpfast(columns, interleaved(OTHER))
        if rank == 0:
            run("reshard", columns, tmp_path / "rewritten", "--world-size=1")
        dist.barrier()
        for path in (rows, tmp_path / "rewritten"):
            assert_loads(by_plugin, path)
            assert_loads(by_dcpfast, path)

    run_ranks(2, job)


def test_rows_that_stock_stored_out_of_order_load_by_the_advice(path):
    def as_plain_shards(tensor):
        return DTensor.from_local(tensor.to_local(), tensor.device_mesh, [Shard(1)])

    def job(rank):
        # Stock writes such a file only if it takes the shards for plain ones.
        save({"w": as_plain_shards(interleaved(WHOLE))}, path, dcp.FileSystemWriter)
        for read in (by_plugin, by_dcpfast):
            with pytest.raises((NotSupported, dcp.CheckpointException), match="as plain Shards"):
                read(path, target := interleaved(OTHER))
            read(path, as_plain_shards(target))
            assert_same(target.to_local(), interleaved(WHOLE).to_local())

    run_ranks(2, job)
