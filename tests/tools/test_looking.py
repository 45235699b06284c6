"""`ls`, `inspect --values`, `verify --finite`, and `diff` of some keys."""

import collections
import os

import dcpfast
import numpy
import pytest
import torch
from support.checkpoints import WRITERS, damage, save
from support.commands import refusal, report, run
from support.pickles import Reduced
from support.subclasses import quantized
from support.training import started, train

pytestmark = pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")


def test_ls_agrees_with_resume(path):
    def resumed():
        return dcpfast.Checkpointer(path, *started("plain"), keep=None).resume()

    def listed():
        found = report("ls", path)
        return {it["name"]: it for it in found["checkpoints"]}, found["resume"]

    model, optimizer = started("plain")
    checkpointer = dcpfast.Checkpointer(path, model, optimizer, every=1, keep=None)
    checkpointer.resume()
    with pytest.raises(KeyError), checkpointer:
        for step in range(3):
            train(model, optimizer, [step])
            checkpointer.step()
            checkpointer.save(tag="best") if step == 0 else None
        checkpointer.every = None
        raise KeyError
    (path / "step-000009").mkdir()
    os.utime(path / "step-000001/.metadata", (0, (path / "step-000001").stat().st_mtime - 7200))

    folders, taken = listed()
    assert (taken, resumed()) == ("step-000003", 3)
    first = folders["step-000001"]
    assert (first["tags"], first["state"], first["age_seconds"] // 3600) == (
        ["best"],
        "complete",
        2,
    )
    assert first["bytes"] == sum(it.stat().st_size for it in (path / "step-000001").iterdir())
    assert folders["step-000009"]["state"] == "unfinished"

    next((path / "step-000003").glob("*.distcp")).unlink()
    folders, taken = listed()
    assert (taken, resumed(), folders["step-000003"]["state"]) == ("step-000002", 2, "damaged")
    lines = run("ls", path).stdout.splitlines()
    assert "2 hours" in lines[1] and "tag best" in lines[1] and "is missing" in lines[3]
    assert lines[-1] == "resume() would take step-000002"

    with dcpfast.Checkpointer(path, model, optimizer, keep=None) as back:
        back.resume(at="best")
        train(model, optimizer, [1])
        back.step()
        back.save()
    folders, taken = listed()
    assert taken == "step-000002-line2" and folders["step-000002"]["set_aside"]


def test_ls_shows_a_rescue(path):
    model, optimizer = started("plain")
    with pytest.raises(KeyError), dcpfast.Checkpointer(path, model, optimizer) as checkpointer:
        checkpointer.resume()
        train(model, optimizer, [0])
        checkpointer.step()
        raise KeyError
    (rescue,) = (found := dcpfast.ls(path))["checkpoints"]
    assert (rescue["rescue"], rescue["step"], found["resume"]) == (True, 1, rescue["name"])


def test_ls_of_what_is_no_run(path):
    assert "No such file" in refusal("ls", path)
    save({"w": torch.ones(1)}, path)
    assert "is itself a checkpoint" in run("ls", path).stdout


@pytest.mark.parametrize("form", ["dcp", "pt"])
def test_small_values_are_shown_and_no_code_is_run(form, path, tmp_path):
    state = {
        "step": 1000,
        "group": {"lr": 3e-4, "betas": (0.9, 0.999), "fused": None, "name": "a\x1b[2Jb"},
        "count": torch.tensor(0.1),
        "few": torch.tensor([True, False]),
        "odd": (float("inf"), numpy.float32(0.5), torch.tensor(2), collections.Counter({3: 1})),
        "bomb": Reduced(os.mkdir, (str(tmp_path / "ran"),)),
        "long": list(range(1000)),
        "weight": torch.ones(9),
    }
    torch.save(state, path) if form == "pt" else save(state, path)
    assert dcpfast.inspect(path, values=True)["small_values"] == {
        "step": 1000,
        **{f"group.{key}": it for key, it in (state["group"] | {"betas": [0.9, 0.999]}).items()},
        "count": 0.1,
        "few": [True, False],
        "odd": ["inf", 0.5, 2, {"3": 1}],
        "bomb": "<posix.mkdir>",
    }
    shown = run("inspect", path, "--values").stdout
    assert "= 0.0003" in shown and "\x1b" not in shown
    assert "small_values" not in dcpfast.inspect(path) and not (tmp_path / "ran").exists()


@WRITERS
def test_keys_that_are_not_finite(writer, path):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
    state = {str(it): torch.tensor([1, torch.nan, -torch.inf, torch.inf]).to(it) for it in dtypes}
    late = torch.ones(9_000_000).index_fill(0, torch.tensor(8_999_999), torch.nan)
    fine = {"huge": torch.tensor(1e300, dtype=torch.float64), "ints": torch.tensor([-1])}
    save(state | fine | {"late": late, "q": quantized(2, 2), "best": torch.inf}, path, writer)
    assert report("verify", path)["ok"]
    found = report("verify", path, "--finite", status=1)
    expected = {key: {"nan": 1, "infinite": 2} for key in state}
    assert found["non_finite"] == expected | {"late": {"nan": 1, "infinite": 0}}
    assert (found["not_scanned"], found["damaged"]) == (["q"], [])
    assert "NOT FINITE" in run("verify", path, "--finite", status=1).stdout
    damage(path, "late")
    found = dcpfast.verify(path, finite=True)
    assert ([it["key"] for it in found["damaged"]], found["non_finite"]) == (["late"], expected)
    save(fine, path, writer)
    assert dcpfast.verify(path, finite=True)["ok"]


def test_diff_selects_on_both_sides_and_renames_the_first(tmp_path):
    one, two = torch.ones(2), torch.zeros(2)
    save({"model": {"a": one, "b": one}, "optim": {"a": one}, "step": 1}, run1 := tmp_path / "1")
    save({"model": {"a": one, "b": one}, "optim": {"a": two}, "more": 2}, run2 := tmp_path / "2")
    save({"a": one, "b": two, "c": one}, hub := tmp_path / "3")
    assert report("diff", run1, run2, "--include=model.*")["compared"] == 2
    assert dcpfast.diff(run1, run2, exclude=["optim.*", "step", "more"])["identical"]
    found = report("diff", run1, hub, "--include=model.*", "--rename=model.=", status=1)
    assert (found["only_in_a"], found["only_in_b"], [*found["different"]]) == ([], ["c"], ["b"])
    assert report("diff", run1, hub, "--include=model.a", "--rename=model.=")["identical"]
    assert "applies to no key" in refusal("diff", run1, run2, "--include=modle.*")
    assert "leave no key" in refusal("diff", run1, run2, "--exclude=*")


def test_floats_inside_a_value_are_listed_as_not_scanned(path):
    save({"pair": (torch.tensor([torch.nan]), 1), "ids": (torch.arange(2), 1), "n": 1.5}, path)
    assert report("verify", path, "--finite")["not_scanned"] == ["pair"]


def test_a_checkpoint_equals_itself_under_any_selection(path):
    dcpfast.save(path, torch.nn.Linear(1, 1), state={"y": {"a": 1, "b": 2}})
    assert dcpfast.diff(path, path, exclude="y.b")["identical"]
