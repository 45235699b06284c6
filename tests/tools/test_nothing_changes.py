"""A conversion keeps the state as it was, or says what it could not keep."""

import collections
import warnings

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import WRITERS, assert_same, listing, save
from support.commands import refusal, report, run, stock_load
from support.hub import write_folder
from support.subclasses import assert_same_bits, quantized
from support.training import optimizer_state, recipe_state, started
from torch import nn

STATE = {
    "schedule": {"milestones": collections.Counter({30: 1, 10: 2}), "nothing": {}},
    "by_rate": collections.OrderedDict([(1e-5, torch.ones(1)), (None, [{}, {2: "x"}])]),
    "empty": {},
}


@pytest.mark.parametrize("first", ["pt", "stock"])
def test_an_optimizer_keeps_its_integer_keys(first, path, tmp_path):
    _, optimizer = started("plain", steps=1)
    state = {"optim": optimizer.state_dict()}
    torch.save(state, source := tmp_path / "in.pt")
    if first == "stock":
        save(state, source := tmp_path / "in", dcp.FileSystemWriter)
    run("convert", source, path, "--to=dcp", "--rename=optim.=adam.")
    run("convert", path, tmp_path / "out.ckpt")
    _, fresh = started("plain")
    fresh.load_state_dict(torch.load(tmp_path / "out.ckpt")["adam"])
    assert_same(fresh.state_dict(), state["optim"])
    assert "adam.state.0.step" in stock_load(path)


def test_other_integer_keys_survive_dcp_too(path, tmp_path):
    state = {"seen": {3: torch.ones(1), -1: {"7": 1, 8: [{0: 2}]}}}
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", path)
    run("convert", path, tmp_path / "out.pt")
    assert repr(torch.load(tmp_path / "out.pt")) == repr(state)
    dcpfast.load(path, nn.Identity(), state=(found := {"seen": None}))
    assert repr(found) == repr(state)


@pytest.mark.parametrize("flags", [[], ["--include=schedule.*", "--include=by_rate.*"]])
def test_the_recorded_layouts_are_kept(flags, path, tmp_path):
    dcpfast.save(path, nn.Linear(1, 1), state=STATE)
    expected = {"plan": STATE["schedule"], "by_rate": STATE["by_rate"]} | (
        {} if flags else {"empty": {}}
    )
    for name in ("out.pt", "out"):
        how = ["--rename=schedule.=plan.", *flags] + ["--to=dcp"] * (name == "out")
        assert report("convert", path, tmp_path / name, *how)["notes"] == []
        found = dict.fromkeys(expected)
        dcpfast.load(tmp_path / name, nn.Identity(), state=found, allow_unexpected="*")
        assert repr(found) == repr(expected)
    found = torch.load(tmp_path / "out.pt")
    assert repr({key: found[key] for key in expected}) == repr(expected)


def test_a_layout_that_no_longer_fits_is_dropped_with_a_note(path, tmp_path):
    dcpfast.save(path, nn.Identity(), state={"log": {1: "a", 2: "b"}})
    (note,) = report("reshard", path, tmp_path / "out", "--world-size=1", "--exclude=log.2")[
        "notes"
    ]
    assert 'under "log"' in note
    dcpfast.load(tmp_path / "out", nn.Identity(), state=(found := {"log": None}))
    assert found == {"log": {"1": "a"}}


@pytest.mark.parametrize("form", ["ours", "nested", "flattened"])
def test_groups_follow_renamed_parameters(form, path, tmp_path):
    def make(parameters):
        return torch.optim.AdamW(
            [{"params": [it], "lr": n / 100} for n, it in enumerate(parameters)]
        )

    model, optimizer = started("plain", make, steps=1)
    if form == "ours":
        dcpfast.save(path, model, optimizer)
    else:
        save(recipe_state(model, optimizer, flat=form == "flattened"), path)
    pairs = [("first.", "last."), ("last.", "first.")]
    rename = {at + old: at + new for at in ("model.", "optim.state.") for old, new in pairs}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dcpfast.reshard(path, tmp_path / "out", 2, rename=rename)
    assert dcpfast.diff(path, tmp_path / "out", rename=rename)["identical"]
    other, fresh = started("plain", make, seed=1)
    dcpfast.load(tmp_path / "out", other, fresh)
    rates = {it["params"][0]: it["lr"] for it in (*optimizer.param_groups, *fresh.param_groups)}
    assert rates[other.last.weight] == rates[model.first.weight] != rates[model.last.weight]
    assert_same(
        optimizer_state(other, fresh)["last.bias"], optimizer_state(model, optimizer)["first.bias"]
    )
    with pytest.warns(UserWarning, match="were renamed, and their optimizer state was not"):
        dcpfast.reshard(path, tmp_path / "half", 1, rename={"model.first.": "model.zeroth."})


@pytest.mark.parametrize("stem", ["adapter_model", "diffusion_pytorch_model"])
def test_the_name_of_the_weights_survives_dcp(stem, path, tmp_path):
    write_folder(tmp_path / "in", {"a": torch.ones(9), "b": torch.ones(9)}, stem, "bin")
    run("convert", tmp_path / "in", path)
    run("convert", path, out := tmp_path / "out", "--max-shard-size=40")
    shards = [f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert listing(out) == sorted(["config.json", f"{stem}.safetensors.index.json", *shards])
    run("convert", path, out, "--overwrite")
    assert listing(out) == sorted(["config.json", f"{stem}.safetensors"])


@WRITERS
def test_a_subclass_weight_is_written_or_is_an_error(writer, path, tmp_path):
    state = {"plain": torch.ones(2), "weight": quantized(4, 3)}
    save(state, path, writer)
    torch.save(state, tmp_path / "in.pt")
    for source in (path, tmp_path / "in.pt"):
        assert 'key "weight"' in refusal("convert", source, tmp_path / "out.safetensors")
        run("convert", source, tmp_path / "dcp", "--to=dcp", "--overwrite")
        run("convert", tmp_path / "dcp", tmp_path / "out.pt", "--overwrite")
        assert_same_bits(torch.load(tmp_path / "out.pt")["weight"], state["weight"])


def test_a_subclass_in_an_optimizers_state_is_left_out_of_safetensors(path, tmp_path):
    save(
        {"model": {"w": torch.ones(4, 3)}, "optim": {"state": {"w": {"m": quantized(4, 3)}}}}, path
    )
    (left_out,) = report("convert", path, tmp_path / "out.safetensors")["left_out"]
    assert left_out["name"] == "optim.state.w.m"
