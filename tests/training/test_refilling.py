"""What the caller holds has the saved contents after a load."""

import argparse
import array
import collections
import dataclasses
import enum
import random
import types

import dcpfast
import numpy
import pytest
import torch
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.sharding import locals_of, striped
from support.subclasses import quantized
from support.warned import warns_only
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")


class Table(collections.abc.MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)

    def __repr__(self):
        return repr(self._items)


class Log(list):
    pass


@dataclasses.dataclass
class Progress:
    tokens: int


@dataclasses.dataclass(slots=True)
class Slotted:
    tokens: int


BY_DEFAULT = {
    "deque": lambda n: collections.deque(range(n), maxlen=9),
    "ndarray": lambda n: numpy.full((2, 3), n)[:, 1:],
    "array": lambda n: array.array("i", range(n)),
    "bytearray": lambda n: bytearray(range(n)),
    "set": lambda n: {n},
    "namespace": lambda n: types.SimpleNamespace(**{"tokens": n, f"only{n}": 0}),
    "arguments": lambda n: argparse.Namespace(tokens=n),
    "counter": lambda n: collections.Counter({n: n}),
    "default dict": lambda n: collections.defaultdict(int, {n: n}),
}
WITH_TRUST = {
    "mapping": lambda n: Table(**{f"only{n}": n}),
    "user dict": lambda n: collections.UserDict({n: n}),
    "user list": lambda n: collections.UserList(range(n)),
    "list subclass": lambda n: Log(range(n)),
    "dataclass": Progress,
    "slots": Slotted,
}


@pytest.mark.parametrize("keyword", ["state", "per_rank"])
@pytest.mark.parametrize("makers", [BY_DEFAULT, WITH_TRUST], ids=["default", "trusted"])
def test_every_mutable_type_is_refilled(path, keyword, makers):
    saved, held = ({name: make(n) for name, make in makers.items()} for n in (3, 5))
    dcpfast.save(path, nn.Identity(), **{keyword: {"nested": [saved]}})
    entries = {"nested": [dict(held)]}
    dcpfast.load(path, nn.Identity(), **{keyword: entries}, weights_only=makers is BY_DEFAULT)
    assert repr(held) == repr(saved)
    assert all(entries["nested"][0][name] is own for name, own in held.items())


def test_generators_go_on_from_where_they_were(path):
    def generators(seed):
        return {
            "python": random.Random(seed),
            "numpy": numpy.random.default_rng(seed),
            "legacy": numpy.random.RandomState(seed),
            "torch": torch.Generator().manual_seed(seed),
        }

    def draws(held):
        *others, of_torch = held.values()
        return [torch.rand((), generator=of_torch).item(), *(other.random() for other in others)]

    dcpfast.save(path, nn.Identity(), per_rank=(saved := generators(1)))
    dcpfast.load(path, nn.Identity(), per_rank=dict(held := generators(2)), weights_only=False)
    assert draws(held) == draws(saved)


def test_what_a_namespace_holds_is_refilled_too(path):
    saved, held = (types.SimpleNamespace(mean=torch.full([2], n), log=[n]) for n in (1.0, 2.0))
    dcpfast.save(path, nn.Identity(), state={"stats": saved})
    mean, log = held.mean, held.log
    dcpfast.load(path, nn.Identity(), state={"stats": held})
    assert (mean.tolist(), log) == ([1, 1], [1])


class Phase(enum.Enum):
    WARMUP, DECAY = 1, 2


@dataclasses.dataclass(frozen=True)
class Constant:
    value: int


def test_constants_and_what_cannot_hold_the_saved_value_are_replaced(path):
    def entries(phase, size):
        arrays = {"array": numpy.zeros(size), "queue": collections.deque(range(size), maxlen=size)}
        return arrays | {"phase": phase, "constant": Constant(size), "dtype": torch.int8}

    dcpfast.save(path, nn.Identity(), state=(saved := entries(Phase.DECAY, 3)))
    state = dict(held := entries(Phase.WARMUP, 2))
    dcpfast.load(path, nn.Identity(), state=state, weights_only=False)
    assert repr(state) == repr(saved) and repr(held) == repr(entries(Phase.WARMUP, 2))
    assert Phase.WARMUP.value == 1


def test_arrays_that_share_memory_each_get_their_own_values(path):
    dcpfast.save(path, nn.Identity(), state={"a": numpy.ones(2), "b": numpy.full(2, 2.0)})
    memory = numpy.zeros(3)
    dcpfast.load(path, nn.Identity(), state=(state := {"a": memory[:2], "b": memory[1:]}))
    assert (state["a"].tolist(), state["b"].tolist()) == ([1, 1], [2, 2])


