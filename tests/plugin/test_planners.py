"""FastSavePlanner and FastLoadPlanner, against the default planners."""

import collections
import copy
import dataclasses
import gc
import pickle
import shutil
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, FastLoadPlanner, FastReader, FastSavePlanner, FastWriter
from dcpfast._compat import Boxed
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import (
    PAIRS,
    assert_same,
    blank,
    fails_with,
    load,
    loaded_like,
    needs_rank_local,
    random_bits,
    save,
    stock_metadata,
)
from support.ranks import run_ranks
from support.sharding import locals_of, sharded, striped
from torch.distributed.checkpoint import ChunkStorageMetadata, ReadItem, WriteItem, planner_helpers
from torch.distributed.device_mesh import init_device_mesh


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Simulation:
    """DCP's steps of a save for several ranks in one process, with all that it sends pickled."""

    def __init__(self, states, planner=FastSavePlanner):
        self.planners = [planner() for _ in states]
        for rank, (planner, state) in enumerate(zip(self.planners, states, strict=True)):
            planner.set_up_planner(state, None, rank == 0)
        self.local_plans = [planner.create_local_plan() for planner in self.planners]
        self.messages = [pickle.dumps(plan) for plan in self.local_plans]

    def sent_whole(self):
        """For each rank, whether its message holds its table."""
        tables = (plan.items.message.plan.table for plan in self.local_plans)
        return [table in message for table, message in zip(tables, self.messages, strict=True)]

    def plan(self):
        plans, self.metadata = self.planners[0].create_global_plan(
            [*map(pickle.loads, self.messages)]
        )
        self.plans = [
            p.finish_plan(sent(plan)) for p, plan in zip(self.planners, plans, strict=True)
        ]
        return self

    def save(self, path):
        self.plan()
        writers, results = [FastWriter(path, sync_files=False) for _ in self.plans], []
        for rank, (writer, planner) in enumerate(zip(writers, self.planners, strict=True)):
            writer.set_up_storage_writer(rank == 0, rank=rank)
            results.append(sent(writer.write_data(self.plans[rank], planner).value()))
        writers[0].finish(self.metadata, results)
        return self


def boxed(whole, boxes):
    parts = {
        torch.Size(at): whole[
            tuple(slice(a, a + n) for a, n in zip(at, sizes, strict=True))
        ].clone()
        for at, sizes in boxes
    }
    return Boxed(whole.shape, whole.dtype, parts)


@st.composite
def tilings(draw, shape):
    """Boxes that make up the shape, by cuts that need not line up."""
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(draw(st.integers(0, 12))):
        at, sizes = boxes[draw(st.integers(0, len(boxes) - 1))]
        dim = draw(st.integers(0, len(shape) - 1))
        if sizes[dim] > 1:
            cut = draw(st.integers(1, sizes[dim] - 1))
            boxes.append((list(at), list(sizes)))
            boxes[-1][0][dim] += cut
            boxes[-1][1][dim] -= cut
            sizes[dim] = cut
    return boxes


@st.composite
def jobs(draw):
    """The whole tensors, and the ranks' states, in which any box may be on several ranks."""
    ranks = draw(st.integers(1, 5))
    whole, states = {}, [{"model": {}, "step": 3, "plain": torch.ones(2)} for _ in range(ranks)]
    for n in range(draw(st.integers(1, 4))):
        shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
        whole[str(n)] = random_bits(shape, draw(st.sampled_from([torch.float32, torch.int8])), n)
        holders = st.sets(st.integers(0, ranks - 1), min_size=1)
        boxes = [(box, draw(holders)) for box in draw(tilings(shape))]
        for rank, state in enumerate(states):
            state["model"][str(n)] = boxed(whole[str(n)], [b for b, on in boxes if rank in on])
    return whole, states


