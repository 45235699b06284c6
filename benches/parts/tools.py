"""Each command of the binaries, on a stock checkpoint of four ranks, from a cold cache.

A command's time includes its start. A peer in Python has torch imported already.
"""

import functools
import itertools
import mmap
import os
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dcpfast
import torch.distributed.checkpoint as dcp
from contenders import sync_all
from contest import Recipe, empty_folder
from measure import evict, measure, on_ranks, status_mib, take_turns
from models import DENSE, dense_run
from report import OURS, timed
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

BIN = Path(__file__).parents[2] / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
BLOCK = 4 << 20


def save_sources(steps, scale):
    run = dense_run(scale)
    for step in steps:
        dcp.save(Recipe(None).state_of(run), checkpoint_id=step)


def command(program, *arguments):
    """Returns its peak MiB, which is polled, since a child's own count starts at its parent's."""
    with subprocess.Popen([program, *arguments], stdout=subprocess.DEVNULL) as process:
        end, peak = os.pidfd_open(process.pid), float("nan")
        while not select.select([end], [], [], 0.01)[0]:
            peak = status_mib("VmHWM", process.pid) or peak
        os.close(end)
    assert process.returncode == 0, process.args
    return peak


def raw_read(*folders):
    """Each file has two threads, which take its blocks in turn."""

    def read(path, start):
        with mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            for offset in range(start, path.stat().st_size, 2 * BLOCK):
                os.preadv(file, [buffer], offset)
            os.close(file)

    files = [file for folder in folders for file in folder.glob("*.distcp") for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, files, itertools.cycle([0, BLOCK])))


def read_metadata(*folders):
    for folder in folders:
        dcp.FileSystemReader(folder).read_metadata(), os.listdir(folder)


def contests(old, new, out):
    """For each, our arguments and the peers. The sources are alike, and so is every result."""
    cp = {"cp": lambda: command("cp", "-r", "--reflink=never", new, out)}
    raw = {"a raw read": lambda: raw_read(new)}
    metadata = {"torch's read_metadata": lambda: read_metadata(new)}
    to_torch = {"dcp_to_torch_save": lambda: dcp_to_torch_save(new, out)}
    pt, safetensors = out.with_suffix(".pt"), out.with_suffix(".safetensors")
    return {
        "`reshard` to 3 ranks": ([new, out, "--world-size=3"], cp),
        "`dcpfast copy`": ([new, out], cp),
        "`dcpfast average` of two": (
            [old, new, out],
            {"a raw read and cp": lambda: (raw_read(old), cp["cp"]())},
        ),
        "`dcpfast convert` to .pt": ([new, pt], to_torch),
        "`dcpfast convert` to safetensors": (
            [new, safetensors, "--exclude=*param_groups*"],
            to_torch,
        ),
        "`dcpfast verify`": ([new], raw),
        "`dcpfast latest`": ([new.parent], raw),
        "`dcpfast diff`": ([old, new], {"a raw read": lambda: raw_read(old, new)}),
        "`dcpfast inspect`": ([new], metadata),
        "`dcpfast ls`": ([new.parent], {"torch's read_metadata": lambda: read_metadata(old, new)}),
        "`dcpfast clean`": ([new], metadata),
    }


def rows(options):
    def turn(name, call):
        with empty_folder(options.disk) as folder:
            evict(new.parent)
            peaks = []
            cost = measure(lambda: (peaks.append(call()), sync_all(folder)), allocates=size)
            for result in folder.iterdir() if name == OURS else ():
                assert dcpfast.diff(new, result, exclude="*param_groups*")["identical"]
        return {"run": cost._replace(extra_mib=peaks[0]) if name == OURS else cost}

    old, new = (options.disk / f"run/step-{n}" for n in (1, 2))
    on_ranks(4, save_sources, [old, new], options.scale)
    size = sum(file.stat().st_size for file in new.iterdir())
    for work, (arguments, peers) in contests(old, new, options.disk / "checkpoint/out").items():
        program, *verb = work.split("`")[1].split()
        ours = functools.partial(command, BIN / program, *verb, *arguments)
        costs = take_turns({OURS: ours, **peers}, turn, options.rounds)["run"]
        yield timed(f"{work}: {DENSE.name} and AdamW", f"disk, {size / 1e6:,.0f} MB", costs)
