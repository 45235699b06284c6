"""What differs between ranks under `dcp.save` is kept by rank."""

import dataclasses
import inspect
import io
import pickle

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, FastLoadPlanner, FastReader, FastSavePlanner, FastWriter
from dcpfast.plugin.replicas import Claims
from support.checkpoints import (
    assert_same,
    blank,
    fails_with,
    load,
    loaded_like,
    random_bits,
    save,
    stock_metadata,
)
from support.ranks import run_ranks
from support.sharding import sharded
from support.warned import warns_only
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.filterwarnings("error:the ranks' states were not compared")
EQUAL = random_bits((300, 300))
DIFFERING = ["data.position", "rng", "swapped"]


def state_of(rank):
    swapped = torch.arange(100_000.0)
    swapped[[70_001, 70_001 + rank]] = swapped[[70_001 + rank, 70_001]]
    return {
        "equal": EQUAL.clone(),
        "rng": random_bits((50,), torch.uint8, rank),
        "swapped": swapped,
        "data": {"position": 100 + rank, "epoch": 3},
    }


def kept_by_rank(path):
    report = dcpfast.inspect(path)
    keys = [*report["tensors"], *report["values"]]
    return sorted(key.removeprefix("dcpfast.ranks.") for key in keys if "dcpfast.ranks." in key)


def copies_of(keys, ranks):
    return [f"{rank}.{key}" for rank in ranks for key in keys]


def caching_planner():
    if "enable_plan_caching" not in inspect.signature(dcp.DefaultSavePlanner).parameters:
        return dcp.DefaultSavePlanner()
    return dcp.DefaultSavePlanner(enable_plan_caching=True)


class Rebuilding(dcp.DefaultSavePlanner):
    """Makes new plans, and keeps the ranks' in the metadata, as Megatron's does."""

    def create_global_plan(self, all_plans):
        plans, metadata = super().create_global_plan(all_plans)
        metadata.all_local_plans = all_plans
        return [dcp.SavePlan(list(plan.items)) for plan in plans], metadata


