"""Megatron-Core's `pretrain`, with its distributed optimizer."""

import sys

import dcpfast
from report import OURS
from support import megatron_job

from frameworks.job import compete

CONTENDERS = ["its default", OURS]


def run(job, contender):
    if contender == OURS:
        dcpfast.patch()
    # Its MLP has two matrices, not three, so it is wider to have as many weights.
    model = job.model
    flags = f"""
        --num-layers {model.num_hidden_layers} --hidden-size {model.hidden_size}
        --num-attention-heads {model.num_attention_heads} --vocab-size {model.vocab_size}
        --ffn-hidden-size {model.intermediate_size * 3 // 2} --seed {1 + job.is_resume}
        --train-iters 1 --save-interval 1 --{"load" if job.is_resume else "save"} {job.folder}
    """
    weights = []

    def note(context):
        weights.append(next(context.model[0].parameters()))
        if job.is_resume:
            sys.exit()

    job.time(megatron_job.training, ["save_checkpoint"], ["load_checkpoint"])
    megatron_job.train({}, flags, [("on_train_start", note)], options="")
    return weights[0]


def rows(options):
    for medium in ("disk", "tmpfs"):
        yield from compete("Megatron-Core", run, CONTENDERS, options, medium)
