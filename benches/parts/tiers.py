"""The Checkpointer's local tier, on two nodes of one rank, beside its root in a distant bucket.

Each node is a folder in tmpfs, and each resume has fresh processes.
"""

import contextlib

import dcpfast
import torch.distributed as dist
from contenders import Raw, rank
from contest import empty_folder, place_of
from measure import measure, on_ranks, take_turns
from models import DENSE, checksums_of, dense_run, erase, tensors_of
from report import OURS, RAW, timed
from support.s3_server import BUCKET
from throttle import DISTANT, bucket

RANKS, ROOT = 2, f"s3://{BUCKET}/run"
THE_ROOT, ONE_LOST = f"our root, in a {DISTANT}", f"{OURS}, with a node lost"


def saves(options):
    def turn(name, _):
        run.update()
        if name == THE_ROOT:
            saver.step(), saver.wait()
        save = saver.step if name == OURS else saver.save
        return {"save": measure(lambda: (save(), saver.wait()), allocates=size)}

    run, node = dense_run(options.scale), options.tmpfs / f"node{rank()}"
    size = sum(tensor.nbytes for tensor in tensors_of(run))
    with contextlib.closing(
        dcpfast.Checkpointer(ROOT, *run, keep=1, local=node, local_every=1)
    ) as saver:
        costs = take_turns(dict.fromkeys([OURS, THE_ROOT]), turn, options.rounds)["save"]
        # Both tiers end with the same values, and the nodes with the newer step.
        saver.save(), saver.wait(), saver.step()
    dist.all_gather_object(checksums := [None] * RANKS, hash(tuple(checksums_of(run))))
    return costs, place_of("tmpfs", run), checksums


def resume(nodes, checksums, options):
    erase(run := dense_run(options.scale))
    local = nodes and options.tmpfs / nodes[rank()]
    with contextlib.closing(dcpfast.Checkpointer(ROOT, *run, local=local)) as saver:
        cost = measure(saver.resume)
    assert saver.report.tier == ("local" if nodes else "root")
    assert hash(tuple(checksums_of(run))) == checksums[rank()]
    return cost


def raw_read(options):
    state = dict(enumerate(tensors_of(dense_run(options.scale))))
    raw = Raw(Raw.buffer_for(state), 1, 1 << 20, direct=False)
    with empty_folder(options.tmpfs) as folder:
        raw.save(state, folder)
        return measure(lambda: raw.load(state, folder))


def rows(options):
    def turn(_name, call):
        return {"resume": on_ranks(RANKS, *call, options)}

    title = f"{DENSE.name} and AdamW"
    with bucket(options.disk, is_distant=True):
        costs, place, checksums = on_ranks(RANKS, saves, options)
        yield timed(f"Local tier, a save with its copies: {title}", place, costs)
        nodes = {OURS: ["node0", "node1"], ONE_LOST: ["new", "node1"], THE_ROOT: None}
        calls = {name: [resume, own, checksums] for name, own in nodes.items()}
        calls[f"{RAW} I/O"] = [raw_read]
        costs = take_turns(calls, turn, options.rounds)["resume"]
    yield timed(f"Local tier, `resume()`: {title}", place, costs, against=RAW)
    yield timed(f"Local tier, `resume()` with a node lost: {title}", place, costs, ONE_LOST)
