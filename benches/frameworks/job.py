"""Times a framework's own calls on two ranks, beside what it does without dcpfast.

A framework gives its contenders, and `run(job, contender)`. That trains one step and saves, or with
`job.is_resume` loads, and returns a weight. Every run has fresh processes.
"""

import dataclasses
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import local, sync_all
from contest import empty_folder
from measure import Cost, evict, measure, on_ranks, take_turns
from models import DENSE, Model, checksum_of
from report import timed

RANKS = 2


@dataclasses.dataclass
class Job:
    folder: Path
    model: Model
    is_resume: bool
    costs: list[Cost] = dataclasses.field(default_factory=list)

    def llama(self):
        """A resume starts from other weights."""
        from transformers import LlamaForCausalLM

        torch.manual_seed(self.is_resume)
        return LlamaForCausalLM(self.model.config())

    def time(self, owner, saves, loads):
        """Times each call of these methods of `owner`: those that save, or in a resume the rest."""
        for name in loads if self.is_resume else saves:
            setattr(owner, name, functools.partial(self._timed, getattr(owner, name)))

    def _timed(self, method, *args, **kwargs):
        def call():
            results.append(method(*args, **kwargs))
            # DCP syncs its files and `torch.save` does not, so every contender's are synced.
            if not self.is_resume:
                sync_all(self.folder)

        results = []
        self.costs.append(measure(call, allocates=self.model.num_hidden_layers * 50_000_000))
        return results[0]

    def perform(self, run, contender):
        # The frameworks print much.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        weight = run(self, contender)
        seconds, cpu_seconds, extra_mib = zip(*self.costs, strict=True)
        return Cost(sum(seconds), sum(cpu_seconds), max(extra_mib)), checksum_of(local(weight))


def loss_of(model):
    tokens = torch.arange(8).view(1, 8) + dist.get_rank()
    return model(tokens, labels=tokens).loss


def compete(title, run, contenders, options, medium="disk"):
    def turn(contender, _):
        with empty_folder(getattr(options, medium)) as folder:
            save, saved = on_ranks(RANKS, Job(folder, model, False).perform, run, contender)
            evict(folder)
            load, loaded = on_ranks(RANKS, Job(folder, model, True).perform, run, contender)
        assert loaded == saved, f"{contender} did not restore the weights"
        return {"save": save, "load": load}

    model = DENSE.cut(10 * options.scale)
    # Most of a turn goes on starting the framework, so there are a third as many.
    costs = take_turns(dict.fromkeys(contenders), turn, max(options.rounds // 3, 1))
    for call in costs:
        yield timed(f"{title}, {call}: {DENSE.name}", f"{medium}, {RANKS} ranks", costs[call])
