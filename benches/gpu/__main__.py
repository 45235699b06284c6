"""Runs one part of the benchmark, as `make gpu` does.

PYTHONPATH=benches python -m gpu PART [--device cuda] [--size 8]
"""

import argparse
import math
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from dcpfast import _native

from . import loaders, stalls, transfers
from .bench import Bench

PARTS = {
    "stalls": stalls.compare,
    "loaders": loaders.compare,
    "memory": transfers.in_memory,
    "small": transfers.small_tensors,
    "disk": transfers.on_disk,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--size", type=float, default=8, help="of the state, in GB")
    parser.add_argument("--repeats", type=int, default=5, help="at most")
    parser.add_argument("--until", type=float, default=math.inf, help="the Unix time to end by")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, help="a folder in memory")
    parser.add_argument("--records", type=Path, help="add each result to this file, as JSON")
    options = parser.parse_args()
    if _native.DEBUG_BUILD:
        raise SystemExit("this is a debug build; run `make build`")
    if options.device == "sim":
        from support import simulator

        simulator.install()
    warnings.filterwarnings("ignore", "torch.distributed is|Detected an existing checkpoint")
    with (
        TemporaryDirectory(dir=options.disk) as disk,
        TemporaryDirectory(dir=options.tmpfs or options.disk) as tmpfs,
    ):
        bench = Bench(options, Path(disk), options.tmpfs and Path(tmpfs))
        PARTS[options.part](bench)
    raise SystemExit(bench.has_failed)


# A peer that writes from another process imports this file there.
if __name__ == "__main__":
    main()
