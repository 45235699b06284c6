"""Runs one job, and records its outcome."""

import argparse
import gc
import importlib.util
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from . import frameworks, ranks, training, verdict
from .catalog import JOBS

# Every job stays on this machine, and computes the same bits each time.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def obstacle(job, device_type):
    """Why the job cannot run here, if it cannot."""
    packages = job.packages
    if device_type == "cuda":
        if not torch.cuda.is_available():
            return "there is no card"
        if not torch.distributed.is_nccl_available():
            return "this torch has no NCCL"
        if {"compiled", "graphs"} & {*job.features}:
            packages += ("triton",)
            if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
                return "torch.compile needs a C compiler"
    absent = [package for package in packages if not importlib.util.find_spec(package)]
    return f"it needs {' and '.join(absent)}" if absent else None


def outcome_of(job, device_type, folder):
    if reason := obstacle(job, device_type):
        return "skipped", reason
    kind = frameworks if job.packages else training
    phases = (kind.first, verdict.problem_of_first), (kind.resumed, verdict.problem_of_resumed)
    for phase, problem_of in phases:
        print(f"-- {job.name}: {phase.__name__}", flush=True)
        statuses = ranks.run(phase, job, device_type, folder)
        said = [ranks.said(folder, rank) for rank in range(job.world_size)]
        if reasons := [facts["obstacle"] for facts in said if "obstacle" in facts]:
            return "skipped", reasons[0]
        if problem := problem_of(job, statuses, said):
            return "failed", problem
    sharing = ", with its ranks on one card" if ranks.shares_cards(job, device_type) else ""
    return "passed", f"from step {said[0]['start']}{sharing}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--records", type=argparse.FileType("a"), required=True)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    # No collection, here or in a forked rank, need walk torch's objects.
    gc.freeze()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        # Inductor chooses kernels by timing them. Another job's choices would add in another order.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "kernels").resolve())
        outcome, text = outcome_of(JOBS[options.job], options.device, Path(folder).resolve())
    record = {"test": options.job, "outcome": outcome, "text": text}
    print(json.dumps(record), file=options.records, flush=True)


if __name__ == "__main__":
    main()
