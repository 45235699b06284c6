"""`dcpfast convert --like`."""

import json

import pytest
import torch
from support.checkpoints import assert_same, listing, save
from support.commands import refusal, report
from support.hub import by_file, merged, write_folder

BASE = {
    "net.embed.weight": torch.zeros(3000, 2, dtype=torch.bfloat16),
    "net.LayerNorm.gamma": torch.zeros(2),
    "net.count": torch.tensor(0),
}
TUNED = {
    "net.embed.weight": torch.rand(3000, 2),
    "net.LayerNorm.weight": torch.rand(2, dtype=torch.float64),
    "net.count": torch.tensor(5),
}
EXPECTED = {
    key: it.to(like.dtype) for (key, like), it in zip(BASE.items(), TUNED.values(), strict=True)
}
REST = {"optim": {"state": {"net.embed.weight": {"m": torch.ones(3000, 2)}}}, "step": 3}


@pytest.fixture
def like(path, tmp_path):
    """Saves a state, and returns the arguments that convert it like `tmp_path / "base"`."""

    def like(state):
        if not (tmp_path / "base").exists():
            write_folder(tmp_path / "base", BASE)
        save(state, path)
        return "convert", path, tmp_path / "out", "--like", tmp_path / "base"

    return like


@pytest.mark.parametrize(
    ("stem", "extension"), [("model", "safetensors"), ("pytorch_model", "bin")]
)
@pytest.mark.parametrize("shards", [1, 2])
def test_it_gets_the_names_dtypes_and_files_of_the_base(stem, extension, shards, like, tmp_path):
    base, out = write_folder(tmp_path / "base", BASE, stem, extension, shards), tmp_path / "out"
    (base / "tokenizer.model").write_text("pieces")
    names = listing(base)
    for stale in ("tf_model.h5", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"):
        (base / stale).parent.mkdir(exist_ok=True)
        (base / stale).write_text("old")
    made = report(*like({"model": TUNED} | REST))
    assert listing(out) == names and (out / "tokenizer.model").read_text() == "pieces"
    assert ([it["name"] for it in made["left_out"]], made["notes"]) == (["onnx", "tf_model.h5"], [])
    assert_same(merged(out), EXPECTED)
    assert [*map(sorted, by_file(out).values())] == [*map(sorted, by_file(base).values())]
    for index in base.glob("*.index.json"):
        ours, theirs = (json.loads((it / index.name).read_text()) for it in (out, base))
        assert ours["weight_map"] == theirs["weight_map"]


def spelled(old, new):
    return {key.replace(old, new, 1): it for key, it in TUNED.items()}


@pytest.mark.parametrize(
    "state",
    [
        TUNED | REST,
        {"state": {"model": TUNED, "best": torch.ones(1)}},
        {"state_dict": spelled("", "module.backbone.")},
        {"model": spelled("net.", "_orig_mod.net._checkpoint_wrapped_module.")},
        {"model": spelled("net.", "")},
    ],
)
def test_it_finds_the_prefix(state, like, tmp_path):
    report(*like(state))
    assert_same(merged(tmp_path / "out"), EXPECTED)


def test_a_moving_average_is_taken_only_on_request(like, tmp_path):
    average = {key: torch.ones_like(it) for key, it in TUNED.items()}
    assert "both fit the base" in refusal(*like({"ema": average, "student": TUNED}))
    arguments = like({"ema": average, "model": TUNED})
    assert 'those under "ema."' in report(*arguments)["notes"][0]
    assert_same(merged(tmp_path / "out"), EXPECTED)
    report(*arguments, "--overwrite", "--include=ema.*")
    assert all(it.eq(1).all() for it in merged(tmp_path / "out").values())


def test_a_weight_with_no_key_is_an_error_unless_it_is_a_tie(like, tmp_path):
    head = TUNED["net.embed.weight"].clone()
    head[-1, -1] = head[-1, -1].nextafter(torch.tensor(2.0))
    assert '"model.head.weight"' in refusal(*like({"model": TUNED | {"head.weight": head}}))
    assert not (tmp_path / "out").exists()
    tied = TUNED | {"head.weight": TUNED["net.embed.weight"].clone()}
    assert report(*like({"model": tied}))["notes"] == []
    assert_same(merged(tmp_path / "out"), EXPECTED)


def test_a_key_that_only_the_base_has_is_taken_from_it(like, tmp_path):
    write_folder(tmp_path / "base", BASE | (own := {"pooler.weight": torch.rand(2)}))
    assert '"pooler.weight"' in report(*like({"model": TUNED}))["notes"][0]
    assert_same(merged(tmp_path / "out"), EXPECTED | own)


def test_a_tie_that_the_base_stores_twice_gets_the_new_weight_twice(like, tmp_path):
    write_folder(
        tmp_path / "base", BASE | {"head": BASE["net.embed.weight"]}, "pytorch_model", "bin"
    )
    assert report(*like({"model": TUNED}))["notes"] == []
    assert_same(merged(tmp_path / "out"), EXPECTED | {"head": EXPECTED["net.embed.weight"]})


@pytest.mark.parametrize(("rows", "is_head"), [(3000, True), (2999, False)])
def test_equal_weights_of_the_base_are_a_tie_only_if_one_is_its_head(rows, is_head, like, tmp_path):
    old = torch.rand(3000, 2).bfloat16()
    base = write_folder(tmp_path / "base", BASE | {"net.embed.weight": old, "copy": old.clone()})
    (base / "config.json").write_text(json.dumps({"text_config": {"vocab_size": rows}}))
    assert len(report(*like({"model": TUNED}))["notes"]) == (not is_head)
    assert_same(merged(tmp_path / "out")["copy"], EXPECTED["net.embed.weight"] if is_head else old)


def test_a_trained_weight_that_is_no_part_of_an_adapter_is_an_error(like, tmp_path):
    write_folder(tmp_path / "base", {"q.lora_A.weight": torch.zeros(2)}, "adapter_model")
    model = {"q.lora_A.default.weight": torch.ones(2), "q.base_layer.weight": torch.ones(3)}
    trained = {"state": {key: {"m": it} for key, it in model.items()}}
    assert "base_layer" in refusal(*like({"model": model, "optim": trained}))
    assert "is an adapter" in report(*like({"model": model}))["notes"][0]
    assert_same(merged(tmp_path / "out"), {"q.lora_A.weight": torch.ones(2)})


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (TUNED | {"net.embed.weight": torch.ones(3001, 2)}, [], "config would not fit"),
        (TUNED | {"net.count": torch.tensor(1.0)}, [], "cannot be cast"),
        ({"other": torch.ones(2)}, [], "none of its keys"),
        (TUNED, ["--dtype=fp16"], "takes the format, the dtypes"),
    ],
)
def test_what_does_not_fit_the_base(model, flags, message, like, tmp_path):
    assert message in refusal(*like({"model": model}), *flags)
    assert not (tmp_path / "out").exists()


def test_the_base_must_be_a_hugging_face_folder_and_is_never_changed(like, path, tmp_path):
    *_, base = like({"model": TUNED})
    assert "snapshot_download" in refusal("convert", path, tmp_path / "out", "--like=org/model")
    assert "no Hugging Face folder" in refusal("convert", path, tmp_path / "out", "--like", path)
    assert "never changed" in refusal("convert", path, base, "--like", base, "--overwrite")


def test_a_reference_that_fits_better_is_not_taken_for_the_model(like, tmp_path):
    tuned = spelled("embed.weight", "embed.base_layer.weight")
    assert "has no key for" in refusal(*like({"model": tuned, "ref": BASE}))
    assert "both fit the base" in refusal(*like({"policy": tuned, "ref": BASE}))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ({"body": TUNED, "head": {"weight": torch.ones(2)}}, []),
        (
            spelled("net.", "x.") | {"head.weight": torch.ones(2)},
            ["--rename=model.x.=model.a.net."],
        ),
    ],
)
def test_a_head_beside_the_weights_that_match_is_not_dropped(model, flags, like):
    assert "model.head.weight" in refusal(*like({"model": model}), *flags)
