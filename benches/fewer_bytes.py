"""What a fine-tune writes, what replicas read and stage, and a load of many experts."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import dcpfast
import torch
from dcpfast.training.checkpointer import staged
from dcpfast.training.load import replicas as passing
from dcpfast.training.save import plan, sharing
from measure import bytes_from_storage, evict, measure, on_ranks, print_table
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 2048


def model_of(layers, trained):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    model[: layers - trained].requires_grad_(False)
    return model


def saves(folder, layers, trained, shares, skip_frozen=False):
    """The median seconds from the third save on, the MB written, and the MB that changed."""
    model, seconds = model_of(layers, trained), []
    changing = [it for it in model.parameters() if it.requires_grad]
    unshared = mock.patch.object(
        staged, "Shares", lambda writes, plan, _: sharing.Shares(writes, plan)
    )
    with tempfile.TemporaryDirectory(dir=folder) as root, contextlib.ExitStack() as stack:
        if not shares:
            stack.enter_context(unshared)
        checkpointer = dcpfast.Checkpointer(root, model, every=1, keep=2, skip_frozen=skip_frozen)
        for _ in range(7):
            for parameter in changing:
                parameter.data += 1
            checkpointer.step()
            checkpointer.wait()
            seconds.append(checkpointer.stats.time_to_commit)
        checkpointer.close()
    changed = sum(it.nbytes for it in changing)
    return statistics.median(seconds[2:]), checkpointer.stats.bytes / 1e6, changed / 1e6


def bookkeeping(folder):
    """The part of a save of 3,000 small tensors that goes on looking for unchanged ones."""
    model, spent = nn.ParameterList(torch.zeros(100_000) for _ in range(3000)), []

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    history = sharing.History
    history.groups_of, history.note = timed(history.groups_of), timed(history.note)
    checkpointer = dcpfast.Checkpointer(folder / "small", model, every=1, keep=1)
    for _ in range(3):
        for parameter in model:
            parameter.data += 1
        checkpointer.step()
        checkpointer.wait()
    return sum(spent[-2:]) / checkpointer.stats.time_to_commit


def replicas(folder, layers, is_divided):
    """On each rank: the MiB of a snapshot, and a load's seconds, MiB and bytes read per byte."""
    if not is_divided:
        passing.LEAST_BYTES = plan._LEAST_SPARED = 1 << 60
    model = DistributedDataParallel(model_of(layers, layers))
    checkpointer = dcpfast.Checkpointer(root := folder / f"{is_divided}", model, every=1)
    staged_mib = measure(lambda: (checkpointer.step(), checkpointer.wait())).extra_mib
    checkpointer.close()
    evict(step := root / "step-000001")
    read = torch.tensor(-bytes_from_storage())
    load = measure(lambda: dcpfast.load(step, model))
    torch.distributed.all_reduce(read := read + bytes_from_storage())
    return staged_mib, load.seconds, load.extra_mib, read.item() / (layers * WIDTH**2 * 4)


def experts(folder, count):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
    return [
        measure(lambda it=it: it(folder / "experts", model)).seconds
        for it in (dcpfast.save, dcpfast.load)
    ]


def main(folder, scale):
    layers, rows = round(60 * scale), []
    for name, trained, *options in [
        ("5% trained, all written", layers // 20, False),
        ("5% trained", layers // 20, True),
        ("5% trained, skip_frozen", layers // 20, True, True),
        ("all trained, no search", layers, False),
        ("all trained", layers, True),
    ]:
        seconds, written, changed = on_ranks(1, saves, folder, layers, trained, *options)
        rows.append([name, f"{seconds:.2f}", f"{written:,.0f}", f"{written / changed:.2f}"])
    print_table(["", "seconds to commit", "MB written", "per byte changed"], rows)
    print(f"The search takes {on_ranks(1, bookkeeping, folder):.1%} of a save of 3,000 tensors.\n")
    rows = [
        [name, *(f"{it:.2f}" for it in on_ranks(4, replicas, folder, layers // 6, is_divided))]
        for name, is_divided in [("every rank", False), ("one rank", True)]
    ]
    print_table(["4 DDP ranks", "snapshot MiB", "load s", "load MiB", "reads per byte"], rows)
    count = round(6000 * scale)
    print(
        "{:,} experts: save {:.2f} s, load {:.2f} s".format(
            count, *on_ranks(1, experts, folder, count)
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="times the usual size")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(Path(scratch), parser.parse_args().scale)
