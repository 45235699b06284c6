"""Lightning's Fabric and Trainer, each with both sharding strategies."""

import functools
import multiprocessing
import os
import shutil
import subprocess
from unittest import mock

import dcpfast
import lightning
import pytest
import torch
import torch.distributed as dist
from dcpfast.integrations.lightning import SaveGenerators, SaveOnSignal
from lightning import fabric, pytorch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from support.checkpoints import assert_same, damage
from support.frameworks import LAST, SAVED_AT, Resumes, examples, launch, network, whole_state
from support.resumes import noting_warnings, signal_the_last_rank, stopped
from support.shims import fsdp_on_cpu
from support.warned import warns_only
from torch.distributed.fsdp import fully_shard


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


def batch_of(step):
    return examples()[step * 4 + dist.get_rank()]


@warns_only()
def run_fabric(kind, states, folder, resume):
    if kind == "fsdp":
        strategy = fsdp_on_cpu(fabric)
    else:
        sizes = {"data_parallel_size": dist.get_world_size(), "tensor_parallel_size": 1}
        strategy = fabric.strategies.ModelParallelStrategy(shard, **sizes)
        strategy.cluster_environment = TorchElasticEnvironment()
    runner = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    runner.launch()
    torch.manual_seed(1 if resume else 0)
    model = runner.setup_module(network())
    optimizer = runner.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resume:
        runner.load(resume, state)
        states[state["step"]] = whole_state(model._forward_module, optimizer.optimizer)
    while state["step"] < LAST:
        runner.backward(model(batch_of(state["step"])).square().sum())
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        states[state["step"]] = whole_state(model._forward_module, optimizer.optimizer)
        if state["step"] == SAVED_AT:
            runner.save(folder / f"step={SAVED_AT}.ckpt", state)


class Module(lightning.LightningModule):
    def __init__(self, states, layers=4, signal_at=None):
        super().__init__()
        self.states, self.network, self.signal_at = states, network()[:layers], signal_at

    def configure_model(self):
        if self.device_mesh is not None:
            shard(self.network, self.device_mesh)

    def configure_optimizers(self):
        torch.manual_seed(torch.initial_seed() * 10 + dist.get_rank())
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, index):
        if self.global_step + 1 == self.signal_at:
            signal_the_last_rank()
        return self.network(torch.nn.functional.dropout(batch_of(self.global_step))).square().sum()

    def on_train_start(self, *args):
        self.states[self.global_step] = whole_state(self.trainer.model, self.trainer.optimizers[0])

    on_train_batch_end = on_train_start


@warns_only()
def run_trainer(kind, states, folder, resume, accumulated=1, **changes):
    if kind == "fsdp":
        strategy = fsdp_on_cpu(pytorch)
    else:
        strategy = pytorch.strategies.ModelParallelStrategy(dist.get_world_size(), 1)
        strategy.cluster_environment = TorchElasticEnvironment()
    saver = pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=SAVED_AT, save_top_k=-1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_steps=LAST,
        accumulate_grad_batches=accumulated,
        callbacks=[saver, SaveGenerators(), SaveOnSignal(folder)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.manual_seed(1 if resume else 0)
    trainer.fit(Module(states, **changes), list(range(10)), ckpt_path=resume)


class TestLightning(Resumes):
    checkpoint = f"step={SAVED_AT}.ckpt"

    @pytest.fixture(scope="class", params=["fsdp", "model-parallel"])
    @classmethod
    def kind(cls, request):
        return request.param

    @pytest.fixture(scope="class", params=[run_fabric, run_trainer])
    @classmethod
    def train(cls, request, kind):
        return functools.partial(request.param, kind)


def test_a_trainers_single_file_loads_into_its_network(tmp_path):
    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, index):
            return self.network(examples()[index]).square().sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    trained, file = Plain(), tmp_path / "last.ckpt"
    trainer = lightning.Trainer(max_steps=2, logger=False, default_root_dir=tmp_path)
    trainer.fit(trained, [0, 1])
    trainer.save_checkpoint(file)
    for model, rename in ((Plain(), None), (network(), {"state_dict.network.": ""})):
        dcpfast.load(file, model, rename=rename)
        assert all(map(torch.equal, model.parameters(), trained.parameters()))
    assert dcpfast.inspect(file, values=True)["small_values"]["global_step"] == 2

    # Of the two, `latest` takes the one that Lightning resumes from.
    trainer.save_checkpoint(weights := tmp_path / "weights-alone.ckpt", weights_only=True)
    with pytest.raises(KeyError, match="contains only the model"):
        lightning.Trainer(max_steps=3, logger=False).fit(Plain(), [0, 1], ckpt_path=weights)
    with warns_only("weights-alone.ckpt has neither"):
        assert dcpfast.latest(tmp_path) == str(file)


