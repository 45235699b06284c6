"""A published model through every format. `make test-model` downloads it and runs this."""

import os

import pytest
import torch
from support.commands import report, run

MODEL = os.environ.get("DCPFAST_MODEL")


@pytest.mark.skipif(not MODEL, reason="DCPFAST_MODEL is not set")
def test_logits_survive_dcp_three_ranks_and_safetensors_again(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    hub = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    run("convert", hub, tmp_path / "dcp")
    run("reshard", tmp_path / "dcp", tmp_path / "three", "--world-size", 3)
    run("convert", tmp_path / "three", tmp_path / "back", "--max-shard-size", "100MB")
    assert report("diff", hub, tmp_path / "back")["identical"]
    assert (tmp_path / "back" / "model.safetensors.index.json").exists()

    tokens = torch.arange(0, 50_000, 1250)[None]
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
            for folder in (hub, tmp_path / "back")
        )
    assert before.std() > 1
    assert torch.equal(before, after)
