"""This checkout beside another, built one. Two processes take turns at each piece of work.

git worktree add ../before REVISION && make -C ../before build
python benches/revisions.py ../before [--scale 10]
"""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory


def through_dcp(folder, count, elements, planners):
    import dcpfast
    import torch
    import torch.distributed.checkpoint as dcp

    def call(function, planner, **storage):
        function(state, planner=planner() if planners else None, **storage)

    state = {"model": {str(n): torch.ones(elements) for n in range(count)}}
    writer, reader = dcpfast.FastWriter(folder), dcpfast.FastReader(folder)
    return {
        "save": lambda: call(dcp.save, dcpfast.FastSavePlanner, storage_writer=writer),
        "load": lambda: call(dcp.load, dcpfast.FastLoadPlanner, storage_reader=reader),
    }


def training(folder, layers, width):
    import dcpfast
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, width)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    folder.mkdir()
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, folder / "a.pt")
    checkpointer = dcpfast.Checkpointer(folder / "run", model, optimizer, keep=1)
    return {
        "save": lambda: dcpfast.save(folder / "saved", model, optimizer),
        "load": lambda: dcpfast.load(folder / "saved", model, optimizer),
        "load a .pt file": lambda: dcpfast.load(folder / "a.pt", model, optimizer),
        "Checkpointer": lambda: (checkpointer.step(), checkpointer.save(), checkpointer.wait()),
    }


def tools(folder, count, elements, checkout):
    def run(program, *arguments):
        subprocess.run([checkout / "target/release" / program, *arguments], **quietly)

    source, quietly = folder / "source", {"check": True, "capture_output": True}
    through_dcp(source, count, elements, planners=False)["save"]()
    return {
        "reshard": lambda: run("reshard", source, folder / "to", "--world-size=3", "--overwrite"),
        "convert": lambda: run("dcpfast", "convert", source, folder / "a.pt", "--overwrite"),
        "verify": lambda: run("dcpfast", "verify", source),
    }


def workloads(scale, checkout):
    """By name, the medium and what sets up the work in a folder."""
    large, small = {"count": 30 * scale, "elements": 8 << 20}, {"count": 6000 * scale}
    small["elements"] = 7500
    return {
        "large tensors, disk": ("disk", functools.partial(through_dcp, **large, planners=False)),
        "large tensors, tmpfs": ("tmpfs", functools.partial(through_dcp, **large, planners=False)),
        "small tensors": ("tmpfs", functools.partial(through_dcp, **small, planners=False)),
        "small, our planners": ("tmpfs", functools.partial(through_dcp, **small, planners=True)),
        "run of large layers": ("disk", functools.partial(training, layers=8 * scale, width=2048)),
        "run of small layers": ("disk", functools.partial(training, layers=300 * scale, width=64)),
        "tools": ("disk", functools.partial(tools, **large, checkout=checkout)),
    }


def serve(pipe, checkout, name, scale, folder):
    sys.path.insert(0, str(checkout / "python"))
    warnings.simplefilter("ignore")
    operations = workloads(scale, checkout)[name][1](folder)
    pipe.send(list(operations))
    while operation := pipe.recv():
        gc.collect()
        started = time.perf_counter()
        operations[operation]()
        pipe.send(time.perf_counter() - started)
    shutil.rmtree(folder)


def compare(checkouts, name, medium, arguments):
    with TemporaryDirectory(dir=medium) as folder, contextlib.ExitStack() as stack:
        pipes = []
        for number, checkout in enumerate(checkouts):
            ours, theirs = multiprocessing.Pipe()
            job = theirs, checkout, name, arguments.scale, Path(folder, str(number))
            (process := multiprocessing.Process(target=serve, args=job)).start()
            theirs.close()
            stack.callback(process.join), stack.callback(ours.send, None)
            pipes.append(ours)
        operations, _ = (pipe.recv() for pipe in pipes)
        for operation in operations:
            times = [], []
            for turn in range(arguments.rounds + 1):
                for side in (turn % 2, 1 - turn % 2):
                    pipes[side].send(operation)
                    times[side].append(pipes[side].recv())
            other, this = (statistics.median(own[1:]) for own in times)
            ratios = sorted(b / a for a, b in list(zip(*times, strict=True))[1:])
            print(
                f"{name}: {operation} | {other:.3f} s | {this:.3f} s | "
                f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


def main():
    names = list(workloads(1, None))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout in which `make build` has run")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scale", type=int, default=1, help="times the usual size")
    parser.add_argument("--disk", type=Path, default=Path())
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    arguments = parser.parse_args()
    checkouts = arguments.other.absolute(), Path(__file__).absolute().parents[1]
    print("work | other | this | this one's time over the other's: median (range)")
    for name in arguments.only:
        compare(checkouts, name, getattr(arguments, workloads(1, None)[name][0]), arguments)


if __name__ == "__main__":
    main()