def test_tensors_that_stock_dcp_fills_are_refilled(path):
    saved = {name: torch.arange(4.0) + n for n, name in enumerate(["wide", "narrow", "a", "b"])}
    saved["subclass"] = torch.tensor([[127.0, 1, -5]] * 4)
    dcpfast.save(path, nn.Identity(), state=saved)
    columns, subclass = torch.zeros(4, 2), quantized(4, 3, seed=1)
    held = {"wide": torch.zeros(4).double(), "narrow": torch.zeros(4).half()}
    held |= {"a": columns[:, 0], "b": columns[:, 1], "subclass": subclass}
    state = dict(held)
    with warns_only("'narrow' went from float32 to float16"):
        dcpfast.load(path, nn.Identity(), state=state)
    assert all(state[name] is tensor for name, tensor in held.items())
    found = held | {"subclass": subclass.values()}
    assert all(found[name].tolist() == tensor.tolist() for name, tensor in saved.items())


def test_shards_are_refilled_from_a_whole_tensor_of_another_dtype(path):
    def job(rank):
        stripes = striped(torch.zeros(4, 2), 1)
        dcpfast.load(path, nn.Identity(), state={"table": stripes})
        assert_same(locals_of(stripes), locals_of(striped(torch.eye(4, 2), 1)))

    dcpfast.save(path, nn.Identity(), state={"table": torch.eye(4, 2).half()})
    run_ranks(2, job)


def test_nothing_is_refilled_through_the_memory_of_a_module(path):
    def run(value):
        model, own = nn.Linear(2, 2), nn.Linear(2, 2)
        model.register_buffer("table", torch.ones(2), persistent=False)
        per_rank = {"own": own, "of own": own.weight.detach()}
        state = {"array": model.weight.detach().numpy()[::-1], "table": model.table[:]}
        state["view"] = torch.from_numpy(model.weight.detach().numpy()[1])
        if value is not None:
            per_rank["of own"] = torch.full((2, 2), value)
            state = {name: entry * 0 + value for name, entry in state.items()}
        return model, state, per_rank

    (saved, state, per_rank), (model, loaded, own) = run(7.0), run(None)
    dcpfast.save(path, saved, state=state, per_rank=per_rank)
    dcpfast.load(path, model, state=loaded, per_rank=own)
    assert_same(model.state_dict(), saved.state_dict())
    assert_same(own["own"].state_dict(), per_rank["own"].state_dict())
    assert model.table.tolist() == [1, 1]
    assert all((entry == 7).all() for entry in (*loaded.values(), own["of own"]))


def test_an_array_and_a_tensor_that_share_memory_each_get_their_own_values(path):
    saved = {"a": torch.ones(2), "b": torch.full([2], 2.0).numpy(), "c": torch.zeros(2).numpy()}
    dcpfast.save(path, nn.Identity(), state=saved)
    memory = torch.zeros(2)
    state = {"a": memory, "b": memory.numpy(), "c": memory.numpy()}
    dcpfast.load(path, nn.Identity(), state=state)
    assert [entry.tolist() for entry in state.values()] == [[1, 1], [2, 2], [0, 0]]


class Replay(collections.deque):
    position = 0


class Seen(set):
    position = 0


@pytest.mark.parametrize("kind", [Log, Replay, Seen])
def test_a_container_gets_its_attributes_with_its_items(path, kind):
    saved, held = kind([1, 2]), kind()
    saved.position, held.position = 5, 0
    dcpfast.save(path, nn.Identity(), state={"log": saved})
    dcpfast.load(path, nn.Identity(), state={"log": held}, weights_only=False)
    assert ([*held], held.position) == ([1, 2], 5)


def test_an_object_whose_state_is_not_all_of_it_is_replaced(path):
    next(order := iter([3, 1, 2]))
    dcpfast.save(path, nn.Identity(), state={"order": order})
    dcpfast.load(
        path, nn.Identity(), state=(state := {"order": iter([7, 8, 9])}), weights_only=False
    )
    assert [*state["order"]] == [1, 2]


def test_a_mapping_that_cannot_lose_a_key_is_replaced(path):
    dcpfast.save(path, nn.Identity(), state={"chain": collections.ChainMap({"a": 1})})
    dcpfast.load(
        path, nn.Identity(), state=(state := {"chain": collections.ChainMap({}, {"b": 2})})
    )
    assert dict(state["chain"]) == {"a": 1}
