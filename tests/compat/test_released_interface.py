"""A program that follows the last release's manual keeps working, or the changelog has a step."""

import importlib
import json
from pathlib import Path

import interface
import pytest

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# Each has an upgrade step in CHANGELOG.md.
NEW_DEFAULTS = {("Checkpointer().resume", "exact"), ("load", "rng")}
# A saved state that held DCP's `Metadata` has these in its pickle.
PICKLED_NAMES = {
    "dcpfast._inert": ["inert_class"],
    "dcpfast._lazy": ["Columns", "LazyTensor", "StorageTable"],
    "dcpfast._native": ["Table"],
}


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


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_means_the_same(present, name):
    def held(signature):
        return [
            (argument, kind, "any" if default and (name, argument) in NEW_DEFAULTS else default)
            for argument, kind, *default in signature
        ]

    released, now = held(RELEASED["signatures"][name]), held(present["signatures"][name])
    by_position = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    assert [parameter for parameter in released if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in released]
    assert all(default or kind in VARIADIC for _, kind, default in added)


@pytest.mark.parametrize("module", PICKLED_NAMES)
def test_what_released_pickles_name_can_be_imported(module):
    assert set(PICKLED_NAMES[module]) <= set(dir(importlib.import_module(module)))
