"""A program that was written against a release keeps working: the interface only grows."""

import json
from pathlib import Path

import interface
import pytest

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module")
def present():
    return interface.describe()


@pytest.mark.parametrize("section", ["members", "bases", "flags", "reports"])
def test_nothing_has_gone(present, section):
    gone = {
        name: set(released) - set(present[section].get(name, ()))
        for name, released in RELEASED[section].items()
    }
    assert not {name: lost for name, lost in gone.items() if lost}


def test_every_released_call_means_the_same(present):
    for name, released in RELEASED["signatures"].items():
        now = present["signatures"][name]
        by_position = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert now[: len(by_position)] == by_position, name
        assert all(parameter in now for parameter in released), name
        added = [parameter for parameter in now if parameter not in released]
        assert all(default or kind in VARIADIC for _, kind, *default in added), name
