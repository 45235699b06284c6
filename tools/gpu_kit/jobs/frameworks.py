"""A rank of a job under a framework and `dcpfast.patch()`. On a card there is no shim."""

import logging
import logging.handlers
import os

import dcpfast
import torch
import torch.distributed as dist
from support import shims
from torch import nn

from .catalog import SAVED_AT, STEPS
from .states import digest


def under_trainer(job, device, root, is_resumed):
    """Each returns the model, the optimizer, and the step that it started from."""
    import transformers

    class Start(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.step = state.global_step

    on_host = {}
    if device.type == "cpu":
        shims.allow_fsdp_on_cpu()
        on_host = {"use_cpu": True, "ddp_backend": "gloo"}
    sharding = {"version": int(job.wrapper[-1]), "state_dict_type": "SHARDED_STATE_DICT"}
    arguments = transformers.TrainingArguments(
        root,
        fsdp=True,
        fsdp_config=sharding | ({"sync_module_states": False} if on_host else {}),
        bf16=not on_host,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        save_strategy="no" if is_resumed else "steps",
        per_device_train_batch_size=2,
        learning_rate=0.01,
        report_to=[],
        disable_tqdm=True,
        **on_host,
    )
    rows = torch.randint(100, (4 * STEPS, 8), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(is_resumed)
    sizes = {"vocab_size": 100, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, attn_implementation="eager", use_cache=False)
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[start := Start()],
    )
    trainer.train(str(root / f"checkpoint-{SAVED_AT}") if is_resumed else None)
    return trainer.model_wrapped, trainer.optimizer.optimizer, start.step


def under_fabric(job, device, root, is_resumed):
    from lightning import fabric

    if device.type == "cpu":
        strategy = shims.fsdp_on_cpu(fabric)
    else:
        launched = fabric.plugins.environments.TorchElasticEnvironment()
        strategy = fabric.strategies.FSDPStrategy(
            state_dict_type="sharded", cluster_environment=launched
        )
    on_a_host = int(os.environ["LOCAL_WORLD_SIZE"])
    places = {"devices": on_a_host, "num_nodes": job.world_size // on_a_host}
    runner = fabric.Fabric(accelerator=device.type, strategy=strategy, **places)
    runner.launch()
    torch.manual_seed(is_resumed)
    model = runner.setup_module(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)))
    optimizer = runner.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if is_resumed:
        runner.load(root, state)
    start = state["step"]
    while state["step"] < STEPS:
        generator = torch.Generator().manual_seed(100 * state["step"] + dist.get_rank())
        runner.backward(model(torch.randn(4, 8, generator=generator).to(device)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        if state["step"] == SAVED_AT:
            runner.save(root, state)
    return model, optimizer.optimizer, start


def train(job, device, root, is_resumed):
    with dcpfast.patch():
        framework = under_fabric if job.wrapper == "fabric" else under_trainer
        return framework(job, device, root, is_resumed)


def first(job, device, root, say):
    model, optimizer, _ = train(job, device, root, is_resumed=False)
    say(expected=digest(model, optimizer), met_fault=True)


def resumed(job, device, root, say):
    logger = logging.getLogger("dcpfast")
    logger.setLevel(logging.INFO)
    logger.addHandler(log := logging.handlers.BufferingHandler(1000))
    model, optimizer, start = train(job, device, root, is_resumed=True)
    # Stock torch would resume too. Only our reader, of our writer's files, says this.
    lines = [record.getMessage() for record in log.buffer]
    assert dist.get_rank() or any("verified: checkpoint" in line for line in lines), lines
    say(start=start, found=digest(model, optimizer))
