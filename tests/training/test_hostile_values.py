"""Pickles that name allowed things, in order to run code or to break them."""

import codecs
import collections
import copyreg
import io
import os
import pathlib
import pickle
import sys
import types
import zipfile
import zoneinfo

import numpy as np
import pytest
import torch
from dcpfast import CheckpointError
from support.pickles import Reduced, archive, described, loads, refusal, with_pickle
from test_values import RAN, Checked, Phase, Point, Trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta state|deprecated|Validating sparse):UserWarning"
)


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
    assert refusal(with_pickle(pickled)) == "test_values.Point"


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_with_an_index_outside_it_is_an_error(layout):
    rebuild, (_, parts) = (valid := torch.eye(2).to_sparse(layout=layout)).__reduce_ex__(2)
    parts = [part.clone() if torch.is_tensor(part) else part for part in parts]
    parts[layout is not torch.sparse_coo].fill_(99)
    with pytest.raises(CheckpointError, match="key 'key' holds a sparse tensor that is not valid"):
        loads(archive(Reduced(rebuild, (layout, tuple(parts)))))
    assert described(loads(archive(valid))) == described(valid)
