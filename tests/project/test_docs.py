"""The Python samples of the manual run as they stand."""

import re

import pytest
from support.manual import ROOT, run_samples, samples

# These need the frameworks or a server: tests/integrations and tests/stores run them.
ELSEWHERE = {ROOT / f"docs/{name}.md" for name in ("frameworks", "fine-tuning", "buckets")}
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - ELSEWHERE)]


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_turn(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(samples(page))
    assert list(tmp_path.iterdir()), "the samples saved nothing"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [*PAGES, *ELSEWHERE]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (
                page,
                file,
                anchor,
            )
