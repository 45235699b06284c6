"""The kit calls a job passed only if it met its fault and then resumed exactly."""

import os
import sys

import pytest
from gpu_kit.jobs import part
from gpu_kit.jobs.catalog import JOBS
from gpu_kit.jobs.verdict import problem_of_first, problem_of_resumed
from gpu_kit.processes import Launcher
from gpu_kit.report import Report

GOOD = {"met_fault": True, "expected": "a", "found": "a", "start": 6}


@pytest.mark.parametrize(
    ("name", "statuses", "last_said", "problem"),
    [
        ("ddp-oom-one", [1, 1], {}, "ended before its fault"),
        ("ddp-oom-one", [0, 0], GOOD, "statuses [0, 0]"),
        ("fsdp2-workers-sigterm", [143, 1], GOOD, "statuses [143, 1]"),
        (
            "ddp-oom-one",
            [1, 1],
            GOOD | {"at_fault": "e", "after_each": "abcdef"},
            "before any load",
        ),
    ],
)
def test_a_job_must_end_by_its_fault(name, statuses, last_said, problem):
    assert problem_of_first(JOBS[name], [143, 143], [GOOD, GOOD]) is None
    assert problem in problem_of_first(JOBS[name], statuses, [GOOD, last_said])


@pytest.mark.parametrize(
    ("statuses", "said", "problem"),
    [
        ([0, 1], [GOOD, GOOD], "statuses [0, 1]"),
        ([0, 0], [GOOD | {"start": 4}] * 2, "resumed at [4]"),
        ([0, 0], [GOOD, GOOD | {"found": "b"}], "ranks [1] ended on other bits"),
        ([0, 0], [GOOD, GOOD | {"loaded": "e", "after_each": "abcdef"}], "rank 1 loaded other"),
    ],
)
def test_a_job_must_resume_at_its_step_and_end_on_the_same_bits(statuses, said, problem):
    assert problem_of_resumed(JOBS["ddp-oom-one"], [0, 0], [GOOD, GOOD]) is None
    assert problem in problem_of_resumed(JOBS["ddp-oom-one"], statuses, said)


def test_a_job_with_no_card_is_skipped_and_the_part_does_not_pass(tmp_path):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    launcher = Launcher(tmp_path, os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""})
    report = Report(tmp_path / "report.md", is_simulated=False)
    part.run(["hsdp-kill"], "cuda", launcher, report, seconds=200)
    report.finish()
    assert "| `hsdp-kill` | skipped: there is no card |" in report.file.read_text()
    assert report.problems() == ["Jobs: No job passed"]
