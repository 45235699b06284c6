"""Every kind of tensor and value, on one process, against stock torch in both directions."""

import io
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint, FastReader, FastWriter, LossyCastWarning
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import (
    PAIRS,
    WRITERS,
    assert_same,
    blank,
    damage,
    fails_with,
    load,
    loaded_like,
    open_record,
    random_bits,
    save,
)
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan


def saveable(dtype):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.save(torch.empty(1, dtype=dtype), io.BytesIO())
    except Exception:
        return False
    return True


ALL_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in ALL_DTYPES if "qint" not in str(dtype) and saveable(dtype)]
COMMON = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint8, torch.complex128]


class NoDedup(dcp.DefaultSavePlanner):
    """torch's deduplication cannot size the `bits` dtypes, and neither can its writer."""

    def create_global_plan(self, all_plans):
        return create_default_global_save_plan(all_plans)


@PAIRS
def test_every_dtype(path, writer, reader):
    dtypes = [dtype for dtype in DTYPES if writer is FastWriter or "bits" not in str(dtype)]
    state = {str(dtype): random_bits((3, 5), dtype) for dtype in dtypes}
    save(state, path, writer, NoDedup())
    assert_same(loaded_like(state, path, reader), state)


@pytest.mark.parametrize("shape", [(3, 5), (35, 43)])
def test_every_dtype_through_the_ring(path, shape):
    state = {str(dtype): random_bits(shape, dtype).t() for dtype in DTYPES}
    save(state, path, planner=NoDedup())
    found = {key: random_bits(shape, tensor.dtype, 1).t() for key, tensor in state.items()}
    load(found, path)
    assert_same(found, state)


