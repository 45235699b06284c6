"""torchtitan's manager, called as its Trainer calls it."""

from dcpfast.integrations.torchtitan import FastCheckpointManager
from report import OURS
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

from frameworks.job import compete, loss_of

CONTENDERS = {"its default": CheckpointManager, OURS: FastCheckpointManager}


def run(job, contender):
    model = job.llama()
    for module in (*model.model.layers, model):
        fully_shard(module)
    adam = AdamW.Config(pattern=".*", lr=0.01, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    manager = (
        CONTENDERS[contender]
        .Config(folder=str(job.folder), interval=1)
        .build(
            model_parts=[model],
            optimizers=optimizers,
            lr_schedulers=LRSchedulersContainer.Config(warmup_steps=1).build(
                optimizers=optimizers, training_steps=10
            ),
            ema=None,
            extra_states={},
            sd_adapter=None,
        )
    )
    job.time(manager, ["save"], ["load"])
    if job.is_resume:
        manager.load()
    else:
        loss_of(model).backward()
        optimizers.step(), optimizers.zero_grad()
        manager.save(1)
    manager.close()
    return model.lm_head.weight


def rows(options):
    return compete("torchtitan", run, CONTENDERS, options)
