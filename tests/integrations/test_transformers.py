"""The transformers Trainer, and accelerate on its own."""

import functools

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from support.frameworks import (
    LAST,
    SAVED_AT,
    Resumes,
    assert_resumed,
    examples,
    launch,
    network,
    whole_state,
)
from support.shims import allow_fsdp_on_cpu
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

FSDP = {
    "fsdp1": {"version": 1, "use_orig_params": True, "sync_module_states": False},
    "fsdp1-flat": {"version": 1, "use_orig_params": False, "sync_module_states": False},
    "fsdp2": {"version": 2},
}


def assert_sharded(model):
    assert isinstance(model, FullyShardedDataParallel) or type(next(model.parameters())) is DTensor


def run_trainer(fsdp, states, folder, resume):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            assert_sharded(trainer.model_wrapped)
            optimizer = trainer.optimizer.optimizer
            states[state.global_step] = whole_state(trainer.model_wrapped, optimizer)

        on_train_begin = on_step_end

    allow_fsdp_on_cpu()
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT", **FSDP[fsdp]},
        max_steps=LAST,
        save_steps=SAVED_AT,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        disable_tqdm=True,
    )
    tokens = torch.randint(200, (48, 8), generator=torch.Generator().manual_seed(7))
    torch.manual_seed(1 if resume else 0)
    # It has dropout and tied weights.
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=200, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Watch])
    trainer.train(resume_from_checkpoint=resume and str(resume))


def run_accelerate(fsdp, states, folder, resume, first_layer="trained"):
    allow_fsdp_on_cpu()
    options = dict(FSDP[fsdp])
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=options.pop("version"), state_dict_type="SHARDED_STATE_DICT", **options
    )
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    torch.manual_seed(1 if resume else 0)
    model = network()
    model[0].requires_grad_(first_layer != "frozen")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    assert_sharded(model)
    if resume:
        accelerator.load_state(str(resume))
    # FSDP1 cannot give the state of an optimizer that has some for only part of a unit.
    if resume and first_layer != "thawed":
        states[SAVED_AT] = whole_state(model, optimizer.optimizer)
    for step in range(SAVED_AT if resume else 0, LAST):
        accelerator.backward(model(examples()[step * 4 + accelerator.process_index]).square().sum())
        optimizer.step()
        optimizer.zero_grad()
        states[step + 1] = whole_state(model, optimizer.optimizer)
        if step + 1 == SAVED_AT:
            accelerator.save_state(str(folder / "state"))


class TestTrainer(Resumes):
    checkpoint = f"checkpoint-{SAVED_AT}"

    @pytest.fixture(scope="class", params=FSDP)
    @classmethod
    def train(cls, request):
        return functools.partial(run_trainer, request.param)


class TestAccelerate(Resumes):
    checkpoint = "state"

    @pytest.fixture(scope="class", params=["fsdp1", "fsdp2"])
    @classmethod
    def train(cls, request):
        return functools.partial(run_accelerate, request.param)


def test_stock_loses_the_optimizer_of_fsdp1_and_the_patch_restores_it_from_the_same_files(tmp_path):
    train, saved = functools.partial(run_trainer, "fsdp1"), tmp_path / f"checkpoint-{SAVED_AT}"
    original = launch(2, train, tmp_path, None, patched=False)[0].states
    stock = launch(2, train, tmp_path / "stock", saved, patched=False)[0]
    assert not stock.failures
    assert stock.states[SAVED_AT] is None
    runs = launch(2, train, tmp_path / "ours", saved)
    assert_resumed(runs, original, [SAVED_AT, LAST], verified="records")


def test_a_layer_that_fsdp1_saved_frozen_starts_fresh(tmp_path):
    train = functools.partial(run_accelerate, "fsdp1")
    launch(2, train, tmp_path, None, "frozen")
    states = launch(2, train, tmp_path / "next", tmp_path / "state", "thawed")[0].states
    steps = {name: int(state["step"]) for name, state in states[LAST]["moments"].items()}
    assert (steps["0.weight"], steps["2.weight"]) == (LAST - SAVED_AT, LAST)
