"""The ranks of a node share its threads, whatever has started them."""

import os

import pytest
from dcpfast._io.launchers import ranks_on_this_node

UNEVEN = {"SLURM_STEP_TASKS_PER_NODE": "8(x3),4,2(x2)", "SLURM_NTASKS_PER_NODE": "8"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1"}, 4),
        ({"LOCAL_WORLD_SIZE": "", "MPI_LOCALNRANKS": " 6"}, 6),
        (UNEVEN | {"SLURM_NODEID": "2"}, 8),
        (UNEVEN | {"SLURM_NODEID": "3"}, 4),
        (UNEVEN | {"SLURM_NODEID": "5"}, 2),
        ({"SLURM_NTASKS_PER_NODE": "3"}, 3),
        ({"LOCAL_WORLD_SIZE": "9" * 30, "MPI_LOCALNRANKS": "-2"}, 1),
    ],
)
def test_the_number_of_ranks_on_the_node(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert ranks_on_this_node() == expected
