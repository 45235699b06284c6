"""The Python samples of the manual run as they stand."""

import re
from pathlib import Path

import pytest
import torch
from support.ranks import run_ranks

ROOT = Path(__file__).parent.parent
# The samples of frameworks.md need the frameworks: tests/integrations runs them.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/frameworks.md"})]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def what_the_reader_has():
    """The names that a sample takes for granted."""
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_turn(page, tmp_path, monkeypatch):
    def run(rank):
        names = what_the_reader_has()
        for sample in samples(page):
            exec(compile(sample, page.name, "exec"), names)

    monkeypatch.chdir(tmp_path)
    run_ranks(1, run)
    assert list(tmp_path.iterdir()), "the samples saved nothing"
