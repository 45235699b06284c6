"""The tools beside their peers, on a checkpoint of 8 ranks.

Contenders take turns, each with the source evicted from the page cache, and each that writes ends
with its result on disk.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import FastWriter
from measure import evict, on_ranks, print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

BIN = Path(__file__).parents[1] / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
WRITERS = {"stock": dcp.FileSystemWriter, "ours": FastWriter}
RANKS = 8
WIDTH = 2048

# A child's peak memory starts at its parent's, so a process without torch starts each contender.
LAUNCH = """
import resource, subprocess, sys, time
started = time.perf_counter()
said = subprocess.run(sys.argv[1], shell=True, check=True, stdout=subprocess.PIPE).stdout.split()
seconds = float(said[-1]) if said[-2:-1] == [b"seconds"] else time.perf_counter() - started
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
# These two time themselves, which leaves out the start of Python and the import of torch.
RAW_READ = """
import concurrent.futures, mmap, os, sys, time
def read(name):
    file = os.open(name, os.O_RDONLY | os.O_DIRECT)
    buffer = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    while os.readv(file, [buffer]) == len(buffer):
        pass
started = time.perf_counter()
list(concurrent.futures.ThreadPoolExecutor(8).map(read, sys.argv[1:]))
print("seconds", time.perf_counter() - started)
"""
TORCH_CONVERT = """
import os, sys, time
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
started = time.perf_counter()
dcp_to_torch_save(*sys.argv[1:])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
print("seconds", time.perf_counter() - started)
"""


def save_source(folder, gigabytes, writer):
    """Three tenths of it are one tensor; the rest are layers of four matrices and a norm."""
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(dist.get_rank())

    def sharded(rows, *rest):
        return DTensor.from_local(torch.rand(rows // RANKS, *rest), mesh, [Shard(0)])

    elements = int(gigabytes * 1e9 / 4)
    layer = {f"w{n}": sharded(WIDTH, WIDTH) for n in range(4)} | {"norm": sharded(WIDTH)}
    layers = {str(n): layer for n in range(round(0.7 * elements / (4 * WIDTH**2)))}
    state = {"embed": sharded(int(0.3 * elements / WIDTH), WIDTH), "layers": layers, "step": 1}
    dcp.save(state, storage_writer=WRITERS[writer](folder))


def contests(source, out):
    """Shell commands by name. The first of each contest is the peer."""
    source, out, tools, python = (shlex.quote(str(it)) for it in (source, out, BIN, sys.executable))
    cp = f"cp -r --reflink=never {source} {out}/new && sync -f {out}"
    reshard = f"{tools}/reshard {source} {out}/new --world-size 3"
    convert = f"{tools}/dcpfast convert {source} {out}/new"
    torch_convert = f"{python} -W ignore -c {shlex.quote(TORCH_CONVERT)} {source} {out}/new.pt"
    return {
        "reshard": {
            "cp -r, sync": cp,
            "reshard to rows": reshard,
            "reshard to columns": f"{reshard} --place '*=-1'",
            "reshard to bf16": f"{reshard} --dtype bf16",
        },
        "copy": {
            "cp -r, sync": cp,
            "copy": f"{tools}/dcpfast copy {source} {out}/new",
        },
        "average": {
            "cat one, cp -r the other, sync": f"cat {source}-2/*.distcp > /dev/null && {cp}",
            "cp -r one, sync": cp,
            "average of two": f"{tools}/dcpfast average {source} {source}-2 {out}/new",
        },
        "verify": {
            "raw read": f"{python} -S -c {shlex.quote(RAW_READ)} {source}/*.distcp",
            "cat": f"cat {source}/*.distcp > /dev/null",
            "verify": f"{tools}/dcpfast verify {source}",
        },
        "convert": {
            "dcp_to_torch_save": torch_convert,
            "convert to .pt": f"{convert}.pt",
            "convert to .safetensors": f"{convert}.safetensors --exclude step",
        },
    }


def run(command, source, out, warm):
    """Seconds, and peak MiB."""
    out.mkdir()
    for folder in source.parent.glob(f"{source.name}*"):
        evict(folder)
    if warm:
        subprocess.run(["cat", *source.iterdir()], stdout=subprocess.DEVNULL, check=True)
    os.sync()
    try:
        printed = subprocess.check_output([sys.executable, "-S", "-c", LAUNCH, command])
    finally:
        shutil.rmtree(out)
    return tuple(map(float, printed.split()))


def main(folder, args):
    source, out = folder / f"{args.writer}-{args.gb:g}GB", folder / "out"
    if not source.exists():
        on_ranks(RANKS, save_source, source, args.gb, args.writer)
    if "average" in args.only and not Path(f"{source}-2").exists():
        on_ranks(RANKS, save_source, f"{source}-2", args.gb, args.writer)
    size = sum(file.stat().st_size for file in source.iterdir()) / 1e9
    rows = []
    for contest in args.only if args.rounds else ():
        commands = contests(source, out)[contest]
        runs = {name: [] for name in commands}
        for _ in range(args.rounds):
            for name, command in commands.items():
                runs[name].append(run(command, source, out, args.warm))
        peer = None
        for name, results in runs.items():
            times, peaks = zip(*results, strict=True)
            median = statistics.median(times)
            peer = peer or median
            spread = f"{median:.2f} ({min(times):.2f} to {max(times):.2f})"
            rows.append([name, spread, f"{peer / median:.2f}x", f"{max(peaks):.0f}"])
    print(f"{size:.2f} GB, writer: {args.writer}, cache: {'warm' if args.warm else 'cold'}\n")
    print_table(["", "seconds", "speed", "peak MiB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="0 only makes the source")
    parser.add_argument("--writer", choices=WRITERS, default="stock")
    parser.add_argument("--warm", action="store_true", help="start with the source in the cache")
    names = list(contests("", ""))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--dir", type=Path, help="keep the source here, for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(arguments.dir or Path(scratch), arguments)
