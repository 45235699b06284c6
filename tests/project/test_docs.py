"""The Python samples of the manual run as they stand."""

import inspect
import re

import dcpfast
import pytest
import torch
from support.manual import ROOT, run_samples, samples

# These need the frameworks or a server: tests/integrations and tests/stores run them.
ELSEWHERE = {ROOT / f"docs/{name}.md" for name in ("frameworks", "fine-tuning", "buckets")}
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - ELSEWHERE)]


class Loader:
    """Stands in for torchdata's loader, which this environment lacks."""

    def __iter__(self):
        return iter(torch.randn(10, 8, 4))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_turn(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(samples(page), loader=Loader())
    assert list(tmp_path.iterdir()), "the samples saved nothing"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [*PAGES, *ELSEWHERE, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (
                page,
                file,
                anchor,
            )


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


@pytest.mark.parametrize("name", ["save", "load", "Checkpointer", "export", "patch", "convert"])
def test_the_reference_has_each_argument_in_order(name):
    reference = (ROOT / "docs/reference.md").read_text()
    shown = re.search(rf"^{name}\((.*?)\)$", reference, re.MULTILINE | re.DOTALL)[1]
    arguments = inspect.signature(getattr(dcpfast, name)).parameters
    assert re.findall(r"(?:^|\s)(\w+)", shown) == list(arguments)