def contents(metadata):
    def describe(entry):
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return None
        return entry.properties, entry.size, sorted((c.offsets, c.sizes) for c in entry.chunks)

    entries = {key: describe(entry) for key, entry in metadata.state_dict_metadata.items()}
    return entries, metadata.planner_data, set(metadata.storage_data)


def read_items(planner, state, metadata):
    planner.set_up_planner(state, metadata, False)
    items = planner.finish_plan(sent(planner.create_local_plan())).items
    return sorted(map(repr, items))


@settings(max_examples=60)
@given(job=jobs(), data=st.data())
def test_the_same_checkpoint_and_reads_as_the_default_planners(tmp_path, job, data):
    whole, states = job
    shutil.rmtree(tmp_path)
    Simulation(states).save(tmp_path / "fast")
    Simulation(states, dcp.DefaultSavePlanner).save(tmp_path / "default")
    assert contents(stock_metadata(tmp_path / "fast")) == contents(
        stock_metadata(tmp_path / "default")
    )
    expected = {"model": whole, "step": 3, "plain": torch.ones(2)}
    assert_same(loaded_like(expected, tmp_path / "fast", dcp.FileSystemReader), expected)

    wanted = {
        "model": {k: boxed(t, data.draw(tilings(t.shape))) for k, t in whole.items()},
        "step": 0,
    }
    ours = read_items(FastLoadPlanner(), wanted, FastReader(tmp_path / "fast").read_metadata())
    assert ours == read_items(dcp.DefaultLoadPlanner(), wanted, stock_metadata(tmp_path / "fast"))


def row_shards(ranks, tensors=20, dtype=torch.float32, name="w"):
    whole = random_bits((2 * ranks, 3), dtype)
    return [
        {f"{name}{n}": boxed(whole, [([2 * rank, 0], [2, 3])]) for n in range(tensors)}
        for rank in range(ranks)
    ]


def test_replicas_are_shared_out_by_bytes():
    replicas = {str(n): torch.zeros(size) for n, size in enumerate([10, 60, 20, 40, 30, 40])}
    states = [replicas | {"own": torch.zeros(100)}, replicas, replicas]
    plans = Simulation(states).plan().plans
    assert [sum(i.tensor_data.size.numel() for i in plan.items) for plan in plans] == [100] * 3
    lowest = Simulation(states, lambda: FastSavePlanner(dedup_save_to_lowest_rank=True))
    assert [len(plan.items) for plan in lowest.plan().plans] == [7, 0, 0]


SQUARE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (torch.zeros(3), torch.zeros(4), r"\[3\] on rank 0.*\[4\] on rank 1"),
        (torch.zeros(3), torch.zeros(3).half(), "float32.*float16"),
        (torch.zeros(3), 7, "no tensor on rank 1"),
        (boxed(SQUARE, [([0, 0], [2, 4])]), boxed(SQUARE, [([3, 0], [1, 4])]), "4 of the 16"),
        (boxed(SQUARE, [([0, 0], [3, 4])]), boxed(SQUARE, [([2, 0], [1, 4])]), "overlap"),
        (boxed(SQUARE, [([0, 0], [2, 4])]), boxed(SQUARE, [([0, 0], [4, 4])]), "chunks of"),
    ],
    ids=["shape", "dtype", "kind", "hole", "overlap", "same offsets"],
)
def test_ranks_that_do_not_add_up_are_refused(first, second, problem):
    with pytest.raises(CheckpointError, match=problem) as failure:
        Simulation([{"w": first}, {"w": second}]).plan()
    assert failure.value.key == "w"


