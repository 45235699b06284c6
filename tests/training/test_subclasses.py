"""Tensor subclasses keep their class and their bits. The real ones are in tests/integrations."""

import copy

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint, FastReader, FastWriter, NotSupported
from support import checkpoints
from support.checkpoints import PAIRS, WRITERS, assert_same, fails_with, flip_bit, record_of
from support.ranks import run_ranks
from support.subclasses import LowBitMomentum, Quantized, assert_same_bits, opened, quantized
from support.training import mesh, started, train, weights
from support.warned import warns_only
from torch import nn
from torch.distributed.tensor import DTensor, Shard


def holder(seed, **options):
    model = nn.Linear(8, 12)
    model.weight = nn.Parameter(quantized(12, 8, seed=seed, **options), requires_grad=False)
    return model


def rows_of(whole):
    """This rank's rows of a `Quantized`, as a DTensor."""
    count = len(whole) // dist.get_world_size()
    local = whole.narrow(0, dist.get_rank() * count, count)
    local = Quantized(local.codes.clone(), local.scales.clone())
    return DTensor.from_local(local, mesh(dist.get_world_size()), [Shard(0)])


@pytest.mark.parametrize("by_row", [True, False])
def test_a_weight_is_loaded_in_place(path, by_row):
    saved, model = holder(0, by_row=by_row), holder(1, by_row=by_row)
    weight, codes = model.weight, model.weight.codes
    with warns_only():
        dcpfast.save(path, saved)
        assert dcpfast.load(path, model).verified == "checkpoint"
    assert model.weight is weight and weight.codes is codes
    assert_same_bits(model.state_dict(), saved.state_dict())


def test_each_chunk_is_one_archive_that_torch_loads(path):
    saved = quantized(12, 8)
    saved.codes = saved.codes.t().contiguous().t()
    checkpoints.save({"w": saved}, path)
    assert checkpoints.open_record(path, "w").testzip() is None
    file, offset, length = record_of(path, "w")
    (path / "cut").write_bytes(file.read_bytes()[offset : offset + length])
    found = torch.load(path / "cut", weights_only=True)
    assert_same_bits(found, saved)
    assert found.codes.stride() == saved.codes.stride()


@PAIRS
def test_a_plain_tensor_takes_a_subclasss_values(path, writer, reader):
    checkpoints.save({"w": (saved := quantized(12, 8))}, path, writer)
    checkpoints.load(state := {"w": torch.empty(12, 8)}, path, reader)
    assert_same(state["w"], saved.values())


@WRITERS
def test_dcp_loads_a_subclass_bit_for_bit(path, writer, small_ring):
    checkpoints.save(saved := {"w": quantized(300, 70), "empty": quantized(3, 5)[:0]}, path, writer)
    checkpoints.load(state := {"w": quantized(300, 70, seed=1), "empty": quantized(3, 5)[:0]}, path)
    assert_same_bits(state, saved)


def test_quantizing_plain_weights_warns(path):
    dcpfast.save(path, plain := nn.Linear(8, 12))
    with warns_only("'model.weight' went from float32 to this Quantized"):
        dcpfast.load(path, model := holder(1))
    assert_same_bits(model.weight, Quantized.of(plain.weight))


def test_an_async_save_takes_the_bits_that_it_was_given(path):
    live = quantized(12, 8)
    expected = opened(live)
    done = dcp.async_save({"w": live}, storage_writer=FastWriter(path))
    live.codes.zero_()
    done.result()
    checkpoints.load({"w": live}, path)
    assert_same(opened(live), expected)


@WRITERS
def test_no_flipped_bit_gives_other_values(path, writer):
    checkpoints.save({"w": (saved := quantized(12, 8))}, path, writer)
    file, offset, length = record_of(path, "w")
    detected = 0
    for position in range(offset, offset + length, 7):
        flip_bit(file, position)
        try:
            checkpoints.load(state := {"w": quantized(12, 8, seed=1)}, path)
            assert_same_bits(state["w"], saved)
        except dcp.CheckpointException as error:
            assert isinstance(error.failures[0][0], CheckpointError), position
            detected += 1
        flip_bit(file, position)
    assert detected >= (len(range(0, length, 7)) if writer is FastWriter else 20)


def test_a_pickle_that_no_checksum_covers_may_be_anything(path):
    torch.serialization.set_crc32_options(False)
    try:
        checkpoints.save({"w": quantized(12, 8)}, path, dcp.FileSystemWriter)
    finally:
        torch.serialization.set_crc32_options(True)
    file = record_of(path, "w")[0]
    start = file.read_bytes().index(b"\x80\x02ctorch")
    length, refused = checkpoints.open_record(path, "w").filelist[0].file_size, 0
    for position in range(start, start + length):
        flip_bit(file, position, position % 8)
        try:
            checkpoints.load({"w": quantized(12, 8, seed=1)}, path)
        except dcp.CheckpointException as error:
            # A panic in the core is no `Exception`.
            assert isinstance(error.failures[0][0], Exception), position
            refused += 1
        flip_bit(file, position, position % 8)
    assert refused > length / 2


