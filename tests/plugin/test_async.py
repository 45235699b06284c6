"""`dcp.async_save`, with FastWriter as its stager."""

import collections
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from unittest import mock

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import FastSavePlanner, FastWriter
from dcpfast._io.options import native_context
from support.checkpoints import assert_same, loaded_like, random_bits
from support.ranks import run_ranks
from support.sharding import locals_of, sharded, striped
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.device_mesh import init_device_mesh
from torch.fx.immutable_collections import immutable_dict

WHOLE = random_bits((30, 20))


class Held(FastWriter):
    """It writes nothing until it is let go."""

    go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_training_may_change_everything_once_the_call_returns(path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        tensors = {"d": sharded(WHOLE, mesh, [1]), "s": striped(WHOLE, 4), "p": WHOLE.t().clone()}
        state = {"tensors": tensors, "history": [1, 2], "seen": {3}}
        done = dcp.async_save(state, storage_writer=Held(path), process_group=dist.new_group())
        local = locals_of(tensors)
        for tensor in (local["d"], local["p"], *local["s"].values()):
            tensor.zero_()
        state["history"].append(3), state["seen"].clear()
        Held.go.set()
        done.result()

    run_ranks(2, job)
    expected = {"tensors": {"d": WHOLE, "s": WHOLE, "p": WHOLE.t()}, "history": [1, 2], "seen": {3}}
    assert_same(loaded_like(expected, path), expected)


@pytest.mark.skipif(not hasattr(state_dict_saver, "AsyncCheckpointerType"), reason="too old")
def test_the_process_executor(tmp_path, monkeypatch):
    def job(rank):
        mesh, writer = init_device_mesh("cpu", (2,)), FastWriter(tmp_path)
        for step in range(2):
            dcp.async_save(
                {"w": sharded(random_bits((30, 20), seed=step), mesh, [0]), "step": step},
                storage_writer=writer,
                checkpoint_id=tmp_path / str(step),
                async_checkpointer_type=state_dict_saver.AsyncCheckpointerType.PROCESS,
            ).result()

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    run_ranks(2, job)
    for step in range(2):
        expected = {"w": random_bits((30, 20), seed=step), "step": step}
        assert_same(loaded_like(expected, tmp_path / str(step)), expected)


def test_a_buffer_is_used_again_only_when_nothing_views_it(path):
    writer = FastWriter(path)
    first = writer.stage({"w": WHOLE})["w"]
    address, survivor = first.data_ptr(), first.detach()[3]
    del first
    second = writer.stage({"w": torch.zeros(30, 20)})["w"]
    assert second.data_ptr() != address
    assert_same(survivor, WHOLE[3])
    del survivor
    gc.collect()
    assert writer.stage({"w": WHOLE})["w"].data_ptr() == address


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, FastSavePlanner])
def test_a_saved_snapshot_is_freed_with_no_garbage_collection(path, planner):
    writer = FastWriter(path)
    staged = writer.stage({"model": {"w": WHOLE}, "groups": [{"lr": 0.1}]})
    twin = weakref.ref(staged["model"]["w"])
    gc.disable()
    try:
        dcp.save(staged, storage_writer=writer, planner=planner())
        del staged
        assert twin() is None
    finally:
        gc.enable()


def test_only_a_save_in_the_background_leaves_cores_to_training(path):
    writer, state = FastWriter(path), {"w": WHOLE}
    with mock.patch("dcpfast._io.save.native_context", wraps=native_context) as made:
        dcp.async_save(state, storage_writer=writer).result()
        dcp.save(state, storage_writer=writer)
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(dcpfast.save, path, torch.nn.Linear(2, 2)).result()
    assert [call.args[1] for call in made.call_args_list] == [True, False, False]


def test_mappings_of_any_kind(path):
    state = {
        "frozen": immutable_dict(w=WHOLE),
        "view": MappingProxyType({"n": 1}),
        "whole": (collections.UserDict(a=1),),
    }
    dcp.async_save(state, storage_writer=FastWriter(path)).result()
    found = loaded_like({"frozen": {"w": WHOLE}, "view": {"n": 0}, "whole": None}, path)
    assert_same(found, {"frozen": {"w": WHOLE}, "view": {"n": 1}, "whole": state["whole"]})
    assert type(found["whole"][0]) is collections.UserDict


def test_one_writer_for_two_saves_that_overlap(tmp_path):
    class Meeting(FastWriter):
        def write_data(self, plan, planner):
            arrived.release()
            both.wait(60)
            return super().write_data(plan, planner)

    arrived, both, writer = threading.Semaphore(0), threading.Barrier(2), Meeting("unused")
    saves = []
    for n in range(2):
        saves.append(
            dcp.async_save({"n": n}, storage_writer=writer, checkpoint_id=tmp_path / str(n))
        )
        assert arrived.acquire(timeout=60)
    for n, done in enumerate(saves):
        done.result()
        assert loaded_like({"n": None}, tmp_path / str(n)) == {"n": n}
