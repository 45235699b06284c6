"""Ordinary values load with the default options, and nothing that could run code does."""

import argparse
import array
import codecs
import collections
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import io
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
import zipfile
import zoneinfo

import dcpfast
import numpy as np
import pytest
import torch
import torch.distributed as dist
from dcpfast import CheckpointError, NotSupported
from dcpfast._io.unpickling import refused_name, unpickled
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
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


class Reduced:
    """Is pickled as the reduction that it is given."""

    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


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


def archive(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


def with_pickle(pickled, like=None):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive(like))) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))
    return stream.getvalue()


def loads(record):
    return unpickled(record, True, "here", "key")


def refusal(record):
    try:
        loads(record)
    except NotSupported as error:
        return re.search(r"holds an? (\S+), which could run code", str(error))[1]
    return None


def described(value):
    """Equal for values that are equal and of the same types throughout."""
    if isinstance(value, torch.Tensor):
        content = None if value.is_meta else repr(value.detach())
        return type(value), value.shape, value.dtype, value.layout, content, described(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), described(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, np.dtype):
        return value, repr(value), value.metadata
    if isinstance(value, dict):
        items = [(described(key), described(inner)) for key, inner in value.items()]
        return type(value), getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple):
        return type(value), [*map(described, value)], getattr(value, "__dict__", None)
    return type(value), value, None if isinstance(value, int | set | frozenset) else repr(value)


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
from dcpfast._io.unpickling import refused_name, unpickled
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


def test_refused_name_copies_no_data():
    value = [np.ones(1 << 20)[::2], torch.ones(1 << 20), bytes(1 << 22), fractions.Fraction(1)]
    refused_name(value)
    tracemalloc.start()
    try:
        assert refused_name(value) == "fractions.Fraction"
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def traps(marker):
    """Each would make the marker, or change something shared, under an unpickler that obeyed."""
    rebuild, touch = torch._tensor._rebuild_from_type_v2, pathlib.Path.touch
    method = Reduced(getattr, (marker, "touch"))
    yield Reduced(os.mkdir, (str(marker),))
    yield Reduced(touch, (marker,))
    yield Reduced(rebuild, (method, torch.Tensor, (), {}))
    yield Reduced(rebuild, (Reduced(getattr, (type(marker), "touch")), torch.Tensor, (marker,), {}))
    yield Reduced(collections.defaultdict, (method,), None, None, iter([(1, 2)]))
    yield Reduced(rebuild, (Phase, Phase, ("warm",), {"marked": 1}))
    yield Reduced(rebuild, (Phase, torch.Tensor, ("warm",), {"marked": 1}))
    yield Reduced(Phase, ("warm",), {"marked": 1})
    yield Reduced(getattr, (Trainer, "Mode"), (None, {"marked": 1}))
    yield Reduced(Phase, ("unknown",))
    yield Reduced(Checked, (1, 2))
    yield Reduced(copyreg._reconstructor, (Checked, Checked, (1, 2)))
    to = types.SimpleNamespace(to=Checked)
    yield Reduced(torch._utils._rebuild_device_tensor_from_cpu_tensor, (to, 1, "cpu", False))


def test_pickles_that_would_run_code_are_refused(tmp_path):
    for number, trap in enumerate(traps(tmp_path / "marker")):
        record = archive([pathlib.Path("allowed"), trap])
        RAN.clear()
        with pytest.raises(CheckpointError, match="key 'key' holds"):
            loads(record)
        assert not RAN and not (tmp_path / "marker").exists(), number
        assert not hasattr(Phase.WARM, "marked") and not hasattr(Trainer.Mode, "marked"), number


@pytest.mark.parametrize(
    "named", [b"collections\nCounter", b"argparse\nNamespace", b"torch._utils\n_rebuild_tensor_v2"]
)
def test_a_class_or_a_function_is_never_given_state(named):
    state = pickle.dumps((None, {"marked": 1}), 2)[2:-1]
    assert refusal(with_pickle(b"\x80\x02c" + named + b"\n" + state + b"b."))
    module, name = named.decode().split()
    assert not hasattr(getattr(sys.modules[module], name), "marked")


def test_no_module_is_imported_or_asked_for_a_name(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("import enum\nMode = enum.Enum('Mode', 'A')")
    monkeypatch.syspath_prepend(tmp_path)
    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for module in ("unimported", "lazy"):
        pickled = b"\x80\x02c%b\nMode\nK\x01\x85R." % module.encode()
        assert refusal(with_pickle(pickled)) == f"{module}.Mode"
    assert "unimported" not in sys.modules and "Mode" not in asked
    assert refusal(with_pickle(b"(iunimported\nMode\n.")) == "object"


def test_a_torchscript_archive_is_not_loaded():
    stream = io.BytesIO(archive(None))
    with zipfile.ZipFile(stream, "a") as zipped:
        zipped.writestr("archive/constants.pkl", pickle.dumps((), 2))
    # torch.load would take it for a program, and fail to run it.
    assert loads(stream.getvalue()) is None


def dtype_with(code, subarray=None, names=None, fields=None, size=-1, flags=0):
    state = 3, "|", subarray, names, fields, size, 1, flags
    return Reduced(np.dtype, (code, False, True), state)


def array_with(dtype, shape, data):
    reconstruct, args, _ = np.empty(0).__reduce__()
    return Reduced(reconstruct, args, (1, shape, dtype, False, data))


MALFORMED = {
    "object flag": dtype_with("i8", flags=63),
    "object code": dtype_with("O8"),
    "object field": dtype_with("V8", names=("a",), fields={"a": ("O", 0)}, size=8),
    "field outside": dtype_with("V1", names=("a",), fields={"a": (np.dtype("f8"), 99)}, size=1),
    "subarray outside": dtype_with("V1", subarray=(np.dtype("f8"), (99,)), size=1),
    "dtype with no state": Reduced(np.dtype, ("O",)),
    "short array": array_with(np.dtype("f8"), (9,), b"a"),
    "short scalar": Reduced(np.float64().__reduce__()[0], (np.dtype("f8"), b"a")),
    "array of pointers": Reduced(np.ndarray, ((1,), "O", bytes(8))),
    "endless set": Reduced(set, (range(10**18),)),
    "endless size": Reduced(torch.Size, (range(10**18),)),
    "huge bytes": Reduced(bytes, (10**18,)),
    "other codec": Reduced(codecs.encode, ("a", "punycode")),
    "zone outside": Reduced(zoneinfo.ZoneInfo._unpickle, ("../zone", 1)),
    "legacy sparse": Reduced(torch.sparse.FloatTensor, ()),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_an_allowed_name_takes_only_what_pickle_would_give_it(case):
    assert refusal(archive(MALFORMED[case]))


def test_a_named_tuple_whose_fields_have_changed_is_refused():
    pickled = pickle.dumps(Point(1, 2), 2).replace(b"K\x02\x86", b"\x85")
    assert refusal(with_pickle(pickled)) == f"{__name__}.Point"


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_with_an_index_outside_it_is_an_error(layout):
    rebuild, (_, parts) = (valid := torch.eye(2).to_sparse(layout=layout)).__reduce_ex__(2)
    parts = [part.clone() if torch.is_tensor(part) else part for part in parts]
    parts[layout is not torch.sparse_coo].fill_(99)
    with pytest.raises(CheckpointError, match="key 'key' holds a sparse tensor that is not valid"):
        loads(archive(Reduced(rebuild, (layout, tuple(parts)))))
    assert described(loads(archive(valid))) == described(valid)