def test_an_unchanged_plan_is_not_sent_again_and_any_change_is_noticed(tmp_path):
    def save_and_check(states):
        simulation = Simulation(states).save(tmp_path / "fast")
        Simulation(states, dcp.DefaultSavePlanner).save(tmp_path / "default")
        found, expected = (contents(stock_metadata(tmp_path / n)) for n in ("fast", "default"))
        assert found == expected
        return simulation.sent_whole()

    states = row_shards(3, name="unchanged")
    assert save_and_check(states) == [True] * 3
    assert save_and_check(states) == [False] * 3
    states[1]["extra.key"] = 5
    assert save_and_check(states) == [False, True, False]
    states[1]["extra"] = {"key": states[1].pop("extra.key")}
    assert save_and_check(states) == [False, True, False]
    assert save_and_check(row_shards(3, dtype=torch.int32, name="unchanged")) == [True] * 3
    assert save_and_check(states) == [False] * 3


def test_plans_that_the_coordinator_has_dropped_are_sent_again():
    for _ in range(2):
        for n in range(6):
            simulation = Simulation(row_shards(2, name=f"turn{n}-")).plan()
            assert simulation.sent_whole() == [True, True]


def test_a_save_that_failed_leaves_nothing_assumed():
    states = row_shards(2, name="retry")
    Simulation(states).plan()
    assert Simulation(states).sent_whole() == [False, False]
    assert Simulation(states).sent_whole() == [True, True]


def chunk_objects():
    return sum(type(thing) is ChunkStorageMetadata for thing in gc.get_objects())


def test_no_object_is_made_for_a_chunk_that_nobody_asks_for(path):
    left = Simulation(row_shards(30)).save(path).metadata
    gc.collect()
    before = chunk_objects()
    received, read = sent(left), FastReader(path).read_metadata()
    planner = FastLoadPlanner()
    planner.set_up_planner(row_shards(30)[7], read, False)
    assert len(planner.create_local_plan().items) == 20
    assert chunk_objects() == before
    assert len(received.state_dict_metadata["w3"].chunks) == 30
    assert chunk_objects() == before + 30


def mixed_state():
    return {
        "plain": random_bits((2, 3)),
        "same shape": torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16)),
        "scalar": torch.tensor(1.5),
        "empty": torch.ones(0, 3),
        "boxes": boxed(random_bits((4, 3)), [([0, 0], [1, 3]), ([1, 0], [3, 3])]),
        "step": 3,
    }


def test_a_finished_plan_has_the_default_planners_items_wherever_it_is_sent():
    def outline(items):
        return [
            (item.type, item.index, item.tensor_data and item.tensor_data.size) for item in items
        ]

    (expected,) = Simulation([mixed_state()], dcp.DefaultSavePlanner).plan().plans
    (plan,) = Simulation([mixed_state()]).plan().plans
    message = pickle.dumps(plan.items)
    assert plan.items.message.plan.table in message
    assert outline(plan.items) == outline(pickle.loads(message)) == outline(expected.items)
    properties = plan.items[1].tensor_data.properties
    assert (properties.dtype, properties.requires_grad) == (torch.bfloat16, True)


def test_a_plain_tensor_gets_an_item_only_if_a_hook_is_to_see_it(path, monkeypatch):
    class Doubling(FastSavePlanner):
        def transform_object(self, item, value):
            return super().transform_object(item, 2 * value)

    made, init = [], WriteItem.__init__

    def counted(item, index, *args, **kwargs):
        made.append(index.fqn)
        init(item, index, *args, **kwargs)

    monkeypatch.setattr(WriteItem, "__init__", counted)
    state = {"a": torch.ones(2), "b": torch.ones(2), "step": 3}
    save(state, path, planner=FastSavePlanner())
    assert made == ["step"]
    save(state, path, planner=Doubling())
    assert made == ["step", "step", "a", "b"]
    assert_same(loaded_like(state, path), {key: 2 * value for key, value in state.items()})


def test_a_subclass_may_edit_its_finished_plan(path):
    class Reversing(FastSavePlanner):
        def finish_plan(self, new_plan):
            plan = super().finish_plan(new_plan)
            plan.items.reverse()
            return plan

    state = {key: random_bits((5,), torch.float32, n) for n, key in enumerate("abc")}
    save(state, path, planner=Reversing())
    places = stock_metadata(path).storage_data
    assert [index.fqn for index in sorted(places, key=lambda i: places[i].offset)] == [*"cba"]
    assert_same(loaded_like(state, path), state)


