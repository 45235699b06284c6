"""The digest reads every byte, and depends on nothing else."""

import dcpfast
import pytest
import torch
from dcpfast._tensors.digest import digest_of, digests_of
from hypothesis import given, strategies
from support.checkpoints import random_bits
from support.subclasses import quantized


@given(strategies.integers(1, 20_000), strategies.integers(0, 3), strategies.data())
def test_any_byte_of_the_tensor_counts_and_none_beside_it(size, offset, data):
    memory = torch.zeros(size + 8, dtype=torch.uint8)
    inner = memory[offset:][:size]
    memory[:offset] = memory[offset + size :] = 1
    assert digests_of([inner]) == [0]
    inner[data.draw(strategies.integers(0, size - 1))] = 0x80
    assert digests_of([inner]) != [0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_changes_that_cancel_in_a_sum_show(dtype):
    weight = torch.randn(1024, 2048).to(dtype)
    swapped = weight.clone()
    swapped[5, [2, 6]] = swapped[5, [6, 2]]
    changed = [weight, swapped, -weight, weight.roll(1, 0), weight.flip(1)]
    assert len(set(digests_of(changed))) == len(changed)


def test_strides_and_the_size_of_pieces_do_not_count(small_ring):
    values = random_bits((301, 77), torch.int16)
    wide = torch.zeros(301, 99, dtype=torch.int16)
    wide[:, 3:80] = values
    assert len({*digests_of([values, values.t().contiguous().t(), wide[:, 3:80]])}) == 1
    numbers = torch.randn(9, dtype=torch.cfloat)
    assert digests_of([numbers.conj()]) == digests_of([numbers.conj().resolve_conj()])


def test_other_kinds_of_tensor_are_read_through_their_arrays():
    first, second = quantized(30, 20), quantized(30, 20)
    second.codes.copy_(first.codes), second.scales.copy_(first.scales)
    assert digest_of(first) == digest_of(second)
    second.scales.view(-1)[-1] += 1
    assert digest_of(first) != digest_of(second)
    eye = torch.eye(3)
    assert digest_of(eye.to_sparse()) != digest_of(eye.flip(0).to_sparse())


def test_memory_that_was_freed_is_not_read():
    (tensor := torch.ones(99)[9:]).untyped_storage().resize_(0)
    with pytest.raises(dcpfast.CheckpointError, match="freed"):
        digests_of([torch.ones(1), tensor])


def test_values_are_equal_whatever_their_order():
    assert digest_of({"a": {1, 2}, "b": [1.0]}) == digest_of({"b": [1.0], "a": {2, 1}})
    assert len({*map(digest_of, [1, 1.0, "1", [1], torch.tensor(1), torch.tensor([1])])}) == 6
