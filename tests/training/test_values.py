"""Ordinary values load with the default options, and nothing that could run code does."""

import argparse
import array
import codecs
import collections
import datetime
import decimal
import enum
import fractions
import functools
import os
import pathlib
import pickle
import random
import re
import signal
import subprocess
import sys
import tracemalloc
import types
import typing
import uuid
import warnings
import zoneinfo

import dcpfast
import numpy as np
import pytest
import torch
import torch.distributed as dist
from dcpfast import NotSupported
from dcpfast._pickles import refused_name, unpickled
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from support.pickles import archive, described, loads, refusal, with_pickle
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.serialization import safe_globals

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta state|deprecated|Validating sparse):UserWarning"
)

Point = collections.namedtuple("Point", "x y")
RAN = []


class Span(typing.NamedTuple):
    start: int
    stop: object = None


class Checked(Point):
    def __new__(cls, x, y):
        RAN.append("__new__")
        return super().__new__(cls, x, y)


class Restored(Point):
    def __setstate__(self, state):
        RAN.append("__setstate__")


class Swapped(Point):
    def __getnewargs__(self):
        return self.y, self.x


class Phase(enum.Enum):
    WARM = "warm"
    SIZES = [1, 2]  # noqa: RUF012

    @classmethod
    def _missing_(cls, value):
        RAN.append("_missing_")


class Parts(enum.IntFlag):
    MODEL = 1
    DATA = 2


class Trainer:
    class Mode(enum.IntEnum):
        FIT = 1

    class Config:
        pass


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        raise NotImplementedError(func)


def with_attributes(thing, **attributes):
    vars(thing).update(attributes)
    return thing


def tensors():
    eye, scales, zeros = torch.eye(4), torch.rand(4).double() + 0.1, torch.zeros(4).long()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            eye.to_sparse(),
            torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2, 3], [2]),
            eye.to_sparse_csr(),
            eye.to_sparse_csc(),
            eye.to_sparse_bsr(2),
            eye.to_sparse_bsc(2),
            torch.quantize_per_tensor(eye, 0.1, 3, torch.qint8),
            torch.quantize_per_channel(eye, scales, zeros, 0, torch.quint8),
            torch.empty(2, 3, device="meta"),
            eye.to(torch.float8_e4m3fn),
        ]


