"""Stored bytes that several ranks need are read by one, whatever boxes the ranks hold of them."""

import warnings

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError, CorruptCheckpoint, LossyCastWarning
from dcpfast._tensors import ring
from dcpfast.training.load import grids, links, passing, replicas
from support.checkpoints import assert_same, damage, random_bits
from support.kernel import moved_by
from support.ranks import run_ranks
from support.sharding import locals_of, sharded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def model_of(tensors, mesh, dims):
    """A tensor that lacks one of the dimensions is whole along that of the mesh."""
    model = nn.Module()
    for name, whole in tensors.items():
        own = [dim if dim is None or dim < whole.dim() else None for dim in dims]
        model.register_buffer(name, sharded(whole, mesh, own))
    return model


def blanks(tensors, dtype=None):
    return {name: torch.zeros_like(whole, dtype=dtype) for name, whole in tensors.items()}


def assert_holds(model, tensors, mesh, dims):
    expected = model_of(tensors, mesh, dims)
    assert_same(locals_of(model.state_dict()), locals_of(expected.state_dict()))


def save_as(path, tensors, dim):
    dcpfast.save(path, model_of(tensors, init_device_mesh("cpu", (4,)), [dim]))


@pytest.fixture
def small_messages(monkeypatch):
    monkeypatch.setattr(replicas, "LEAST_BYTES", 1)
    monkeypatch.setattr(ring, "SLOT_BYTES", 2048)
    monkeypatch.setattr(ring, "SMALL_BYTES", 100)
    monkeypatch.setattr(links, "_MESSAGE_BYTES", 512)
    monkeypatch.setattr(passing, "_BATCH_BYTES", 4096)


def test_each_byte_is_read_once_in_any_layout(path):
    tensors = {"a": random_bits((2048, 1024)), "b": random_bits((4, 512, 1024), seed=1)}
    size = sum(whole.nbytes for whole in tensors.values())
    layouts = [((4,), [1]), ((4,), [2]), ((2, 2), [None, 1]), ((2, 2), [0, 1]), ((4,), [None])]

    def job(rank):
        save_as(path, tensors, 0)
        for shape, dims in layouts:
            model = model_of(blanks(tensors), mesh := init_device_mesh("cpu", shape), dims)
            yield moved_by(lambda model=model: dcpfast.load(path, model))[0]
            assert_holds(model, tensors, mesh, dims)

    for layout, *read in zip(layouts, *run_ranks(4, lambda rank: [*job(rank)]), strict=True):
        assert size <= sum(read) < 1.2 * size, layout


@pytest.mark.parametrize("saved_dim", [None, 0, 1])
@pytest.mark.parametrize("longest_row", [2, 64])
def test_uneven_and_empty_shards_come_through_many_small_messages(
    path, saved_dim, longest_row, small_messages, monkeypatch
):
    monkeypatch.setattr(grids, "_LONGEST_ROW", longest_row)
    shapes = [(37, 29), (50, 2), (1, 700), (5, 7, 11), (0, 9), (33,), (), (64, 64)]
    dtypes = [torch.float32, torch.bfloat16, torch.uint8, torch.complex128]
    tensors = {f"t{n}": random_bits(shape, dtypes[n % 4], n) for n, shape in enumerate(shapes)}
    layouts = [((6,), [1]), ((6,), [2]), ((2, 3), [None, 1]), ((3, 2), [1, None]), ((2, 3), [0, 1])]

    def load(rank):
        for shape, dims in layouts:
            model = model_of(blanks(tensors), mesh := init_device_mesh("cpu", shape), dims)
            assert dcpfast.load(path, model).verified == "checkpoint"
            assert_holds(model, tensors, mesh, dims)

    run_ranks(4, lambda rank: save_as(path, tensors, saved_dim))
    run_ranks(6, load)


def test_columns_that_were_saved_as_they_are_held_are_not_passed(path, small_messages, monkeypatch):
    def job(rank):
        save_as(path, tensors := {"a": random_bits((64, 64))}, 1)
        model = model_of(blanks(tensors), mesh := init_device_mesh("cpu", (4,)), [1])
        dcpfast.load(path, model)
        assert_holds(model, tensors, mesh, [1])

    monkeypatch.delattr(passing.Passing, "run")
    run_ranks(4, job)


def test_columns_are_cast_with_one_warning_and_refused_out_of_range(path, small_messages):
    tensors = {name: torch.linspace(-9, 9, 6400).view(100, 64) for name in "ab"}

    def job(rank):
        mesh = init_device_mesh("cpu", (4,))
        save_as(path, tensors, 0)
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            dcpfast.load(path, model := model_of(blanks(tensors, torch.half), mesh, [1]))
        assert [warning.category for warning in found].count(LossyCastWarning) == 1
        assert_holds(model, {name: whole.half() for name, whole in tensors.items()}, mesh, [1])
        tensors["b"][70, 3] = 1e9
        save_as(path, tensors, 0)
        with pytest.raises(CheckpointError, match=r"'model\.b' .* out of range"):
            dcpfast.load(path, model)

    run_ranks(4, job)


def test_damage_that_one_rank_reads_is_an_error_on_all(path, small_messages):
    tensors = {name: random_bits((256, 64), seed=ord(name)) for name in "abc"}

    def load(rank):
        for shape, dims in [((4,), [1]), ((2, 2), [None, 1])]:
            model = model_of(blanks(tensors), init_device_mesh("cpu", shape), dims)
            # What the others make of the bytes that they are given must not hide the damage.
            model.register_buffer("c", model.b)
            with pytest.raises(CorruptCheckpoint, match=r"model\.a"):
                dcpfast.load(path, model)

    tensors["c"] = tensors["b"].clone()
    run_ranks(4, lambda rank: save_as(path, tensors, 0))
    damage(path, "model.a", chunk=3)
    run_ranks(4, load)


def test_tensors_that_overlap_on_one_rank_do_not_reach_the_others(path, small_messages):
    saved = nn.ParameterDict({name: torch.full([64], float(ord(name))) for name in "abcd"})

    def job(rank):
        model, memory = nn.Module(), torch.zeros(256)
        for number, name in enumerate(saved):
            start = number * (64 if rank else 32)
            model.register_buffer(name, memory[start : start + 64])
        dcpfast.load(path, model)
        if rank:
            assert_same(model.state_dict(), saved.state_dict())

    dcpfast.save(path, saved)
    run_ranks(3, job)
