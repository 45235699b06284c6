"""The transformers Trainer under FSDP2."""

import dcpfast
import torch
from report import OURS
from support.shims import allow_fsdp_on_cpu
from transformers import Trainer, TrainingArguments

from frameworks.job import compete

FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
CONTENDERS = {"its default": FULL, "its sharded mode": SHARDED, OURS: SHARDED}


def run(job, contender):
    if contender == OURS:
        dcpfast.patch()
    allow_fsdp_on_cpu()
    arguments = TrainingArguments(
        job.folder,
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"state_dict_type": CONTENDERS[contender], "version": 2},
        max_steps=1,
        save_steps=1,
        per_device_train_batch_size=1,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(4, 8)]
    trainer = Trainer(job.llama(), arguments, train_dataset=data)
    loads = ["_load_from_checkpoint", "_load_optimizer_and_scheduler"]
    job.time(trainer, ["_save_checkpoint"], loads)
    trainer.train(resume_from_checkpoint=job.is_resume)
    return trainer.model.lm_head.weight


def rows(options):
    return compete("The Trainer", run, CONTENDERS, options)