STRUCT = np.dtype([("a", "u1"), (("title", "b"), "<f8", (2,)), ("c", [("d", "M8[s]")])], align=True)
NUMPY = [
    *(np.dtype(code).type(1) for code in "?bBhHiIlLefdgFDG"),
    *(
        np.str_("é"),
        np.str_(""),
        np.bytes_(b"a"),
        np.datetime64("2020-02"),
        np.timedelta64(3, "5ms"),
    ),
    *(np.datetime64("NaT"), np.ones(2, STRUCT)[0], np.float32, np.bool_),
    *(STRUCT, np.dtype(">i2"), np.dtype("f4", metadata={"unit": "m"}), np.dtype(("i1", (2, 3)))),
    *(np.arange(6.0).reshape(2, 3).T, np.arange(9)[::2], np.array(1.5), np.empty((0, 3), "U2")),
    *(np.array(["ab", "c"]), np.ones(3, STRUCT), np.random.RandomState(0).get_state()),
]
STANDARD = [
    *(pathlib.Path("/a/b"), pathlib.PurePosixPath(), pathlib.PureWindowsPath("c:/a")),
    *(datetime.date(2020, 2, 29), datetime.time(1, 2, 3, 4), datetime.timedelta(-1, 2, 3)),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
    datetime.timezone(datetime.timedelta(hours=2), "two"),
    *(
        datetime.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo(key))
        for key in {"Europe/Paris"} & zoneinfo.available_timezones()
    ),
    *(collections.deque([1, (2,)], maxlen=3), collections.deque(), collections.Counter("aab")),
    *(collections.defaultdict(list, {(1, 2): [3]}), collections.defaultdict(None, a=1)),
    *(collections.defaultdict(collections.deque, {(): 1}), collections.OrderedDict(b=1, a=2)),
    *({1, "a"}, set(), frozenset({(1, 2)}), range(1, 10**20, 3), slice(None, 2), ..., 1 - 2j),
    *(b"", b"\xff\0", bytearray(), bytearray(b"\xfe"), -(7**4000), decimal.Decimal("1.10")),
    *(uuid.UUID(int=5), types.SimpleNamespace(a=[1]), argparse.Namespace(out=pathlib.Path("o"))),
    *(array.array("d", [0.5]), array.array("q"), torch.Size([2]), torch.bfloat16, float),
    *(Point(1, Span(2)), Span(range(2), Phase.WARM), with_attributes(Checked(1, 2), note="n")),
    *(Phase.SIZES, Parts.MODEL | Parts.DATA, Trainer.Mode.FIT, signal.SIGTERM, re.I | re.M),
]
ORDINARY = [*NUMPY, *STANDARD, *[(tensor,) for tensor in tensors()]]
ALLOWED = [
    *ORDINARY,
    with_attributes(torch.ones(2), source=pathlib.Path("a")),
    with_attributes(nn.Parameter(torch.ones(2)), scale=np.float32(2)),
]
REFUSED = [
    (fractions.Fraction(1, 3), "fractions.Fraction"),
    (np.array([None]), "numpy.object_"),
    (np.zeros(1, [("a", "O")]), "numpy.object_"),
    (np.ma.array([1]), "numpy.ma.core._mareconstruct"),
    (np.ones(1).view(np.recarray), np.recarray.__module__ + ".recarray"),
    (functools.partial(int), "functools.partial"),
    (collections.defaultdict(os.getcwd), "posix.getcwd"),
    (collections.ChainMap(), "collections.ChainMap"),
    (Restored(1, 2), f"{__name__}.Restored"),
    (Swapped(1, 2), f"{__name__}.Swapped"),
    (Trainer(), f"{__name__}.Trainer"),
    (Trainer.Config(), f"{__name__}.Trainer.Config"),
    (torch.ones(1).as_subclass(Tagged), f"{__name__}.Tagged"),
    (with_attributes(torch.ones(1), ratio=fractions.Fraction(1)), "fractions.Fraction"),
    (types.SimpleNamespace(__array_interface__={}), "types.SimpleNamespace"),
    (len, "builtins.len"),
    ("a".upper, "builtins.getattr"),
]
# These may be called, but not held.
GLOBALS = [Point, Phase, Trainer.Mode, np.ndarray, pathlib.PosixPath, codecs.encode, getattr]


@pytest.mark.parametrize("keyword", ["state", "per_rank", "file"])
def test_ordinary_values_come_back_equal_and_of_their_type(path, keyword):
    saved = {f"v{n}": value for n, value in enumerate(ORDINARY)}
    if keyword == "file":
        torch.save({"model": {}, **saved}, path)
    else:
        dcpfast.save(path, nn.Identity(), **{keyword: saved})
    found = dict.fromkeys(saved)
    dcpfast.load(path, nn.Identity(), **{keyword.replace("file", "state"): found})
    for name, value in saved.items():
        assert described(found[name]) == described(value)


def test_a_numpy_learning_rate_resumes(path):
    def make():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
        return model, optimizer, {"schedule": schedule}

    model, optimizer, state = make()
    optimizer.step()
    state["schedule"].step()
    dcpfast.save(path, model, optimizer, state=state)
    model, optimizer, state = make()
    dcpfast.load(path, model, optimizer, state=state)
    assert described(optimizer.param_groups[0]["lr"]) == described(0.1 * np.cos(0.1))
    assert described(state["schedule"].get_last_lr()) == described([0.1 * np.cos(0.1)])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_loads_and_runs_none_of_a_classs_code(protocol):
    record = archive(ALLOWED, pickle_protocol=protocol)
    RAN.clear()
    assert described(loads(record)) == described(ALLOWED)
    assert RAN == []