class Stateless(dcp.SavePlanner):
    """Shows the writer no state."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        self._inner = dcp.DefaultSavePlanner()
        self._inner.set_up_planner(state_dict, storage_meta, is_coordinator)

    def create_local_plan(self):
        return self._inner.create_local_plan()

    def create_global_plan(self, all_plans):
        return self._inner.create_global_plan(all_plans)

    def finish_plan(self, new_plan):
        return new_plan

    def resolve_data(self, write_item):
        return self._inner.resolve_data(write_item)


@pytest.mark.parametrize(
    "planner", [dcp.DefaultSavePlanner, FastSavePlanner, caching_planner, Rebuilding, Stateless]
)
def test_each_rank_gets_its_own_back_and_what_is_equal_is_written_once(tmp_path, planner):
    def job(rank):
        # The plans stay the same from save to save, while what differs does not.
        for step, owner in enumerate([0, rank, 0, rank]):
            save(state_of(owner), tmp_path / str(step), planner=planner())
            loader = FastLoadPlanner() if step == 3 else None
            with warns_only():
                found = loaded_like(state_of(0), tmp_path / str(step), planner=loader)
            assert_same(found, state_of(owner))

    run_ranks(3, job)
    assert kept_by_rank(tmp_path / "0") == kept_by_rank(tmp_path / "2") == []
    assert kept_by_rank(tmp_path / "3") == copies_of(DIFFERING, range(3))
    assert dcpfast.verify(tmp_path / "3")["ok"]
    pickled = io.BytesIO((tmp_path / "3/.metadata").read_bytes())
    pickle.load(pickled)
    assert b"dcpfast" not in pickled.getvalue()[: pickled.tell()].replace(bytes(tmp_path), b"")


@pytest.fixture
def saved(path):
    run_ranks(2, lambda rank: save(state_of(rank), path) and None)
    return path


def test_stock_torch_and_exports_see_the_first_ranks_state_and_no_other_key(saved, tmp_path):
    assert_same(loaded_like(state_of(0), saved, dcp.FileSystemReader), state_of(0))
    ours, stock = FastReader(saved).read_metadata(), stock_metadata(saved)
    assert ours.state_dict_metadata == stock.state_dict_metadata
    assert ours.storage_data == stock.storage_data
    dcp_to_torch_save(saved, tmp_path / "stock.pt")
    with pytest.warns(UserWarning, match="only DCP holds a copy for each rank"):
        dcpfast.convert(saved, tmp_path / "ours.pt")
    for name in ("stock.pt", "ours.pt"):
        assert_same(torch.load(tmp_path / name), state_of(0))


def test_another_world_size_takes_the_first_ranks_with_a_warning(saved):
    def job(rank):
        with warns_only("'data.position', 'rng', 'swapped' differed .* takes another's"):
            assert_same(loaded_like(state_of(0), saved), state_of(0))
        with warns_only():
            assert_same(loaded_like({"equal": EQUAL}, saved), {"equal": EQUAL})

    job(0)
    run_ranks(3, job)


def test_a_copy_that_is_loaded_in_shards_warns(saved):
    def job(rank):
        with warns_only("'swapped' differed .* sharded now"):
            load(
                {"swapped": sharded(torch.zeros(100_000), init_device_mesh("cpu", (2,)), [0])},
                saved,
            )

    run_ranks(2, job)


def test_metadata_from_the_stock_reader_still_leads_to_a_ranks_own(saved):
    class Given(FastReader):
        def read_metadata(self):
            return stock_metadata(saved)

    run_ranks(2, lambda rank: assert_same(loaded_like(state_of(0), saved, Given), state_of(rank)))


def test_the_tools_keep_the_copies_and_rename_them(saved, tmp_path):
    def job(rank):
        expected = state_of(rank)
        expected["loader"] = expected.pop("data")
        assert_same(loaded_like(expected, tmp_path / "new"), expected)

    dcpfast.reshard(saved, tmp_path / "new", 3, rename={"data.": "loader."})
    run_ranks(2, job)
    assert len(stock_metadata(tmp_path / "new").state_dict_metadata) == 5


def test_dcpfast_load_gives_each_rank_its_own_too(path):
    def model_of(seed):
        torch.manual_seed(seed)
        return nn.Linear(400, 400)

    def resume(rank, owner, *warnings):
        model, state = model_of(9), blank(state_of(0))
        with warns_only(*warnings):
            dcpfast.load(path, model, state=state)
        assert_same(state, state_of(owner))
        assert_same(model.state_dict(), model_of(owner).state_dict())

    def job(rank):
        save({"model": model_of(rank).state_dict(), **state_of(rank)}, path)
        resume(rank, rank)

    run_ranks(2, job)
    run_ranks(3, resume, 0, "differed between the 2 ranks that saved")


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, FastSavePlanner])
def test_ranks_that_lack_a_key_and_another_coordinator(path, planner):
    def job(rank):
        state = {f"only{rank}": rank} | ({"stage": torch.tensor([rank])} if rank else {})
        writer, group = FastWriter(path), dist.new_group()
        dcp.async_save(
            state, storage_writer=writer, planner=planner(), process_group=group
        ).result()
        dcp.save_state_dict(state, FastWriter(path / "2"), coordinator_rank=2, planner=planner())
        for folder in (path, path / "2"):
            with warns_only(*([] if rank else ["takes another's"])):
                assert loaded_like({"stage": torch.tensor([0])}, folder)["stage"] == max(rank, 1)

    run_ranks(3, job)
    assert kept_by_rank(path) == copies_of(["stage"], [1, 2])


def test_shapes_dtypes_and_replicated_dtensors_that_differ(path):
    def job(rank):
        replica = sharded(torch.full([3], rank), init_device_mesh("cpu", (2,)), [None])
        state = {
            "longer": torch.zeros(2 + rank),
            "turned": torch.zeros([(2, 3), (3, 2)][rank]),
            "typed": torch.zeros(2, dtype=[torch.int32, torch.float32][rank]),
        }
        save(state | {"replica": replica}, path)
        assert_same(loaded_like(state, path), state)
        replica.to_local().fill_(7)
        load({"replica": replica}, path)
        assert replica.to_local().tolist() == [rank] * 3

    run_ranks(2, job)
    assert kept_by_rank(path) == copies_of(["longer", "replica", "turned", "typed"], [0, 1])
    assert stock_metadata(path).state_dict_metadata["longer"].size == (2,)


def test_a_copy_goes_through_the_planners_hooks(path):
    class Calling(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return super().transform_object(item, value() if callable(value) else 2 * value)

    def job(rank):
        save({"tensor": torch.tensor([rank + 1]), "late": lambda: rank}, path, planner=Calling())
        expected = {"tensor": torch.tensor([2 * rank + 2]), "late": rank}
        assert_same(loaded_like(expected, path), expected)

    run_ranks(2, job)


def test_a_subclass_that_drops_the_plans_is_warned_and_can_follow_the_advice(path):
    class Dropping(FastWriter):
        def prepare_local_plan(self, plan):
            return plan

    class Keeping(FastWriter):
        def prepare_local_plan(self, plan):
            return dataclasses.replace(super().prepare_local_plan(plan), storage_data="mine")

    def job(rank):
        with pytest.warns(RuntimeWarning, match="not compared"):
            save({"position": rank}, path, Dropping)
        save({"position": rank}, path, Keeping)
        assert loaded_like({"position": 9}, path) == {"position": rank}

    run_ranks(2, job)


def test_a_key_in_the_place_of_a_copy_is_refused(path):
    def job(rank):
        with fails_with(CheckpointError, "dcpfast.ranks.0.own.*Rename"):
            save({"position": rank, "dcpfast": {"ranks": {"0": {"own": 1}}}}, path)

    run_ranks(2, job)
    assert not (path / ".metadata").exists()


def test_one_rank_takes_no_digest_and_several_send_little(path, monkeypatch):
    keys = [f"optim.state.model.layers.{n}.attention.query.weight.step" for n in range(1000)]
    claims = Claims.of({key: n.to_bytes(8, "little") for n, key in enumerate(keys)})
    assert [*claims.unpack()] == keys
    assert len(pickle.dumps(claims)) < 13 * len(keys)
    monkeypatch.delattr("dcpfast.plugin.replicas._digests")
    save(state_of(0), path)
    assert_same(loaded_like(state_of(0), path), state_of(0))
