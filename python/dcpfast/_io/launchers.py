"""Finds out from the job's launcher how many ranks share this node."""

import os
import re

# Those of torchrun, Open MPI and MPICH. Each may itself run inside a Slurm job, so they come first.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def ranks_on_this_node() -> int:
    counts = (_number(name) for name in _LOCAL_SIZES)
    return next(filter(None, counts), 0) or _slurm_tasks() or _number("SLURM_NTASKS_PER_NODE") or 1


def _number(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def _slurm_tasks() -> int:
    """Slurm lists a step's tasks by node, as in "8(x3),4"."""
    node, layout = _number("SLURM_NODEID"), os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", layout):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 0
