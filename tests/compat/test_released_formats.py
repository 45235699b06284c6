"""Checkpoints that a release wrote. They are never regenerated, and must load for ever."""

from pathlib import Path

import pytest
from exchange import whole_state
from support.checkpoints import READERS, assert_same, load, loaded_like

FORMAT_1 = Path(__file__).parent.parent / "corpus" / "dcpfast-format-1"


@READERS
def test_format_1(reader):
    assert_same(loaded_like(whole_state(), FORMAT_1 / "collective", reader), whole_state())


@pytest.mark.parametrize("name", ["collective", "rank-local"])
def test_format_1_is_verified_through_its_index(name):
    assert_same(loaded_like(whole_state(), FORMAT_1 / name), whole_state())
    assert load(whole_state(), FORMAT_1 / name).stats.verified == "checkpoint"
