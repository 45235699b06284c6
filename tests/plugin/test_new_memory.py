"""A load asks for huge pages where a tensor has none yet, and leaves other memory as it is."""

import mmap
import re
from pathlib import Path

import pytest
import torch
from support.checkpoints import load, save

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it has no huge pages"
)


def prefers_huge_pages(tensor):
    mappings = r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)"
    for start, end, flags in re.findall(
        mappings, Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(start, 16) <= tensor.data_ptr() < int(end, 16):
            return "hg" in flags.split()
    raise AssertionError("it is not mapped")


def test_only_new_memory_that_is_filled_whole_gets_huge_pages(path):
    def new(rows):
        pages = mmap.mmap(-1, rows << 13, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=torch.int64).view(rows, 1024)

    state = {"new": new(1024), "used": new(1024).fill_(7), "half": new(2048)[::2], "small": new(8)}
    saved = {key: torch.arange(own.numel()).view(own.shape) for key, own in state.items()}
    save(saved, path)
    load(state, path)
    assert all(torch.equal(state[key], saved[key]) for key in saved)
    assert [key for key, own in state.items() if prefers_huge_pages(own)] == ["new"]