def test_what_finish_leaves_pickles_copies_and_compares(path):
    left = Simulation(row_shards(30)).save(path).metadata
    expected = stock_metadata(path)
    assert len(pickle.dumps(left)) < len(pickle.dumps(expected)) / 5
    for twin in (sent(sent(left)), copy.deepcopy(left), copy.copy(left), left):
        assert type(twin) is dcp.Metadata
        assert twin == expected and expected == twin
    assert repr(FastReader(path).read_metadata().state_dict_metadata) == repr(
        expected.state_dict_metadata
    )
    entry = FastReader(path).read_metadata().state_dict_metadata["w0"]
    assert dataclasses.replace(entry, chunks=[]) != expected.state_dict_metadata["w0"]
    assert dataclasses.replace(entry) == expected.state_dict_metadata["w0"]


def test_a_subclass_may_edit_plans_and_metadata(path):
    class Editing(FastSavePlanner):
        def create_local_plan(self):
            plan = super().create_local_plan()
            plan.items[:] = [item for item in plan.items if item.index.fqn != "w0"]
            return plan

    class Looking(FastSavePlanner):
        def create_global_plan(self, all_plans):
            counts = [len(plan.items) for plan in all_plans]
            plans, metadata = super().create_global_plan(all_plans)
            metadata.counts = counts
            return plans, metadata

    Simulation(row_shards(2, 3), Editing).save(path)
    assert list(stock_metadata(path).state_dict_metadata) == ["w1", "w2"]
    Simulation(row_shards(2, 3)).save(path)
    Simulation(row_shards(2, 3), Looking).save(path)
    assert stock_metadata(path).counts == [3, 3]
    assert_same(loaded_like({"w2": torch.zeros(4, 3)}, path), {"w2": random_bits((4, 3))})


def test_missing_keys_and_wrong_sizes_are_the_default_planners_errors(path):
    save({"a": torch.ones(3)}, path)
    with fails_with(RuntimeError, "Missing key.*b"):
        load({"a": torch.zeros(3), "b": torch.zeros(1)}, path, planner=FastLoadPlanner())
    with fails_with(ValueError, "Size mismatch"):
        load({"a": torch.zeros(4)}, path, planner=FastLoadPlanner())
    found = {"a": torch.zeros(3), "b": torch.zeros(1)}
    load(found, path, planner=FastLoadPlanner(allow_partial_load=True))
    assert_same(found, {"a": torch.ones(3), "b": torch.zeros(1)})


def test_without_flattening(path):
    state = {"t": torch.randn(3), "nested": {"n": 1}}
    save(state, path, planner=FastSavePlanner(flatten_state_dict=False))
    found = {"t": torch.zeros(3), "nested": None}
    load(found, path, planner=FastLoadPlanner(False, False))
    assert_same(found, state)


WHOLE = {
    "grid": random_bits((13, 10)),
    "few": random_bits((3, 5), seed=1),
    "scalar": torch.tensor(2.0),
}


def on_mesh(shape, whole):
    mesh = init_device_mesh("cpu", shape)
    return {
        "grid": sharded(whole["grid"], mesh, [1, 0]),
        "hybrid": sharded(whole["grid"], mesh, [None, 0]),
        "few": sharded(whole["few"], mesh, [0, 0]),
        "striped": striped(whole["grid"], 1),
        "scalar": whole["scalar"].clone(),
    }


