"""The tools carry the keys that a training checkpoint keeps for itself."""

import dcpfast
import pytest
import torch
from support.checkpoints import assert_same, loaded_like, random_bits, save, stock_metadata

WEIGHT, GRADIENT = torch.randn(4, 3), random_bits((4, 3))


def run_with(name):
    """A layout's tensor has a note, and the order of its dimensions in memory."""
    layout = ("dict", "dict", [(7, ("tensor", None, (1, 0)))])
    own = {"gradients": {name: GRADIENT}, "layouts": {f"model.{name}_state": layout}}
    of_rank = own | {"gradient_placements": ({name: [("partial", "sum")]},)}
    return {
        "model": {name: WEIGHT, f"{name}_state": {"7": WEIGHT}},
        "dcpfast": own | {"used_gradients": [name], "ranks": {"1": {"dcpfast": of_rank}}},
    }


def test_a_reshard_copies_them_whole_and_they_follow_a_renamed_weight(path, tmp_path):
    save(run_with("old"), path)
    dcpfast.reshard(path, tmp_path / "new", 2, rename={"model.old": "model.new"})
    assert_same(loaded_like(run_with("new"), tmp_path / "new"), run_with("new"))
    dcpfast.reshard(path, tmp_path / "cast", 2, dtype="bf16")
    entries = stock_metadata(tmp_path / "cast").state_dict_metadata
    assert len(entries["model.old"].chunks) == 2
    for key in ("dcpfast.gradients.old", "dcpfast.ranks.1.dcpfast.gradients.old"):
        assert (len(entries[key].chunks), entries[key].properties.dtype) == (1, torch.float32)


def test_a_layout_with_an_order_is_understood(path, tmp_path):
    save(run_with("old"), path)
    dcpfast.convert(path, tmp_path / "model.pt", include="model.*")
    expected = {"model": {"old": WEIGHT, "old_state": {7: WEIGHT}}}
    assert_same(torch.load(tmp_path / "model.pt"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_they_are_no_part_of_exported_weights(path, tmp_path):
    save(run_with("old"), path)
    dcpfast.convert(path, tmp_path / "base", include="model.*", rename={"model.": ""})
    dcpfast.convert(path, tmp_path / "exported", like=tmp_path / "base")
    assert sorted(dcpfast.inspect(tmp_path / "exported")["tensors"]) == ["old", "old_state.7"]
    assert not any("gradients" in key for key in dcpfast.inspect(path, values=True)["small_values"])
