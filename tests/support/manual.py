"""Finds and runs the Python samples of the manual."""

import re
from pathlib import Path

import torch

from .ranks import run_ranks

ROOT = Path(__file__).parents[2]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_samples(found, **given):
    """In turn, with the names that a sample takes for granted."""

    def run(rank):
        model = torch.nn.Linear(4, 2)
        names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())} | given
        for sample in found:
            exec(sample, names)

    run_ranks(1, run)