@PAIRS
@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_on_eight_real_ranks_with_any_writer_and_reader(path, writer, reader):
    def job(rank):
        save({"model": on_mesh((2, 4), blank(WHOLE))}, path, writer, FastSavePlanner())
        state = {"model": on_mesh((2, 4), WHOLE)}
        returned = dcp.save(state, storage_writer=writer(path), planner=FastSavePlanner())
        assert contents(returned) == contents(stock_metadata(path))
        found = {"model": on_mesh((4, 2), blank(WHOLE))}
        load(found, path, reader, FastLoadPlanner())
        assert_same(locals_of(found), locals_of({"model": on_mesh((4, 2), WHOLE)}))

    run_ranks(8, job)
    assert b"dcpfast." not in (path / ".metadata").read_bytes()
    expected = {"model": WHOLE | {"hybrid": WHOLE["grid"], "striped": WHOLE["grid"]}}
    assert_same(loaded_like(expected, path, dcp.FileSystemReader), expected)


@needs_rank_local
def test_one_plan_in_turn_on_all_ranks_on_some_and_alone(tmp_path):
    def job(rank):
        pair = dist.new_group([1, 2])
        ways = [{}, {"process_group": pair}, {"use_collectives": False}, {"no_dist": True}, {}]
        for n, way in enumerate(ways * 2):
            if rank or "process_group" not in way:
                own = tmp_path / f"{n}-{rank if 'no_dist' in way else 'all'}"
                dcp.save(
                    {f"r{rank}": n},
                    storage_writer=FastWriter(own),
                    planner=FastSavePlanner(),
                    **way,
                )
                found = {f"r{rank}": None}
                dcp.load(found, storage_reader=FastReader(own), no_dist=True)
                assert found == {f"r{rank}": n}

    run_ranks(3, job)


def test_the_planner_goes_to_a_background_save(path):
    planner = FastSavePlanner()
    for step in range(2):
        dcp.async_save({"step": step}, storage_writer=FastWriter(path), planner=planner).result()
        planner = sent(planner)
    assert loaded_like({"step": 0}, path) == {"step": 1}


def test_an_empty_dict_gets_the_value_that_was_saved_whole(path):
    save({"seen": [1, 2]}, path)
    found = {"seen": {}}
    load(found, path, planner=FastLoadPlanner())
    assert found == {"seen": [1, 2]}


@PAIRS
def test_offsets_that_are_numpy_integers(path, writer, reader):
    whole = torch.arange(6.0)
    boxes = [([numpy.int64(0)], [2]), ([numpy.int32(2)], [4])]
    save({"w": boxed(whole, boxes)}, path, writer)
    assert_same(loaded_like({"w": whole}, path, reader), {"w": whole})
    items = read_items(FastLoadPlanner(), {"w": boxed(whole, boxes)}, reader(path).read_metadata())
    assert len(items) == 2


def test_a_plans_mappings_act_as_a_dict():
    (plan,) = Simulation([{"a": {"b": 1}}]).local_plans
    assert copy.copy(plan.planner_data) == {"a.b": ("a", "b")}
    assert plan.planner_data | {"c": ("c",)} == {"a.b": ("a", "b"), "c": ("c",)}


