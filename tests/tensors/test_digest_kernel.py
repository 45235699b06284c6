"""The CUDA kernel is plain C++, so the host can run it. `tests/devices` runs it on a card."""

import ctypes
import subprocess

import pytest
import torch
from dcpfast._tensors import digest
from dcpfast._tensors.digest import kernel
from support.checkpoints import random_bits

ENTRY = """
extern "C" long long run(long long stretch, long long lane, long long table, long long count) {
    return dcpfast_digest(stretch, lane, table, count);
}
"""


@pytest.fixture
def on_the_host(tmp_path, monkeypatch):
    command = ["c++", "-shared", "-fPIC", "-O1", "-o", tmp_path / "kernel.so", "-x", "c++", "-"]
    subprocess.run(command, input=kernel.SOURCE + ENTRY, text=True, check=True)
    run = ctypes.CDLL(tmp_path / "kernel.so").run
    run.restype, run.argtypes = ctypes.c_longlong, [ctypes.c_longlong] * 4

    def launch(stretches, lanes, table, count):
        rows = stretches.flatten().tolist()
        return torch.tensor([[run(n, lane, table, count) for lane in lanes.tolist()] for n in rows])

    monkeypatch.setattr(kernel, "_kernel", lambda: launch)


def test_it_agrees_with_the_core(on_the_host, monkeypatch):
    monkeypatch.setattr(kernel, "_COPIED_BYTES", 1000)
    data = random_bits((400_000,), torch.uint8)
    lengths = 1, 3, 4, 8191, 8192, 8193, 128 << 10, (128 << 10) + 1, 399_990
    arrays = [data[start:][:length] for start in (0, 1, 2, 4) for length in lengths]
    arrays += [data.view(800, 500).t(), data.view(torch.cfloat)[:99].conj(), data[::2], data[5]]
    found = dict(kernel.KernelSums(data.device, dict(enumerate(arrays))).finished())
    assert [found[n] % digest.MODULUS for n in range(len(arrays))] == digest.digests_of(arrays)


def test_torch_finds_its_entry():
    assert kernel._kernel().kernel_name == "dcpfast_digest"
