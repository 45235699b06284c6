"""torchtitan's own optimizers and schedules, saved by our manager. No patch is in force."""

import dataclasses
import functools
from types import SimpleNamespace

import dcpfast.integrations.torchtitan
import pytest
import torch
import torch.distributed as dist
from support.frameworks import (
    LAST,
    SAVED_AT,
    Resumes,
    examples,
    is_ours,
    launch,
    network,
    sample,
    whole_state,
)
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

PROCESS = "async_with_pinned_mem"


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def run_torchtitan(mode, states, folder, resume, **changes):
    torch.manual_seed(1 if resume else 0)
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    adam = AdamW.Config(pattern=".*", lr=0.01, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedules = LRSchedulersContainer.Config(warmup_steps=3).build(
        optimizers=optimizers, training_steps=10
    )
    config, progress = SimpleNamespace(), Progress()
    exec(sample("torchtitan"), {"config": config})
    manager = dataclasses.replace(
        config.checkpointer,
        folder=str(resume.parent if resume else folder),
        interval=SAVED_AT,
        async_mode=mode,
        load_only=bool(resume),
        **changes,
    ).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedules,
        ema=None,
        extra_states={"train_state": progress},
        sd_adapter=None,
    )
    assert type(manager) is dcpfast.integrations.torchtitan.FastCheckpointManager
    if mode == PROCESS:
        # Pinned memory and non-blocking copies need an accelerator.
        manager.stager = DefaultStager(StagingOptions(False, True, True, False))
    if resume:
        assert manager.load(SAVED_AT)
        states[progress.step] = whole_state(model, optimizers.optimizers[0])
    while progress.step < LAST:
        model(examples()[progress.step * 4 + dist.get_rank()]).square().sum().backward()
        manager.maybe_wait_for_staging()
        optimizers.step(), schedules.step(), optimizers.zero_grad()
        progress.step += 1
        states[progress.step] = whole_state(model, optimizers.optimizers[0])
        manager.save(progress.step)
    manager.close()


class TestInThisProcess(Resumes):
    checkpoint, patched = f"step-{SAVED_AT}", False

    @pytest.fixture(scope="class", params=["disabled", "async"])
    @classmethod
    def train(cls, request):
        return functools.partial(run_torchtitan, request.param)


class TestInTheCheckpointProcess(Resumes):
    checkpoint, patched, logs_saves = f"step-{SAVED_AT}", False, False

    @pytest.fixture(scope="class")
    @classmethod
    def train(cls):
        return functools.partial(run_torchtitan, PROCESS)

    def test_the_saves_are_made_there(self, original):
        assert [run.saves for run in original[1]] == [[], []]


def test_options_reach_the_writer_and_the_reader(tmp_path):
    options = {"writer_options": {"stock_file_names": True}, "reader_options": {"verify": False}}
    train, saved = functools.partial(run_torchtitan, "disabled", **options), tmp_path / "step-2"
    launch(1, train, tmp_path, None, patched=False)
    assert is_ours(saved)
    assert (saved / "__0_0.distcp").exists()
    assert launch(1, train, tmp_path, saved, patched=False)[0].loads == [(saved, "no")]
