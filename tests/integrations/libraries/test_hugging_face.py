"""From a Hugging Face folder into a sharded run and back out, with small models of real classes."""

import dcpfast
import peft
import pytest
import torch
import transformers as hf
from dcpfast import CheckpointError
from safetensors.torch import load_file, save_file
from support.hub import assert_adapter_trip, assert_trip, logits_of, sharded_on_meta
from support.manual import ROOT, run_samples, samples
from support.ranks import run_ranks
from support.warned import warns_only

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
CAUSAL = hf.AutoModelForCausalLM
MODELS = {
    "gpt2": (CAUSAL, hf.GPT2Config(**SIZES)),
    "llama": (CAUSAL, hf.LlamaConfig(**DECODER)),
    "bert": (hf.AutoModelForMaskedLM, hf.BertConfig(intermediate_size=24, **SIZES)),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2),
    ),
    "mixtral": (CAUSAL, hf.MixtralConfig(num_local_experts=3, **DECODER)),
}


def published(name, folder, **options):
    auto, config = MODELS[name]
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder / "base", **options)
    return auto, folder / "base"


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_the_whole_trip(name, tmp_path):
    auto, base = published(name, tmp_path, max_shard_size="8KB")
    report = assert_trip(auto, base, tmp_path, run_ranks)
    assert (report["notes"], report["left_out"]) == ([], [])
    assert {*report["copied_files"]} >= {"config.json"}


def test_old_names_and_a_file_with_no_head(tmp_path):
    auto, base = published("gpt2", tmp_path)
    weights = load_file(file := base / "model.safetensors")
    old = {key.removeprefix("transformer."): it for key, it in weights.items()}
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, file, {"format": "pt"})
    assert '"h.0.attn.bias"' in assert_trip(auto, base, tmp_path, run_ranks)["notes"][0]


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter(options, tmp_path):
    auto, base = published("llama", tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    assert_adapter_trip(auto, base, tmp_path, run_ranks, config)


def test_to_empty_unties_weights_and_leaves_buffers_raw(tmp_path):
    auto, base = published("bert", tmp_path)
    with torch.device("meta"):
        model = auto.from_config(MODELS["bert"][1])
    model.to_empty(device="cpu").bert.embeddings.position_ids.data.zero_()
    with warns_only("were tied when they were saved and are not now", "position_ids.* anew"):
        dcpfast.load(base, model)
    assert torch.equal(logits_of(model), logits_of(auto.from_pretrained(base)))


def test_a_new_head_is_initialized_and_the_rest_is_loaded(tmp_path):
    _, base = published("llama", tmp_path)
    auto = hf.AutoModelForSequenceClassification

    def job(rank):
        model = sharded_on_meta(lambda: auto.from_config(MODELS["llama"][1]))
        with warns_only():
            dcpfast.load(base, model, allow_missing=["score.*"], allow_unexpected=["lm_head.*"])
        return {key: it.full_tensor() for key, it in model.state_dict().items()}

    found, saved = run_ranks(2, job)[0], load_file(base / "model.safetensors")
    assert 0.01 < found.pop("score.weight").std() < 0.04
    assert all(torch.equal(it, saved[key]) for key, it in found.items())


def test_experts_that_transformers_fuses_are_named_both_ways(tmp_path):
    auto, base = published("mixtral", tmp_path)
    model = auto.from_pretrained(base)
    names = r"gate_up_proj.* where the checkpoint has .*experts\.0\.w1.*fuses or splits"

    def job(rank):
        sharded = sharded_on_meta(lambda: auto.from_config(MODELS["mixtral"][1]))
        with pytest.raises(CheckpointError, match=names) as refusal:
            dcpfast.load(base, sharded)
        assert "unexpected:" not in str(refusal.value)
        dcpfast.load(tmp_path / "run", sharded.to_empty(device="cpu"))

    dcpfast.save(tmp_path / "run", model)
    run_ranks(2, job)
    with pytest.raises(CheckpointError, match=r"no key for the weights .*fused or split"):
        dcpfast.convert(tmp_path / "run", tmp_path / "out", like=base)


def test_buffers_are_computed_beside_a_head_that_was_initialized(tmp_path):
    auto, base = published("llama", tmp_path)
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"lm": auto.from_config(MODELS["llama"][1])})
    model.to_empty(device="cpu")["head"] = torch.nn.Linear(2, 2)
    dcpfast.load(base, model, rename={"": "lm."}, allow_missing=["head.*"])
    assert torch.equal(logits_of(model.lm), logits_of(auto.from_pretrained(base)))


def test_a_buffer_that_the_user_set_is_kept(tmp_path):
    auto, base = published("llama", tmp_path)
    model = auto.from_pretrained(base)
    model.model.rotary_emb.inv_freq = own = model.model.rotary_emb.inv_freq / 4
    expected = own.clone()
    dcpfast.load(base, model)
    assert torch.equal(model.model.rotary_emb.inv_freq, expected)


def test_a_new_adapter_on_the_meta_device_starts_as_the_base(tmp_path):
    auto, base = published("llama", tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])

    def job(rank):
        plain = MODELS["llama"][1]
        model = sharded_on_meta(lambda: peft.get_peft_model(auto.from_config(plain), config))
        with warns_only():
            dcpfast.load(base, model, allow_missing=["*lora_*"])
        return logits_of(model)

    assert torch.equal(run_ranks(2, job)[0], logits_of(auto.from_pretrained(base)))


def test_an_adapter_loads_into_transformers_own_slot_and_stale_magnitudes_warn(tmp_path):
    auto, base = published("llama", tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    (tuned := peft.get_peft_model(auto.from_pretrained(base), config)).save_pretrained(
        tmp_path / "a"
    )
    (model := auto.from_config(MODELS["llama"][1])).add_adapter(config)
    with warns_only("add the DoRA adapter"):
        dcpfast.load(base, model, allow_missing=["*lora_*"])
    dcpfast.load(tmp_path / "a", model)
    assert torch.equal(logits_of(model), logits_of(tuned))


def test_the_samples_of_the_manual(tmp_path, monkeypatch):
    auto, base = published("llama", tmp_path)
    monkeypatch.chdir(tmp_path)
    run_samples(samples(ROOT / "docs/fine-tuning.md"), base=base)
    assert torch.equal(*(logits_of(auto.from_pretrained(it)) for it in (base, "published")))
