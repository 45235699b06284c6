"""Lightning's Trainer with its strategy for FSDP2."""

import dcpfast
import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from report import OURS
from torch.distributed.fsdp import fully_shard

from frameworks.job import compete, loss_of

CONTENDERS = ["its default", OURS]


class Module(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def configure_model(self):
        for module in (*self.network.model.layers, self.network):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch, index):
        return loss_of(self.network)


def run(job, contender):
    if contender == OURS:
        dcpfast.patch()
    strategy = ModelParallelStrategy(dist.get_world_size(), 1)
    strategy.cluster_environment = TorchElasticEnvironment()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    job.time(trainer, ["save_checkpoint"], [])
    loads = ["_restore_modules_and_callbacks", "restore_training_state"]
    job.time(trainer._checkpoint_connector, [], loads)
    module, path = Module(job.llama()), job.folder / "step=1.ckpt"
    trainer.fit(module, [0, 1], ckpt_path=path if job.is_resume else None)
    if not job.is_resume:
        trainer.save_checkpoint(path)
    return module.network.lm_head.weight


def rows(options):
    return compete("Lightning", run, CONTENDERS, options)