def test_what_was_shared_is_shared_and_arrays_are_writable():
    space, numbers = types.SimpleNamespace(), np.ones((2, 2), order="F")
    space.itself, space.arrays = space, [numbers, numbers]
    found = loads(archive(space))
    assert found.itself is found and found.arrays[0] is found.arrays[1]
    flags = found.arrays[0].flags
    assert flags.writeable and flags.owndata and flags.f_contiguous


@given(np_st.arrays(np_st.nested_dtypes(max_leaves=4), np_st.array_shapes(min_dims=0, min_side=0)))
def test_any_array_of_plain_bytes_loads(numbers):
    assert described(loads(archive(numbers))) == described(numbers)


@pytest.mark.parametrize(
    ("value", "spellings"),
    [
        ([np.float32(2), np.arange(3)], [b"numpy.core.", b"numpy._core."]),
        (pathlib.Path("a/b"), [b"cpathlib\n", b"cpathlib._local\n"]),
    ],
)
def test_the_names_of_other_versions_load(value, spellings):
    pattern = b"|".join(map(re.escape, spellings))
    for spelling in spellings:
        pickled, count = re.subn(pattern, spelling, pickle.dumps(value, 2))
        assert count and described(loads(with_pickle(pickled))) == described(value)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_tensor_subclasses_load_once_the_user_allows_them(on_cpu):
    tagged = with_attributes(torch.ones(2).as_subclass(Tagged), scale=np.float32(3))
    value = tagged, Wrapper(torch.arange(3.0))
    with safe_globals([Tagged, Wrapper]):
        assert refused_name(value) is None
        found = unpickled(archive(value), True, "here", on_cpu=on_cpu)
    assert described(found[0]) == described(tagged)
    assert type(found[1]) is Wrapper and found[1].inner.tolist() == [0, 1, 2]
    assert refused_name(value) == refusal(archive(value)) == f"{__name__}.Tagged"


def test_an_object_of_a_cpp_class_is_not_seen_before_it_has_its_state():
    value = [shard := Shard(1), shard, Replicate()]
    assert refused_name(value) is None and loads(archive(value)) == value
    with safe_globals([dist.ReduceOp]):
        named = pickle.dumps(dist.ReduceOp, 2)
        assert loads(with_pickle(named)) is dist.ReduceOp
        assert refusal(with_pickle(named[:-1] + b")\x81.")).endswith(".ReduceOp")


def test_the_users_list_adds_to_ours_and_is_left_as_it_was():
    objects, config = np.array([None, "a"]), with_attributes(Trainer.Config(), at=pathlib.Path("a"))
    value = [objects, config, fractions.Fraction(1, 3), np.ones(1), Point]
    of_numpy = [objects.__reduce__()[0], np.ndarray, np.dtype, type(objects.dtype)]
    with safe_globals([*of_numpy, Trainer.Config, fractions.Fraction, Point]):
        before = set(torch.serialization.get_safe_globals())
        assert refused_name(value) is None
        found = loads(archive(value))
        assert set(torch.serialization.get_safe_globals()) == before
    found[1], value[1] = vars(found[1]), vars(config)
    assert described(found) == described(value)


