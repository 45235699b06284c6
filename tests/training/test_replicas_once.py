"""Replicas are read once and staged once, and ranks that agree send few bytes."""

import os
import pickle
import threading
import time

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import Checkpointer, CheckpointError, CorruptCheckpoint
from dcpfast._io import load
from dcpfast._io import ranks as _ranks
from dcpfast._tensors import copies, staging
from dcpfast.training.load import links, replicas
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.save import plan
from safetensors.torch import save_file
from support import checkpoints
from support.checkpoints import assert_same, damage
from support.fine_tuning import FROZEN_BYTES, FineTune
from support.kernel import moved_by
from support.ranks import run_ranks
from support.runs import STEPS, Case
from support.training import OLD_FSDP2, assert_same_weights, optimizer_state, started, weights
from support.warned import warns_only
from torch import nn

needs_hsdp = pytest.mark.skipif(OLD_FSDP2, reason="this torch cannot train under HSDP on the CPU")
KINDS = ["ddp", "fsdp1-hybrid", pytest.param("hsdp", marks=needs_hsdp)]
SIZE = 3 * FROZEN_BYTES


@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_together_stage_and_read_each_byte_once(kind, path, monkeypatch):
    def job(rank):
        staged, place = [], staging.Placement
        monkeypatch.setattr(staging, "Placement", lambda *a: staged.append(place(*a)) or staged[0])
        run = FineTune(kind, is_frozen=False).step()
        checkpointer = Checkpointer(path, run.model, run.optimizer, every=1)
        checkpointer.step()
        checkpointer.close()
        other = FineTune(kind, seed=1, is_frozen=False)
        read, _ = moved_by(Checkpointer(path, other.model, other.optimizer).resume)
        assert_same_weights(other.model, weights(run.model))
        assert_same(*(optimizer_state(it.model, it.optimizer) for it in (other, run)))
        return staged[0].size, read

    staged, read = map(sum, zip(*run_ranks(4, job), strict=True))
    assert SIZE < staged < 1.05 * SIZE and SIZE < read < 1.2 * SIZE


@pytest.mark.parametrize("kind", [*KINDS, "tp"])
def test_a_run_resumes_exactly_through_many_small_messages(kind, path, monkeypatch):
    monkeypatch.setattr(replicas, "LEAST_BYTES", 1)
    monkeypatch.setattr(plan, "_LEAST_SPARED", 1)
    monkeypatch.setattr(links, "_MESSAGE_BYTES", 64)

    def job(rank):
        checkpointer = (run := Case(kind)).call(Checkpointer, path, every=3)
        expected = weights(run.run(STEPS, checkpointer.step).model)
        checkpointer.close()
        resumed = Case(kind, seed=1)
        assert resumed.call(Checkpointer, path).resume() == 3
        assert_same_weights(resumed.run(STEPS).model, expected)

    run_ranks(4, job)


def test_replicas_that_differ_are_staged_and_read_by_each_rank(path):
    def job(rank):
        run = FineTune("ddp", is_frozen=False).step()
        run.model.module.backbone[1].weight.data += rank
        checkpointer = Checkpointer(path, run.model, run.optimizer, every=1)
        with warns_only("ranks hold different values for 'backbone.1.weight'"):
            checkpointer.step()
            checkpointer.close()
        other = FineTune("ddp", seed=1, is_frozen=False)
        Checkpointer(path, other.model, other.optimizer).resume()
        assert_same(other.model.state_dict(), run.model.state_dict())

    run_ranks(3, job)


def test_a_failure_on_one_rank_is_an_error_on_all(path, monkeypatch):
    def failed_copy(rank):
        if rank == 1:
            monkeypatch.setattr(copies.Uploads, "fence", lambda *_: 1 / 0)
        with pytest.raises(CheckpointError, match="on rank 1: ZeroDivisionError"):
            dcpfast.load(path, FineTune("ddp").model)

    def damaged(rank):
        with pytest.raises(CorruptCheckpoint, match=r"backbone\.1\.weight"):
            dcpfast.load(path, FineTune("ddp").model)

    dcpfast.save(path, FineTune().model)
    run_ranks(3, failed_copy)
    damage(path, "model.backbone.1.weight")
    run_ranks(3, damaged)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tp", pytest.param("hsdp", marks=needs_hsdp)])
