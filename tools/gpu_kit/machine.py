"""Describes the machine for the report. It has its own process, since a bad driver can hang."""

import argparse
import importlib
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch
from measure import available_memory


def card(device):
    if device == "cpu":
        return "the CPU alone"
    if device == "sim":
        from support import simulator

        simulator.install()
    name = getattr(torch, device).get_device_name(0)
    # A name does not show that this torch has kernels for the card.
    torch.ones(2, device=device).sum().item()
    if device == "sim":
        return name
    total = torch.cuda.get_device_properties(0).total_memory
    return f"{name}, {total / (1 << 30):.0f} GiB; {torch.cuda.device_count()} visible"


def driver():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).splitlines()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        file = Path("/proc/driver/nvidia/version")
        return file.read_text().splitlines()[0] if file.exists() else "none found"


def storage(folder):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    kinds = {Path(point): kind for _, point, kind, *_ in mounts}
    kind = next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "unknown")
    return f"{kind}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free"


def facts(device):
    """What is likeliest to fail comes last."""
    yield "Python", platform.python_version()
    yield "torch", f"{torch.__version__}, for CUDA {torch.version.cuda}"
    yield "Driver", driver()
    yield "System", platform.platform()
    cores = len(os.sched_getaffinity(0))
    yield "Host", f"{cores} cores, {available_memory() / 1e9:.0f} GB of memory available"
    yield "Disk", storage(Path.cwd())
    if Path("/dev/shm").is_dir():
        yield "/dev/shm", storage(Path("/dev/shm"))
    yield "Card", card(device)
    for package in ("numpy", "safetensors", "dcpfast"):
        yield package, importlib.import_module(package).__version__


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--records", type=argparse.FileType("a"), required=True)
    options = parser.parse_args()
    for name, value in facts(options.device):
        print(f"{name}: {value}")
        print(json.dumps({"fact": [name, value]}), file=options.records, flush=True)


if __name__ == "__main__":
    main()
