"""Saves beside training, on one rank: `dcp.async_save` and the Checkpointer.

A turn has a new saver, so that only one holds memory, and times its second save. Training is a loop
of tiny operators, as one is that is bound by its launches, so it feels who holds the GIL.
"""

import contextlib
import functools
import math
import threading
import time

import contenders
import dcpfast
import torch
import torch.distributed.checkpoint as dcp
from contest import Recipe, checked_load, empty_folder, place_of
from measure import Cost, measure, on_ranks, take_turns
from models import BASE, DENSE, dense_run, sharded, trained
from report import OURS, timed
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

# Each saver gives `start(folder)`, which returns when the weights may change, and a load. What
# `start` returns waits until the checkpoint is durable.
state_of = Recipe(None).state_of


@contextlib.contextmanager
def checkpointer(run, root):
    def start(_folder):
        saver.step(), saver.save()
        return saver.wait

    with contextlib.closing(dcpfast.Checkpointer(root, *run)) as saver:
        yield start, lambda run, _folder: dcpfast.load(saver.stats.path, *run)


@contextlib.contextmanager
def async_save(run, root, writer, planner=lambda: None, **options):
    def start(folder):
        more = {"storage_writer": storage, "planner": planner(), **options}
        return dcp.async_save({"model": state_of(run)}, checkpoint_id=folder, **more).result

    storage = writer(root)
    yield start, Recipe(contenders.fast()).load


@contextlib.contextmanager
def in_a_process(run, root):
    """As torchtitan sets it up, less what needs a GPU."""
    staging = StagingOptions(False, True, False, False)
    with contextlib.closing(DefaultStager(staging)) as stager:
        options = {"async_stager": stager, "async_checkpointer_type": AsyncCheckpointerType.PROCESS}
        with async_save(run, root, dcp.FileSystemWriter, **options) as saver:
            yield saver


@contextlib.contextmanager
def torch_checkpointing(run, root):
    def start(folder):
        written = peer.start(state_of(run), folder)
        with peer.manager.lock():
            return lambda: (written.result(), contenders.sync_all(folder))

    peer = contenders.TorchCheckpointing(is_blocking=False)
    with contextlib.closing(peer.manager):
        yield start, Recipe(peer).load


PEERS = {
    "stock": functools.partial(async_save, writer=dcp.FileSystemWriter),
    "stock in a process": in_a_process,
    "torch_checkpointing": torch_checkpointing,
}
WRITER, PLANNERS = f"{OURS}, our writer", f"{OURS}, our planners"
SAVERS = PEERS | {
    OURS: checkpointer,
    WRITER: functools.partial(async_save, writer=dcpfast.FastWriter),
    PLANNERS: functools.partial(
        async_save, writer=dcpfast.FastWriter, planner=dcpfast.FastSavePlanner
    ),
}


def train_beside(wait):
    """The operators that were done, and the seconds."""

    def train():
        nonlocal count
        while not stop.is_set():
            tiny.add(tiny)
            count += 1

    tiny, count, stop, started = torch.zeros(8), 0, threading.Event(), time.perf_counter()
    (thread := threading.Thread(target=train, daemon=True)).start()
    wait()
    stop.set(), thread.join()
    return count, time.perf_counter() - started


def compete(make_run, names, options):
    def turn(_name, saver):
        with empty_folder(options.disk) as root, saver(run, root) as (start, load):
            start(root / "first")()
            run.update()
            alone, waits = train_beside(lambda: time.sleep(0.3)), []
            stall = measure(lambda: waits.append(start(root / "second")), allocates=size)
            count, seconds = train_beside(waits[0])
            checked_load(load, run, root / "second")
        lost = max(seconds - count / alone[0] * alone[1], 0)
        later = {"training time lost": lost, "until it is durable": seconds}
        return {"stall": stall} | {
            work: Cost(stall.seconds + more, math.nan, math.nan) for work, more in later.items()
        }

    torch.set_num_threads(1)
    run = make_run()
    size = sum(parameter.nbytes for parameter in run.model.parameters())
    costs = take_turns({name: SAVERS[name] for name in names}, turn, options.rounds)
    return costs, place_of("disk", run)


def rows(options):
    def lora():
        return trained(BASE.cut(options.scale).module(sharded, has_lora=True))

    costs, place = on_ranks(1, compete, lambda: dense_run(options.scale), SAVERS, options)
    for call, ours, works in [
        ("Checkpointer", OURS, costs),
        ("`dcp.async_save`", WRITER, ["training time lost"]),
        ("`dcp.async_save`, our planners", PLANNERS, ["training time lost", "until it is durable"]),
    ]:
        for work in works:
            yield timed(f"{call}, {work}: {DENSE.name} and AdamW", place, costs[work], ours)
    names, work = [OURS, *PEERS], "until it is durable"
    costs, _ = on_ranks(1, compete, lora, names, options)
    yield timed(f"Checkpointer, {work}: {BASE.name}, frozen, and LoRA", "disk", costs[work])