def test_records_that_changed_places_are_damage(path):
    checkpoints.save({"a": quantized(12, 8), "b": quantized(12, 8, seed=1)}, path, thread_count=1)
    (file, first, length), (other, second, _) = record_of(path, "a"), record_of(path, "b")
    record = other.read_bytes()[second : second + length]
    with open(file, "r+b") as stream:
        stream.seek(first)
        stream.write(record)
    with fails_with(CorruptCheckpoint):
        checkpoints.load({"a": quantized(12, 8)}, path)
    assert not dcpfast.verify(path)["ok"]


def test_entries_keep_their_class(path):
    state = {"kept": quantized(4, 3), "nested": {"list": [quantized(2, 3, seed=1)]}}
    dcpfast.save(path, nn.Identity(), state=state, per_rank={"own": quantized(5, 2)})
    live = quantized(4, 3, seed=2)
    found, own = {"kept": live, "nested": None}, {"own": torch.zeros(5, 2)}
    dcpfast.load(path, nn.Identity(), state=found, per_rank=own)
    assert found["kept"] is live
    assert_same_bits([found, own], [state, {"own": quantized(5, 2)}])


def test_a_torch_save_file_keeps_the_class(tmp_path):
    model, optimizer = started("plain", LowBitMomentum, steps=2)
    state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "q": quantized(4, 3)}
    torch.save(state, tmp_path / "run.pt")
    resumed, found = started("plain", LowBitMomentum, seed=1), {"q": quantized(4, 3, seed=1)}
    dcpfast.load(tmp_path / "run.pt", *resumed, state=found)
    assert_same_bits([resumed[1].state_dict(), found["q"]], [state["optim"], state["q"]])


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"])
def test_low_bit_optimizer_state_resumes_exactly(path, kind):
    def job(rank):
        run = started(kind, LowBitMomentum, steps=2, outputs=2)
        with warns_only():
            dcpfast.save(path, *run)
            dcpfast.load(path, *(resumed := started(kind, LowBitMomentum, seed=1, outputs=2)))
        for model, optimizer in (run, resumed):
            train(model, optimizer, range(2, 4))
        assert_same_bits(resumed[1].state_dict()["state"], run[1].state_dict()["state"])
        assert_same(weights(resumed[0]), weights(run[0]))

    run_ranks(2, job)


def test_flat_low_bit_state_is_refused_by_name_at_another_world_size(path):
    run_ranks(2, lambda rank: dcpfast.save(path, *started("fsdp1", LowBitMomentum, steps=1)))
    with pytest.raises(CheckpointError, match=r"optim\.state\.first\.weight .* cannot be reshard"):
        dcpfast.load(path, *started("plain", LowBitMomentum))


@pytest.mark.parametrize(("saving", "loading"), [(2, 3), (3, 1), (1, 2)])
def test_a_class_that_can_be_sliced_is_resharded(path, saving, loading):
    whole = quantized(12, 8)

    def load(rank):
        state = {"live": rows_of(quantized(12, 8, seed=1)), "new": rows_of(whole).float() * 0}
        with warns_only():
            dcpfast.load(path, nn.Identity(), state=state)
        assert_same_bits(state, {"live": rows_of(whole), "new": rows_of(whole)})
        dcp.load(
            state := {"live": rows_of(quantized(12, 8, seed=1))}, storage_reader=FastReader(path)
        )
        assert_same_bits(state["live"], rows_of(whole))

    def save(rank):
        dcpfast.save(path, nn.Identity(), state={"live": rows_of(whole), "new": rows_of(whole)})

    run_ranks(saving, save)
    run_ranks(loading, load)


def test_shards_with_scales_of_their_own_cannot_be_joined(path):
    def save(rank):
        local = quantized(6, 8, seed=rank, by_row=False)
        checkpoints.save({"weight": DTensor.from_local(local, mesh(2), [Shard(0)])}, path)

    run_ranks(2, save)
    model = holder(1, by_row=False)
    before = copy.deepcopy(opened(model.weight))
    with pytest.raises(NotSupported, match="'weight' is a Quantized, and cannot be resharded"):
        dcpfast.load(path, model, strict=False)
    assert_same(opened(model.weight), before)


class Unlisted(Quantized):
    @staticmethod
    def __tensor_unflatten__(inner, dtype, size, strides):
        return Unlisted(inner["codes"], inner["scales"], dtype)


def test_a_class_that_nobody_allowed_warns_at_the_save_and_is_refused(path):
    saved = Unlisted.of(torch.randn(4, 3))
    with warns_only("'q' was saved, but holds a test_subclasses.Unlisted.*add_safe_globals"):
        dcpfast.save(path, nn.Identity(), state={"q": saved})
    with pytest.raises(NotSupported, match=r"key 'q'.*test_subclasses\.Unlisted"):
        dcpfast.load(path, nn.Identity(), state={"q": None})
    dcpfast.load(path, nn.Identity(), state=(state := {"q": None}), weights_only=False)
    assert_same_bits(state["q"], saved)