def test_ranks_that_agree_send_a_few_bytes_each(kind, path):
    def job(rank):
        run, sent, gather = started(kind, steps=1), [], _ranks.Ranks._gather
        dcpfast.save(path, *run, state={"step": 1})
        _ranks.Ranks._gather = lambda ranks, own: (
            sent.append(pickle.dumps(own)) or gather(ranks, own)
        )
        dcpfast.save(path, *run, state={"step": 2})
        # The last message is the report of what was written.
        return sum(map(len, sent[:-1]))

    assert max(run_ranks(4, job)) < 300


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no rank-local saves")
@pytest.mark.parametrize("writer", [dcpfast.FastWriter, dcp.FileSystemWriter])
def test_the_copies_of_a_rank_local_save_are_never_blended(writer, path):
    def job(rank):
        saved, model = FineTune(seed=rank).model, nn.ModuleDict({"a": FineTune(seed=9).model})
        dcp.save({"model": saved.state_dict()}, storage_writer=writer(path), use_collectives=False)
        torch.distributed.barrier()
        dcpfast.load(path, model, rename={"model.": "model.a."})
        return saved.state_dict(), model.a.state_dict()

    (first, at_first), (second, at_second) = run_ranks(2, job)
    assert_same(at_first, first)
    # Where ours differ and no world size says whose they are, every rank takes the first's.
    assert_same(at_second, first if writer is dcpfast.FastWriter else second)


@pytest.mark.parametrize("form", ["safetensors", "stock"])
def test_ranks_that_open_other_files_with_equal_metadata_each_get_their_own(form, tmp_path):
    """As when one path is a cache on each node's own disk."""

    def layers():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))

    def job(rank):
        os.chdir(tmp_path / str(rank))
        dcpfast.load("base", model := layers())
        return {value for weight in model.parameters() for value in weight.unique().tolist()}

    for rank in range(2):
        state = {key: torch.full_like(own, rank) for key, own in layers().state_dict().items()}
        (base := tmp_path / str(rank) / "base").mkdir(parents=True)
        if form == "safetensors":
            save_file(state, base / "model.safetensors")
        else:
            checkpoints.save(state, base, dcp.FileSystemWriter)
            (base / ".metadata").write_bytes((tmp_path / "0/base/.metadata").read_bytes())
    assert run_ranks(2, job) == [{0}, {1}]


def test_ranks_that_rename_other_keys_to_one_name_each_get_their_own(path):
    def experts():
        return nn.ModuleList(nn.Linear(512, 512) for _ in range(2))

    def job(rank):
        expert = experts()[0]
        dcpfast.load(path, expert, rename={f"model.{rank}.": "model."}, allow_unexpected="*")
        assert_same(expert.state_dict(), saved[rank].state_dict())

    dcpfast.save(path, saved := experts())
    run_ranks(2, job)


def in_stages(monkeypatch):
    """Every tensor is a stage, and each read ends late enough for its passing to overtake it."""
    fill = Saved.fill
    monkeypatch.setattr(load, "_LEAST_BATCH", 1)
    monkeypatch.setattr(links, "_MESSAGE_BYTES", 64 << 10)
    monkeypatch.setattr(Saved, "fill", lambda *args: (time.sleep(0.05), fill(*args)))
    return lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(12)))


def test_a_share_that_is_read_in_stages_is_passed_on_only_as_it_is_read(path, monkeypatch):
    def job(rank):
        threads, read = set(), load.Load.read
        load.Load.read = lambda *args: (threads.add(threading.current_thread()), read(*args))
        dcpfast.load(path, model := layers())
        assert_same(model.state_dict(), saved.state_dict())
        assert [thread.is_alive() for thread in threads - {threading.current_thread()}] == [False]

    layers = in_stages(monkeypatch)
    dcpfast.save(path, saved := layers())
    run_ranks(3, job)


@pytest.mark.parametrize("layer", [5, 11])
def test_damage_in_a_later_stage_is_an_error_on_all_ranks(layer, path, monkeypatch):
    def job(rank):
        with pytest.raises(CorruptCheckpoint, match=rf"model\.{layer}\.weight"):
            dcpfast.load(path, layers())

    layers = in_stages(monkeypatch)
    dcpfast.save(path, layers())
    damage(path, f"model.{layer}.weight")
    run_ranks(3, job)


def test_the_later_stages_give_one_warning_of_their_casts(path, monkeypatch):
    def job(rank):
        with pytest.warns(dcpfast.LossyCastWarning) as warned:
            dcpfast.load(path, layers().bfloat16())
        assert len(warned) == 2 and "and 4 more" in str(warned[1].message)

    layers = in_stages(monkeypatch)
    dcpfast.save(path, layers())
    run_ranks(2, job)