@pytest.mark.parametrize(("kind", "accumulated"), [("fsdp", 1), ("model-parallel", 2)])
def test_a_signal_ends_in_a_checkpoint_and_latest_finds_it(kind, accumulated, tmp_path):
    train = functools.partial(run_trainer, kind, accumulated=accumulated)
    original = launch(2, train, tmp_path / "whole", None)[0].states
    folder = tmp_path / "parts"
    launch(2, functools.partial(stopped, train, signal_at=3), folder, None)
    unfinished, damaged = (
        shutil.copytree(folder / "epoch=0-step=3.ckpt", folder / f"epoch=0-step={step}.ckpt")
        for step in (4, 10)
    )
    (unfinished / "meta.pt").unlink()
    damage(damaged, f"{'model' if kind == 'fsdp' else 'state_dict'}.network.2.weight")
    with warns_only("(?s)step=4.*step=10"):
        newest = dcpfast.latest(folder)
    for run in launch(2, train, folder, newest):
        assert_same(run.states, {step: original[step] for step in (3, LAST)})


class Counting(lightning.LightningModule):
    """It counts its hooks in its state. The signal reaches the loader's workers too."""

    def __init__(self, signal_at):
        super().__init__()
        self.network, self.signal_at = network(), signal_at
        self.register_buffer("calls", torch.zeros(3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch, index):
        if (self.global_step + 1, index % 4) == (self.signal_at, 0):
            family = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
            subprocess.run(["bash", "-c", 'kill "$@"', "-", *map(str, family)], check=True)
        return self.network(batch).sum()

    def validation_step(self, batch, index):
        self.calls[0] += 1

    def on_train_batch_end(self, *args):
        self.calls[1] += 1

    def on_train_epoch_end(self):
        self.calls[2] += 1


def count_calls(states, folder, signal_at=None):
    trainer = lightning.Trainer(
        max_epochs=2,
        accumulate_grad_batches=4,
        callbacks=[SaveOnSignal(folder)],
        devices=1,
        logger=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
    )
    loaders = (torch.utils.data.DataLoader(examples()[:n], num_workers=1) for n in (8, 1))
    trainer.fit(module := Counting(signal_at), *loaders, ckpt_path=dcpfast.latest(folder))
    states["calls"] = module.calls.tolist()


@pytest.mark.parametrize("signal_at", [1, 2], ids=["within an epoch", "at its end"])
def test_a_signal_to_the_workers_too_costs_no_hook(signal_at, tmp_path):
    launch(1, functools.partial(stopped, count_calls), tmp_path, signal_at)
    assert launch(1, count_calls, tmp_path)[0].states["calls"] == [2, 16, 2]


def test_ranks_that_resume_from_different_steps_raise(tmp_path):
    def start(states):
        trainer = mock.Mock(global_step=dist.get_rank())
        with pytest.raises(dcpfast.CheckpointError, match=r"different steps, \[0, 1\]"):
            SaveOnSignal(tmp_path).on_train_start(trainer, None)

    launch(2, start)


def test_a_layer_that_is_gone_is_reported(tmp_path):
    launch(2, functools.partial(run_trainer, "model-parallel"), tmp_path, None)
    train = functools.partial(
        noting_warnings, functools.partial(run_trainer.__wrapped__, "model-parallel"), layers=3
    )
    warned = launch(2, train, tmp_path / "next", tmp_path / f"step={SAVED_AT}.ckpt")[0].states[
        "warned"
    ]
    weights, moments = warned
    assert "unread ('state_dict.network.3.bias', 'state_dict.network.3.weight')" in weights
    assert "optimizer_0.state.network.3." in moments