@st.composite
def views(draw, shape, dtype, seed):
    """A tensor of this shape, cut with steps and offsets from a larger one, dimensions permuted."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [(draw(st.integers(0, 2)), draw(st.sampled_from([1, 1, 2]))) for _ in shape]
    outer = [start + size * step for size, (start, step) in zip(shape, cuts, strict=True)]
    whole = random_bits([outer[dim] for dim in order], dtype, seed)
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(start, None, step) for start, step in cuts)]


@PAIRS
@settings(max_examples=60)
@given(
    data=st.data(), shape=st.lists(st.integers(0, 12), max_size=4), dtype=st.sampled_from(COMMON)
)
def test_any_strides_into_any_strides(small_ring, writer, reader, data, shape, dtype):
    source, target = data.draw(views(shape, dtype, 0)), data.draw(views(shape, dtype, 1))
    around = target if target._base is None else target._base
    expected = around.clone()
    expected.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
    with tempfile.TemporaryDirectory() as folder:
        save({"t": source}, Path(folder), writer, sync_files=False)
        load({"t": target}, Path(folder), reader)
    assert_same(around, expected)


@PAIRS
@pytest.mark.parametrize("rows", [6, 700], ids=["small", "large"])
def test_lazy_and_strided_views(path, writer, reader, rows):
    numbers = torch.randn(rows, 400, dtype=torch.complex64)
    state = {
        "conjugate": numbers.conj(),
        "negative": torch._neg_view(numbers.real.contiguous()),
        "both": torch._neg_view(numbers.conj()),
        "negative_integers": torch._neg_view(torch.arange(5)),
        "transposed": numbers.t(),
        "expanded": numbers[0].expand(rows, 400),
        "windows": numbers.flatten()[:24].as_strided((4, 6), (2, 3)),
        "channels_last": torch.randn(rows, 5, 9, 9).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(3)),
    }
    save(state, path, writer)
    assert_same(loaded_like(state, path, reader), state)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((700, 333), (1, 0)), ((3, 90_001), (1, 0)), ((40, 1, 50, 70), (3, 1, 0, 2))],
)
def test_large_permuted_tensors_both_ways(path, shape, order):
    whole = random_bits(shape).permute(order)
    save({"permuted": whole, "plain": whole.contiguous()}, path)
    found = {"permuted": torch.zeros(whole.shape), "plain": torch.zeros(shape).permute(order)}
    load(found, path)
    assert_same(found, {"permuted": whole, "plain": whole})


def test_into_a_conjugate_view(path):
    state = {"t": torch.randn(4, dtype=torch.complex64)}
    save(state, path)
    found = {"t": torch.zeros(4, dtype=torch.complex64).conj()}
    load(found, path)
    assert_same(found, state)


@PAIRS
def test_scalars_empties_and_values(path, writer, reader):
    state = {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(3, 0),
        "größe/层\n": {"step": 7, "none": None, "betas": (0.9, 0.95), "blob": b"x" * 700_000},
    }
    save(state, path, writer)
    assert_same(loaded_like(state, path, reader), state)


@PAIRS
def test_an_empty_state(path, writer, reader):
    save({}, path, writer)
    assert reader(path).read_metadata().state_dict_metadata == {}


@WRITERS
@pytest.mark.parametrize("direct_io", [True, False])
def test_large_tensors_at_any_address(path, writer, direct_io):
    flat = random_bits((9_000_001,), torch.uint8)
    state = {"whole": flat, "shifted": flat[1:5_000_000], "block": flat[64 : 64 + (256 << 10)]}
    save(state, path, writer, **({"direct_io": direct_io} if writer is FastWriter else {}))
    found = blank(state) | {"shifted": torch.zeros(5_000_002, dtype=torch.uint8)[3:]}
    load(found, path, direct_io=direct_io)
    assert_same(found, state)


def test_records_are_zips_that_python_verifies(path):
    save({"large": random_bits((300_001,)), "small": torch.ones(2), "empty": torch.ones(0)}, path)
    for key, size in [("large", 1_200_004), ("small", 8), ("empty", 0)]:
        record = open_record(path, key)
        assert record.testzip() is None
        assert record.getinfo("archive/data/0").file_size == size


def test_over_4_gib(path):
    # An expanded view costs no memory.
    row = random_bits((1 << 20,), torch.uint8)
    save(
        {"big": row.expand(4097, -1), "after": torch.arange(3)},
        path,
        thread_count=1,
        sync_files=False,
    )
    try:
        for reader in (FastReader, dcp.FileSystemReader):
            found = {
                "big": torch.empty(4097, 1 << 20, dtype=torch.uint8),
                "after": torch.arange(3) * 0,
            }
            load(found, path, reader)
            assert all(torch.equal(found["big"][n], row) for n in (0, 2048, 4095, 4096))
            assert found["after"].tolist() == [0, 1, 2]
            del found
    finally:
        for file in path.iterdir():
            file.unlink()


class Tagged(torch.Tensor):
    """A subclass whose copy_ shows whether it was given the subclass."""

    def copy_(self, source, non_blocking=False):
        Tagged.copied_from = type(source)
        return super().copy_(source)


@PAIRS
def test_subclasses_go_through_torch(path, writer, reader):
    values = torch.randn(2000)
    save({"t": values.as_subclass(Tagged)}, path, writer)
    with torch.serialization.safe_globals([Tagged]):
        found = {"t": torch.zeros(2000).as_subclass(Tagged)}
        load(found, path, reader)
        assert Tagged.copied_from is Tagged
        assert_same(found["t"].as_subclass(torch.Tensor), values)
        assert_same(loaded_like({"t": values}, path, reader), {"t": values})


@WRITERS
def test_subclass_records_are_verified_and_not_trusted(path, writer):
    save({"t": torch.randn(2000).as_subclass(Tagged)}, path, writer)
    with fails_with(CheckpointError, "safe_globals"):
        load({"t": torch.zeros(2000)}, path)
    damage(path, "t")
    with torch.serialization.safe_globals([Tagged]), fails_with(CorruptCheckpoint):
        load({"t": torch.zeros(2000)}, path)


def test_a_plain_tensor_into_a_subclass(path, small_ring):
    values = torch.randn(100, 50)
    save({"t": values}, path)
    found = {"t": torch.zeros(100, 50).as_subclass(Tagged)}
    load(found, path)
    assert_same(found["t"].as_subclass(torch.Tensor), values)


@WRITERS
@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
def test_quantized_tensors_keep_their_scale(path, writer):
    def quantized(values, scale):
        return torch.quantize_per_tensor(values, scale, 0, torch.qint8)

    state = {"q": quantized(torch.randn(4, 5), 0.1)}
    save(state, path, writer)
    found = {"q": quantized(torch.zeros(4, 5), 1.0)}
    load(found, path)
    assert_same(found["q"].dequantize(), state["q"].dequantize())


CASTS = [
    (torch.float32, torch.bfloat16, True),
    (torch.bfloat16, torch.float16, True),
    (torch.float16, torch.bfloat16, True),
    (torch.int32, torch.float32, True),
    (torch.int8, torch.uint8, True),
    (torch.float32, torch.int64, True),
    (torch.uint8, torch.bool, True),
    (torch.float8_e5m2, torch.float8_e4m3fn, True),
    (torch.bfloat16, torch.float32, False),
    (torch.float8_e4m3fn, torch.bfloat16, False),
    (torch.int16, torch.float32, False),
    (torch.uint8, torch.bfloat16, False),
    (torch.uint8, torch.int16, False),
    (torch.bool, torch.float16, False),
    (torch.float32, torch.complex64, False),
]


@WRITERS
@pytest.mark.parametrize(("saved", "wanted", "lossy"), CASTS, ids=str)
def test_casts_as_stock_does(path, small_ring, writer, saved, wanted, lossy):
    save({"t": (torch.rand(70, 90) * 100).to(saved)}, path, writer, sync_files=False)
    template = {"t": torch.zeros(70, 90, dtype=wanted)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = loaded_like(template, path)
    assert_same(found, loaded_like(template, path, dcp.FileSystemReader))
    messages = [str(w.message) for w in caught if w.category is LossyCastWarning]
    assert len(messages) == lossy
    assert all("'t'" in message for message in messages)


@WRITERS
@pytest.mark.parametrize(
    ("saved", "wanted", "fits", "overflows"),
    [
        (torch.float32, torch.float16, [-torch.inf, 65519.0], -65520.0),
        (torch.bfloat16, torch.float16, [torch.inf, 65280.0], 65536.0),
        (torch.float64, torch.float32, [3.4e38], 3.5e38),
        (torch.int64, torch.int32, [-(2**31), 2**31 - 1], 2**31),
        (torch.int8, torch.uint8, [0, 127], -1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::dcpfast.LossyCastWarning")
def test_a_cast_that_overflows_is_an_error(path, writer, saved, wanted, fits, overflows):
    state = {
        "fits": torch.tensor(fits, dtype=saved),
        "t": torch.tensor([*fits, overflows], dtype=saved),
    }
    save(state, path, writer, sync_files=False)
    narrow = {"fits": state["fits"].to(wanted)}
    assert_same(loaded_like(narrow, path), narrow)
    with fails_with(CheckpointError, "'t' .* out of range"):
        loaded_like({"t": state["t"].to(wanted)}, path)
    assert_same(loaded_like(state, path), state)


@WRITERS
def test_keys_that_share_memory_get_the_last_value_whole(path, writer):
    state = {name: random_bits((3_000_000,), seed=seed) for seed, name in enumerate("abc")}
    save(state, path, writer)
    tied = torch.zeros(3_000_000)
    load(dict.fromkeys(state, tied), path)
    assert_same(tied, state["c"])


def test_a_destination_that_overlaps_itself_is_refused(path):
    save({"t": torch.randn(3, 4)}, path)
    with fails_with(RuntimeError, "single memory location"):
        load({"t": torch.zeros(4).expand(3, 4)}, path)


def test_a_tensor_without_memory_is_refused(path):
    freed = torch.ones(1000)
    save({"t": freed}, path)
    freed.untyped_storage().resize_(0)
    with fails_with(CheckpointError, "'t'.*freed"):
        save({"t": freed}, path)
    with fails_with(CheckpointError, "'t'.*freed"):
        load({"t": freed}, path)
    with fails_with(CheckpointError, "'t'.*meta device"):
        save({"t": torch.empty(3, device="meta")}, path)


def test_storage_stays_resizable_as_fsdp_needs(path):
    tensor = torch.ones(100_000)
    save({"t": tensor}, path)
    load({"t": tensor}, path)
    tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().nbytes() == 0


def test_autograd_notices_a_load(path):
    weight = torch.nn.Parameter(torch.ones(3))
    save({"w": weight}, path)
    loss = (weight * weight).sum()
    load({"w": weight}, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_inference_mode_and_another_default_device(path):
    state = {"plain": torch.randn(4, 3), "turned": torch.randn(3, 4).t()}
    with torch.inference_mode():
        found = {"plain": torch.zeros(3, 4).t(), "turned": torch.zeros(4, 3)}
        with torch.device("meta"):
            save(state, path)
            load(found, path)
    assert_same(found, state)


def test_the_last_key_wins_also_after_one_that_is_cast(path):
    save({"a": torch.ones(3).bfloat16(), "b": torch.full((3,), 1.001)}, path)
    tied = torch.zeros(3)
    load({"a": tied, "b": tied}, path)
    assert_same(tied, torch.full((3,), 1.001))


def test_a_tensor_that_only_stands_for_zeros_is_refused(path):
    with fails_with(RuntimeError):
        save({"t": torch._efficientzerotensor(100_000)}, path)
