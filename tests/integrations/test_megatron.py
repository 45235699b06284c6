"""Megatron-Core's own trainer on a small GPT, and its `dist_checkpointing` by itself."""

import contextlib
import logging
import os
import shutil
import signal
import sys
from unittest import mock

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.checkpoints import assert_same, damage, loaded_like, stock_metadata
from support.frameworks import LAST, SAVED_AT, is_ours, launch
from support.megatron_job import VOCABULARY, step_of, train, without_a_gpu
from support.ranks import run_ranks
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

# Megatron can be imported only after its shims.
# isort: split
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import fully_parallel
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.training import async_utils, checkpointing, global_vars
from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async, state_dict_saver

# With a constant structure a load goes through NVRx's reader, and a save reuses what it has read.
BEHIND = "--async-save --use-persistent-ckpt-worker --ckpt-assume-constant-structure"
WEIGHT = "decoder.layers.mlp.linear_fc1.weight"
MOMENT = f"optimizer.state.exp_avg.{WEIGHT}"


def folder_of(root, step):
    return root / f"iter_{step:07}"


def tensors_in(folder):
    """As stock torch reads them. The vocabulary's padding depends on the layout."""
    entries = stock_metadata(folder).state_dict_metadata.items()
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(state, checkpoint_id=folder)
    assert state[MOMENT].any()
    return {key: one[:VOCABULARY] if "word_embed" in key else one for key, one in state.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run that knows nothing of dcpfast."""
    root = tmp_path_factory.mktemp("original")
    launch(2, train, f"--save {root} {BEHIND}", patched=False)
    assert not is_ours(folder_of(root, LAST))
    return root


@pytest.fixture(scope="module")
def ours(original, tmp_path_factory):
    """The original, resumed under the patch, with a save in the background after each step."""
    root = tmp_path_factory.mktemp("ours")
    flags = f"--load {original} --ckpt-step {SAVED_AT} --save {root} --save-interval 1 {BEHIND}"
    return root, launch(2, train, flags)


def assert_loaded(runs, folder, step, verified):
    for run in runs:
        assert not run.failures
        assert set(run.loads) == {(folder_of(folder, step), verified)}
        assert run.states["start"] == step


def test_it_resumes_a_stock_run_exactly_and_saves_in_the_background(original, ours):
    root, runs = ours
    assert_loaded(runs, original, SAVED_AT, "records")
    for step in range(SAVED_AT + 1, LAST + 1):
        assert is_ours(folder_of(root, step))
        assert dcpfast.verify(folder_of(root, step))["ok"]
    assert_same(tensors_in(folder_of(root, LAST)), tensors_in(folder_of(original, LAST)))


def test_stock_megatron_resumes_from_ours(original, ours, tmp_path):
    flags = f"--load {ours[0]} --ckpt-step {LAST - 1} --save {tmp_path}"
    assert [run.states["start"] for run in launch(2, train, flags, patched=False)] == [LAST - 1] * 2
    assert_same(tensors_in(folder_of(tmp_path, LAST)), tensors_in(folder_of(original, LAST)))


def save_and_leave(context):
    checkpointing.save_checkpoint(
        step_of(context), context.model, context.optimizer, context.scheduler, 0
    )
    sys.exit()


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_it_resumes_on_another_layout(ours, tmp_path, layout):
    root, step = ours[0], LAST - 1
    flags = f"--load {root} --ckpt-step {step} --save {tmp_path} --{layout}-model-parallel-size 2"
    runs = launch(2, train, flags, [("on_train_start", save_and_leave)])
    assert_loaded(runs, root, step, "checkpoint")
    assert [run.saves for run in runs] == [[folder_of(tmp_path, step)]] * 2
    assert_same(tensors_in(folder_of(tmp_path, step)), tensors_in(folder_of(root, step)))


def skip_damage(_):
    checkpoint = global_vars.get_run_config().checkpoint
    if not checkpointing.checkpoint_exists(checkpoint.load):
        return
    if path := dcpfast.latest(checkpoint.load, process_group=dist.group.WORLD):
        checkpoint.ckpt_step = int(path.rpartition("_")[2])


def test_it_passes_over_a_damaged_step_and_an_unfinished_one(original, ours, tmp_path):
    root = shutil.copytree(ours[0], tmp_path / "run")
    shutil.copytree(folder_of(root, LAST), folder_of(root, LAST + 1))
    damage(folder_of(root, LAST), MOMENT)
    runs = launch(2, train, f"--load {root} --save {root}", [("on_setup_start", skip_damage)])
    assert_loaded(runs, root, LAST - 1, "checkpoint")
    assert dcpfast.latest(root) == str(folder_of(root, LAST))
    assert_same(tensors_in(folder_of(root, LAST)), tensors_in(folder_of(original, LAST)))


def signal_one_rank(_):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_ends_in_a_checkpoint(tmp_path):
    flags = f"--save {tmp_path} --exit-signal-handler {BEHIND}"
    launch(2, train, flags, [("on_train_step_start", signal_one_rank)])
    assert list(tmp_path.glob("iter_*")) == [folder_of(tmp_path, 1)]
    assert is_ours(folder_of(tmp_path, 1))
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "1"


def small_state(rank, seed=0):
    generator = torch.Generator().manual_seed(seed)
    whole, shared = torch.randn(2, 128, 64, generator=generator)
    rows = whole.chunk(dist.get_world_size())[rank]
    return {
        "rows": ShardedTensor.from_rank_offsets("rows", rows, (0, rank, dist.get_world_size())),
        "shared": ShardedTensor.from_rank_offsets("shared", shared.T, replica_id=rank),
        "object": ShardedObject("object", [seed, "x" * 9000], (1,), (0,), replica_id=rank),
        "common": [seed, "y" * 9000],
    }


def save_small(rank, folder, is_behind=True, seed=0, loaded=None, **options):
    strategy = strategies.TorchDistSaveShardedStrategy(cached_metadata=True, **options)
    strategy.cached_global_metadata = loaded
    strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy)
    folder.mkdir(exist_ok=True)
    request = dist_checkpointing.save(
        small_state(rank, seed), str(folder), strategy, async_sharded_save=is_behind
    )
    if is_behind:
        queue = core.AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)


def load_small(rank, folder, is_cached=True, seed=0):
    strategy = strategies.TorchDistLoadShardedStrategy(cache_metadata=is_cached)
    wanted = small_state(rank, seed + 1)
    del wanted["common"]
    found = dist_checkpointing.load(wanted, str(folder), strategy)
    saved = small_state(rank, seed)
    assert_same(found, {key: getattr(value, "data", value) for key, value in saved.items()})
    return strategy.cached_global_metadata


def on_two_ranks(job):
    def start(rank):
        without_a_gpu()
        return job(rank)

    return run_ranks(2, start)


def errors_of(job, *args):
    try:
        job(*args)
    except dcp.CheckpointException as wrapper:
        return [error for error, _ in wrapper.failures.values()]
    return None


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("is_behind", [False, True])
def test_a_flipped_bit_is_reported(tmp_path, is_patched, is_behind):
    keys, saved = ["shared", "object/shard_0_1", "common_state/shard_0_1"], tmp_path / "saved"

    def job(rank):
        with dcpfast.patch() if is_patched else contextlib.nullcontext():
            save_small(rank, saved, is_behind)
        assert is_ours(saved) == is_patched
        load_small(rank, saved)
        dcpfast.patch()
        load_small(rank, saved)
        for number, key in enumerate(keys):
            damage(copy := shutil.copytree(saved, tmp_path / f"{rank}-{number}"), key)
            for is_cached in (False, True):
                (error,) = errors_of(load_small, rank, copy, is_cached)
                assert (type(error), error.key) == (dcpfast.CorruptCheckpoint, key)

    on_two_ranks(job)


def test_a_load_sees_the_save_that_replaced_the_last(tmp_path):
    def job(rank):
        dcpfast.patch()
        save_small(rank, tmp_path)
        save_small(rank, tmp_path, seed=5, loaded=load_small(rank, tmp_path))
        load_small(rank, tmp_path, seed=5)

    on_two_ranks(job)
    assert b"dcpfast." not in (tmp_path / ".metadata").read_bytes()


def test_a_worker_that_fails_leaves_the_old_checkpoint(tmp_path):
    def job(rank):
        dcpfast.patch()
        save_small(rank, tmp_path)
        full = mock.patch("dcpfast._io.save.Save.write", side_effect=OSError("the disk is full"))
        with full if rank == 1 else contextlib.nullcontext():
            errors = errors_of(save_small, rank, tmp_path, True, 5)
        load_small(rank, tmp_path)
        return errors

    first, second = on_two_ranks(job)
    assert "the disk is full" in str(first)
    assert second is not None


def test_dtensors_are_saved_in_the_background(tmp_path):
    """The trainer's `torch_dcp` and `fsdp_dtensor` formats give NVRx a default planner."""
    whole = {"weight": torch.randn(9, 4), "bias": torch.randn(4), "step": 3}

    def job(_):
        dcpfast.patch()
        weight = distribute_tensor(whole["weight"], init_device_mesh("cpu", (2,)), [Shard(0)])
        writer = filesystem_async.FileSystemWriterAsync(tmp_path)
        pending = state_dict_saver.save_state_dict_async_plan(whole | {"weight": weight}, writer)
        async_utils.get_save_and_finalize_callbacks(writer, pending).execute_sync()

    on_two_ranks(job)
    assert is_ours(tmp_path)
    assert_same(loaded_like(whole, tmp_path, dcp.FileSystemReader), whole)


def test_a_separation_hint_stays_stock(tmp_path, caplog):
    def job(rank):
        dcpfast.patch()
        save_small(rank, first := tmp_path / "first")
        save_small(rank, tmp_path, loaded=load_small(rank, first), separation_hint="rows")
        assert "left to stock torch, unverified: separation_hint" in caplog.text
        load_small(rank, tmp_path)
        dist.barrier()
        if rank == 0:
            dist_checkpointing.remove_sharded_tensors(str(tmp_path), "rows")

    on_two_ranks(job)
    assert not list(tmp_path.glob("rows*"))
    assert "rows" not in stock_metadata(tmp_path).state_dict_metadata
    assert b"dcpfast." not in (tmp_path / ".metadata").read_bytes()
    assert dcpfast.verify(tmp_path)["ok"]


def two_boxes(rank, whole):
    """Two shards of one key on each rank, each of which lacks the key's first axis."""
    return {
        n: ShardedTensor.from_rank_offsets("w", whole[n], (0, n, 4), prepend_axis_num=1)
        for n in (rank, rank + 2)
    }


def test_plain_shards_are_saved_and_loaded_where_they_are(tmp_path, monkeypatch):
    def job(rank):
        dcpfast.patch()
        whole, found = torch.arange(24.0).view(4, 6), torch.zeros(4, 6)
        dist_checkpointing.save(two_boxes(rank, whole), str(tmp_path))
        dist_checkpointing.load(two_boxes(rank, found), str(tmp_path))
        assert_same(found[rank::2], whole[rank::2])

    monkeypatch.delattr("dcpfast._tensors.ring.Ring.next_slot")
    on_two_ranks(job)


@pytest.mark.parametrize("reused", ["by a hook", "by a shard"])
def test_a_buffer_that_is_handed_out_again_is_still_copied(tmp_path, monkeypatch, reused):
    def job(rank):
        dcpfast.patch()
        dist_checkpointing.save(two_boxes(rank, whole), str(tmp_path))

    whole, buffer = torch.arange(24.0).view(4, 6), torch.zeros(1, 6)
    owner, name = strategies.CheckpointableShardedTensor, "__get_tensor_shard__"
    if reused == "by a hook":
        owner, name = strategies.MCoreSavePlanner, "transform_object"
    real = getattr(owner, name)

    def through_the_buffer(*arguments):
        return buffer.copy_(-given) if torch.is_tensor(given := real(*arguments)) else given

    monkeypatch.setattr(owner, name, through_the_buffer)
    on_two_ranks(job)
    assert_same(loaded_like({"w": whole}, tmp_path), {"w": -whole})


def test_megatron_reports_what_is_left_unread(tmp_path, caplog):
    def job(rank):
        dcpfast.patch()
        save_small(rank, tmp_path, is_behind=False)
        wanted = {key: small_state(rank)[key] for key in ("rows", "object")}
        with caplog.at_level(logging.WARNING):
            dist_checkpointing.load(wanted, str(tmp_path), strict="log_all")
        return caplog.text

    assert "{'shared'}" in on_two_ranks(job)[0]


def test_a_writer_of_another_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(filesystem_async.FileSystemWriterAsync, "write_preloaded_data_multithread")
    with dcpfast.patch(), pytest.raises(dcpfast.NotSupported, match="cannot patch this version"):
        filesystem_async.FileSystemWriterAsync(tmp_path)
