"""The commands that only look: `inspect`, `verify` and `diff`; and `clean`."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import __version__
from support.checkpoints import (
    WRITERS,
    damage,
    flip_bit,
    listing,
    random_bits,
    record_of,
    rewrite_as_stock,
    save,
)
from support.commands import CORPUS, corpus_tensors, refusal, report, run, snapshot

TOKEN = "0123456789abcdef"


def test_inspect_folds_repeated_layers_and_finds_what_is_not_trained(path, tmp_path):
    model = {f"layers.{n}.{name}": torch.ones(4, 2) for n in range(12) for name in ("up", "down")}
    model |= {"layers.5.up": torch.ones(6, 2), "embed": torch.ones(8), "ids": torch.arange(2)}
    trained = [key for key in model if key.endswith("up")]
    optim = {"state": {key: {"exp_avg": torch.ones(2)} for key in trained}}
    save({"model": model, "ema": model, "optim": optim, "step": 1}, tmp_path / "one")
    run("reshard", tmp_path / "one", path, "--world-size", 2, "--place", "*.down=1")
    for file in path.glob("*.distcp"):
        file.unlink()

    frozen = report("inspect", path)["without_optimizer_state"]
    assert frozen == [f"model.layers.{n}.down" for n in range(12)] + ["model.embed"]
    lines = [" ".join(line.split()) for line in run("inspect", path).stdout.splitlines()]
    assert lines[0] == f"{path}: DCP, written by dcpfast {__version__}, 2 ranks"
    assert lines[2] == "Missing here: 2 of the 2 files"
    assert lines[lines.index("model") :] == [
        "model",
        "embed float32 [8] dim 0 in 2",
        "ids int64 [2] dim 0 in 2",
        "layers",
        "{0-4,6-11}",
        "down float32 [4, 2] dim 1 in 2",
        "up float32 [4, 2] dim 0 in 2",
        "5",
        "down float32 [4, 2] dim 1 in 2",
        "up float32 [6, 2] dim 0 in 2",
        "optim.state.layers.{0-11}.up.exp_avg float32 [2] dim 0 in 2",
        "step value",
        "",
        "Parameters or buffers with no optimizer state (13):",
        "model",
        "embed",
        "layers.{0-11}.down",
    ]


@pytest.mark.parametrize("folder", sorted(CORPUS.glob("torch-*")), ids=lambda folder: folder.name)
def test_inspect_and_verify_stock_checkpoints(folder):
    found = report("inspect", folder / "checkpoint")
    assert (found["writer"], found["world_size"]) == ("torch", 4)
    assert found["rank_local"] == ("rank-local" in folder.name)
    for key, expected in corpus_tensors(folder)[0].items():
        assert [found["tensors"][key][it] for it in ("dtype", "shape")] == [
            expected["dtype"],
            expected["shape"],
        ]
    assert (found["tensors"]["model.grid"]["chunks"], "step" in found["values"]) == (4, True)
    checked = report("verify", folder / "checkpoint")
    keys = {*found["tensors"], *found["values"]} if "no-crc" in folder.name else set()
    assert (checked["ok"], checked["one_save"], set(checked["unverifiable"])) == (True, False, keys)
    assert checked["bytes"] == sum(file.stat().st_size for file in folder.glob("*/*.distcp"))


@pytest.mark.skipif("DCPFAST_CORPUS" not in os.environ, reason="DCPFAST_CORPUS is not set")
def test_checkpoints_of_other_projects(path):
    corpus = Path(os.environ["DCPFAST_CORPUS"])
    found = report("inspect", corpus / "public-bionemo-metadata" / "checkpoint")
    assert len(found["tensors"]) + len(found["values"]) == 51
    assert "mcore_data" in found["attributes"]
    lightning = corpus / "public-lightning-2023" / "checkpoint"
    run("reshard", lightning, path, "--world-size", 3)
    assert report("diff", lightning, path)["identical"]


@WRITERS
def test_verify_lists_every_damaged_key(writer, path):
    state = {f"w{n}": random_bits((size,), seed=n) for n, size in enumerate([2000, 2_200_000] * 3)}
    save(state | {"text": "x" * 5000, "fine": 1}, path, writer)
    assert "OK" in run("verify", path).stdout
    broken = ["text", "w0", "w3", "w4"]
    for key in broken:
        damage(path, key)
    found = sorted(report("verify", path, status=1)["damaged"], key=lambda found: found["key"])
    text = run("verify", path, status=1).stdout
    assert [it["key"] for it in found] == broken
    for key, it in zip(broken, found, strict=True):
        file, offset, length = record_of(path, key)
        assert (it["file"], it["range"]) == (file.name, [offset, offset + length])
        (line,) = (line for line in text.splitlines() if f" {key}: {file.name}" in line)
        ((start, end),) = re.findall(r"bytes (\d+)\.\.(\d+)", line)
        assert offset <= int(start) <= offset + length // 2 < int(end) <= offset + length


def test_verify_misses_no_byte_of_our_own_files(path):
    save({"w": torch.arange(6.0), "empty": torch.zeros(0), "step": 3}, path)
    for file in path.iterdir():
        for offset in range(0, file.stat().st_size, 41):
            flip_bit(file, offset)
            run("verify", path, status=1)
            flip_bit(file, offset)
    run("verify", path)


def test_verify_checks_sizes_and_coverage(path, tmp_path):
    save({"a": torch.ones(8), "b": torch.ones(8)}, tmp_path / "one")
    run("reshard", tmp_path / "one", path, "--world-size", 4)
    missing, short, long, _ = sorted(path.glob("*.distcp"))
    missing.unlink()
    short.write_bytes(short.read_bytes()[:-1])
    long.write_bytes(long.read_bytes() + b"\0")
    found = [(it["key"], it["file"]) for it in report("verify", path, status=1)["damaged"]]
    assert found == [("a", missing.name), ("b", missing.name), ("b", short.name), (None, long.name)]

    rewrite_as_stock(tmp_path / "one", lambda m: setattr(m.state_dict_metadata["b"], "size", (9,)))
    [hole] = report("verify", tmp_path / "one", status=1)["damaged"]
    assert hole["key"] == "b" and "1 of the 9 elements" in hole["problem"]
    assert report("inspect", tmp_path / "one")["incomplete"] == ["b"]


def test_verify_checks_each_ranks_copy_in_a_rank_local_save(path):
    shutil.copytree(CORPUS / "torch-2.13-rank-local" / "checkpoint", path)
    file = path / "__2_0.distcp"
    flip_bit(file, file.read_bytes().index(b"corpus"))
    [found] = report("verify", path, status=1)["damaged"]
    assert (found["key"], found["file"]) == ("run", file.name)


def test_verify_points_out_an_interrupted_stock_overwrite(path, tmp_path):
    save({"w": torch.zeros(4)}, path, dcp.FileSystemWriter)
    assert report("verify", path)["newer_than_metadata"] == []
    save({"w": torch.ones(4)}, tmp_path / "next", dcp.FileSystemWriter)
    shutil.copyfile(tmp_path / "next" / "__0_0.distcp", path / "__0_0.distcp")
    os.utime(path / ".metadata", (1e9, 1e9))
    assert report("verify", path)["newer_than_metadata"] == ["__0_0.distcp"]
    assert "interrupted overwrite" in run("verify", path).stdout
    assert report("verify", path)["longer_than_metadata"] == []
    with open(path / "__0_0.distcp", "ab") as file:
        file.write(b"another record")
    assert report("verify", path)["longer_than_metadata"] == ["__0_0.distcp"]


def test_diff_ignores_sharding_and_finds_each_kind_of_difference(path, tmp_path):
    nan, large = float("nan"), random_bits((3000, 3000), torch.int32)
    shared = {"same": random_bits((5, 7)), "set": {"x", "y", "z"}, "pair": (torch.ones(2), 1)}
    a = shared | {"gone": 1, "kind": 1, "value": (torch.ones(2), 1), "shape": torch.ones(2, 3)}
    b = shared | {"new": 1, "kind": torch.ones(1), "value": (torch.zeros(2), 1)}
    b["shape"] = torch.ones(3, 2)
    a["dtype"], b["dtype"] = torch.tensor([1, 257.0]), torch.tensor([1, 256.0]).bfloat16()
    a["floats"], b["floats"] = torch.tensor([1, nan, nan, 4]), torch.tensor([1.5, nan, 3, 4])
    a["exact"], b["exact"] = torch.tensor([2**62]), torch.tensor([2**62 + 1])
    a["complex"], b["complex"] = torch.tensor([3 + 0j]), torch.tensor([0 - 4j])
    a["large"], b["large"] = large, large.clone()
    b["large"][0, 0] ^= 2
    b["large"][-1, -1] ^= 8
    save(a, path, dcp.FileSystemWriter)
    save(b, tmp_path / "whole")
    run("reshard", tmp_path / "whole", tmp_path / "b", "--world-size", 3, "--place", "*=-1")
    assert "Identical: 12 keys" in run("diff", tmp_path / "whole", tmp_path / "b").stdout

    found = report("diff", path, tmp_path / "b", status=1)
    assert (found["only_in_a"], found["only_in_b"]) == (["gone"], ["new"])
    fields = ("reason", "differing", "non_finite", "max_abs_diff")
    assert {key: tuple(map(it.get, fields)) for key, it in found["different"].items()} == {
        "kind": ("kind", None, None, None),
        "value": ("value", None, None, None),
        "shape": ("shape", None, None, None),
        "dtype": ("dtype", 1, 0, 1.0),
        "floats": ("elements", 2, 1, 0.5),
        "exact": ("elements", 1, 0, 1.0),
        "complex": ("elements", 1, 0, 5.0),
        "large": ("elements", 2, 0, 8.0),
    }
    text = run("diff", path, tmp_path / "b", status=1).stdout
    assert "shape: float32 [2, 3] against float32 [3, 2]" in text
    assert "floats: 2 of 4 elements differ, largest difference 5.000e-1" in text


def test_diff_does_not_call_two_copies_of_the_same_damage_identical(path):
    save({"w": random_bits((400_000,))}, path, dcp.FileSystemWriter)
    damage(path, "w")
    assert "checksum" in refusal("diff", path, path, status=1)


def test_clean_removes_only_what_never_committed(path, tmp_path):
    save({"w": torch.ones(2)}, path)
    for name in ("meta.pt", "__7_0.distcp"):
        (path / name).write_text("not ours")
    (tmp_path / "precious").write_text("kept")
    clean = snapshot(tmp_path)
    leftovers = [f".dcpfast.{TOKEN}.tmp", f".metadata.{TOKEN}.tmp", f"__0_0.{TOKEN}.distcp"]
    (path / leftovers[0]).mkdir()
    for name in (f"{leftovers[0]}/inner", *leftovers[1:]):
        (path / name).write_text("12345")
    dirty = snapshot(tmp_path)

    found = report("clean", path)
    assert [(it["name"], it["bytes"]) for it in found["leftovers"]] == [(n, 5) for n in leftovers]
    assert (found["strays"], found["removed"]) == (["__7_0.distcp"], False)
    assert "--yes" in run("clean", path).stdout and snapshot(tmp_path) == dirty
    (path / leftovers[0] / "link").symlink_to(tmp_path / "precious")
    run("clean", path, "--yes", "--older-than", "0s")
    assert snapshot(tmp_path) == clean


def test_clean_keeps_everything_if_the_metadata_is_damaged(path):
    save({"w": torch.ones(2)}, path)
    flip_bit(path / ".metadata", 50)
    before = listing(path)
    assert "checksum" in refusal("clean", path, "--yes", status=1)
    assert listing(path) == before
    (path / ".metadata").unlink()
    run("clean", path, "--yes", "--older-than", "0s")
    assert listing(path) == []
