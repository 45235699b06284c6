"""A device's digest of a tensor is the host's."""

import pytest
import torch
from dcpfast._tensors import digest
from support.checkpoints import random_bits
from support.devices import backend, held


def test_a_device_and_the_host_agree(device, monkeypatch):
    monkeypatch.setattr(digest.operators, "_BATCH_BYTES", 32 << 10)
    monkeypatch.setattr(digest.operators, "_SMALL_BYTES", 16 << 10)
    monkeypatch.setattr(digest.kernel, "_COPIED_BYTES", 32 << 10)
    dtypes = torch.uint8, torch.bfloat16, torch.float32, torch.cdouble, torch.float8_e4m3fn
    shapes = (), (0, 2), (3, 5), (64, 64), (333, 301)
    wholes = [random_bits(shape, dtype) for dtype in dtypes for shape in shapes]

    def with_views(tensors):
        matrices = [tensor for tensor in tensors if tensor.dim()]
        return tensors + [view for m in matrices for view in (m.t(), m.view(-1)[1:], m[:, 1:])]

    on_device = with_views([tensor.to(device) for tensor in wholes])
    assert digest.digests_of(on_device) == digest.digests_of(with_views(wholes))


def test_it_is_taken_with_no_wait_and_read_on_any_stream(device):
    tensor = torch.arange(999.0).to(device)
    # The first launch of each kernel waits for the device.
    digest.digests_of([tensor.clone().zero_()])
    with held(device):
        digests = digest.Digests([tensor])
        tensor.zero_()
    with backend(device).stream(backend(device).Stream(device)):
        assert digests.values() == digest.digests_of([torch.arange(999.0)])


@pytest.mark.one_order
def test_thousands_of_tensors_are_read_with_no_wait(device):
    whole = random_bits((3000, 5))
    on_device = [*whole.to(device)]
    digest.digests_of(on_device)
    with held(device):
        digests = digest.Digests(on_device)
    assert digests.values() == digest.digests_of([*whole])