def test_a_dtensors_own_hooks_are_honoured(path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        found = {key: sharded(torch.zeros(4), mesh, [0]) for key in "ab"}
        other_half = ChunkStorageMetadata(torch.Size([2 - 2 * rank]), torch.Size([2]))
        found["b"].__create_chunk_list__ = lambda: [other_half]
        load(found, path, planner=FastLoadPlanner())
        return found["b"].to_local().tolist()

    save(dict.fromkeys("ab", torch.arange(4.0)), path)
    assert run_ranks(2, job) == [[2, 3], [0, 1]]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        save({"a": torch.ones(3)}, path, planner=FastSavePlanner())
        with fails_with(RuntimeError, "Missing key"):
            load({"b": torch.ones(3)}, path, planner=FastLoadPlanner())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def nested_state():
    return {
        "model": collections.OrderedDict(b=torch.ones(2), a=torch.nn.Parameter(torch.ones(1))),
        "optim": {"state": {0: {"step": 3, "sum": torch.ones(2)}}, "groups": [{"lr": 1}, [4]]},
        "empty": {},
        "mapping": collections.UserDict({"x": torch.ones(1), 5: {}}),
        "list": [torch.ones(1), "text", (torch.ones(1),)],
        "last": torch.ones(3),
    }


@pytest.mark.parametrize(
    ("ours", "default"),
    [(FastSavePlanner, dcp.DefaultSavePlanner), (FastLoadPlanner, dcp.DefaultLoadPlanner)],
)
def test_a_state_is_flattened_as_by_the_default_planner(ours, default):
    def flattened(kind, state):
        (planner := kind()).set_up_planner(state, None, True)
        assert getattr(planner, "original_state_dict", state) is state
        return repr(planner.state_dict), [*planner.mappings.items()]

    assert flattened(ours, nested_state()) == flattened(default, nested_state())
    alike = {"a.b": [torch.ones(1)], "a": {"b": 2}}
    assert flattened(ours, alike) == flattened(default, alike)
    for colliding in ({"a": {"0": torch.ones(1)}}, {"a": [torch.ones(1)]}):
        with pytest.raises(ValueError, match=r"duplicated flatten key a\.0"):
            flattened(ours, colliding | {"a.0": torch.ones(1)})


def test_tensors_on_the_meta_device_get_memory_in_the_callers_state(path):
    def job(rank):
        state = {"model": {"w": torch.ones(2), "list": [torch.ones(3)]}, "b": torch.ones(1)}
        save(state, path)
        found = blank(state)
        found["model"] = {"w": torch.empty(2, device="meta"), "list": [torch.zeros(3)]}
        with mock.patch.object(planner_helpers, "_get_device_module") as module:
            module().current_device.return_value = "cpu"
            load(found, path, planner=FastLoadPlanner())
        assert_same(found, state)

    run_ranks(1, job)


def test_a_load_makes_an_item_only_if_a_hook_is_to_see_it(path, monkeypatch):
    class Committing(FastLoadPlanner):
        def resolve_tensor(self, item):
            self.resolved = item
            return super().resolve_tensor(item)

        def commit_tensor(self, item, tensor):
            assert item is self.resolved
            tensor.neg_()

    made, init = [], ReadItem.__init__

    def counted(item, *args, **kwargs):
        init(item, *args, **kwargs)
        made.append(item.dest_index.fqn)

    save(state := {"a": torch.ones(2), "b": torch.ones(2), "step": 3}, path)
    monkeypatch.setattr(ReadItem, "__init__", counted)
    load(found := blank(state), path, planner=FastLoadPlanner())
    assert_same(found, state)
    assert set(made) == {"step"}
    load(found, path, planner=Committing())
    assert_same(found, {"a": -torch.ones(2), "b": -torch.ones(2), "step": 3})


def test_a_subclass_may_edit_its_load_plan_and_the_metadatas_properties(path):
    class Marking(FastSavePlanner):
        def create_global_plan(self, all_plans):
            plans, metadata = super().create_global_plan(all_plans)
            metadata.state_dict_metadata["a"].properties.requires_grad = True
            return plans, metadata

    class Dropping(FastLoadPlanner):
        def finish_plan(self, new_plan):
            del new_plan.items[0]
            return new_plan

    save(state := {"a": torch.ones(2), "b": torch.ones(2)}, path, planner=Marking())
    entries = stock_metadata(path).state_dict_metadata.values()
    assert [entry.properties.requires_grad for entry in entries] == [True, False]
    load(found := {key: torch.zeros(2) for key in state}, path, planner=Dropping())
    assert_same(found, state | {"a": torch.zeros(2)})


def test_a_default_planner_is_left_with_its_own_methods(path):
    save({"a": torch.ones(2)}, path, planner=(planner := dcp.DefaultSavePlanner()))
    assert "create_local_plan" not in vars(planner) and gc.isenabled()