def test_torch_can_be_forced_to_decide_alone(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert refusal(archive(pathlib.PurePosixPath())).endswith("PurePosixPath")
    for value in ALLOWED:
        if type(value) is not int:
            assert (refused_name(value) is None) == (refusal(archive(value)) is None), value


def test_numpy_is_optional(tmp_path):
    (tmp_path / "path").write_bytes(archive([pathlib.Path("a")]))
    (tmp_path / "scalar").write_bytes(archive(np.float32(1)))
    program = """
import pathlib, sys
sys.modules["numpy"] = None
from dcpfast._pickles import refused_name, unpickled
assert refused_name([pathlib.Path("a")]) is None
for name in "path", "scalar":
    print(unpickled(pathlib.Path(sys.argv[1], name).read_bytes(), True, name))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[PosixPath('a')]\n"
    assert "scalar: it holds a numpy." in done.stderr


@pytest.mark.parametrize(("value", "name"), REFUSED, ids=[name for _, name in REFUSED])
def test_anything_else_is_refused_by_name(path, value, name):
    assert refused_name({"a": [1, value]}) == name
    with pytest.warns(dcpfast.ResumeWarning, match=f"'entry' .* a {name}, .*add_safe_globals"):
        dcpfast.save(path, nn.Identity(), state={"entry": Point(1, value)})
    with pytest.raises(NotSupported, match=f"key 'entry' holds a {name}, .*weights_only=False"):
        dcpfast.load(path, nn.Identity(), state={"entry": None})


def test_containers_that_are_opened_keep_their_types(path):
    saved = {
        "meters": collections.defaultdict(collections.deque, loss=collections.deque([1.0], 3)),
        "settings": collections.UserDict(torch=torch.__version__),
    }
    dcpfast.save(path, nn.Identity(), state=saved)
    dcpfast.load(path, nn.Identity(), state=(found := dict.fromkeys(saved)))
    assert repr(found) == repr(saved)
    assert [type(found["settings"]), type(found["settings"]["torch"])] == [
        collections.UserDict,
        type(torch.__version__),
    ]


@pytest.mark.parametrize("named", GLOBALS)
def test_a_class_that_is_not_a_harmless_value_is_refused(named):
    for value in (named, [named, named], Point(named, 1), collections.defaultdict(named)):
        assert refused_name(value) == refusal(archive(value)) is not None


def containers(inner):
    lists, names = st.lists(inner, max_size=3), st.dictionaries(st.sampled_from("abc"), inner)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, collections.deque)),
        *(names.map(kind) for kind in (dict, collections.OrderedDict, collections.Counter)),
        names.map(lambda it: argparse.Namespace(**it)),
        names.map(lambda it: collections.defaultdict(int, it)),
        names.map(lambda it: with_attributes(torch.ones(1), **it)),
        st.builds(Point, inner, inner),
        st.builds(slice, inner),
    )


@settings(max_examples=400)
@given(
    st.recursive(
        st.sampled_from(ALLOWED) | st.sampled_from(ALLOWED + [value for value, _ in REFUSED]),
        containers,
        max_leaves=8,
    ),
    st.lists(
        st.sampled_from([fractions.Fraction, Tagged, Restored, Trainer, np.dtype, np.ndarray])
    ),
)
def test_refused_name_agrees_with_the_load(value, trusted):
    with safe_globals(trusted):
        assert refused_name(value) == refusal(archive(value))


def test_refused_name_leaves_what_cannot_be_pickled_to_the_save():
    local = collections.namedtuple("Local", "a")
    for value in (lambda: 1, local(1), random.SystemRandom(), (n for n in ())):
        assert refused_name([fractions.Fraction(1), value]) is None


class Counted(dict):
    calls = 0

    def __setstate__(self, state):
        Counted.calls += 1

    def __setitem__(self, key, value):
        Counted.calls += 1


class CountedTensor(torch.Tensor):
    __setstate__ = Counted.__setstate__


def test_a_save_runs_none_of_the_code_that_would_load_an_allowed_class(path):
    tensor = with_attributes(torch.ones(1).as_subclass(CountedTensor), a=1)
    value = Point(with_attributes(Counted(a=1), b=2), [tensor, fractions.Fraction(1)])
    with safe_globals([Counted, CountedTensor]):
        with pytest.warns(dcpfast.ResumeWarning, match="a fractions.Fraction"):
            dcpfast.save(path, nn.Identity(), state={"entry": value})
        assert Counted.calls == 0


def test_refused_name_copies_no_data():
    value = [np.ones(1 << 20)[::2], torch.ones(1 << 20), bytes(1 << 22), fractions.Fraction(1)]
    refused_name(value)
    tracemalloc.start()
    try:
        assert refused_name(value) == "fractions.Fraction"
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
