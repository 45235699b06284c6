"""The Python samples of the manual run as they stand."""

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
