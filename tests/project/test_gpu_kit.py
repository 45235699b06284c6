"""The kit's runner goes on after whatever a test does, and its report says what happened."""

import os
import time
from pathlib import Path

import pytest
from gpu_kit import suite
from gpu_kit.processes import Launcher
from gpu_kit.report import Report

CONFTEST = "def pytest_addoption(parser): parser.addoption('--device')"
POISON = """
    def broken(): raise RuntimeError("CUDA error")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=broken)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    broken()
"""
FILE = """
import os, sys, time, types
def test_before(): pass
def test_bad(): {}
def test_after(): assert "torch" not in sys.modules
"""


@pytest.fixture
def launcher(tmp_path):
    tools = str(Path(__file__).parents[2] / "tools")
    environment = {"PYTHONPATH": tools, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Launcher(tmp_path, {**os.environ, **environment, "PYTHONFAULTHANDLER": "1"})


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path / "report.md", is_simulated=False)


def run_files(launcher, report, **files):
    folder = launcher.folder / "suite"
    folder.mkdir()
    for name, text in {"conftest": CONFTEST, **files}.items():
        (folder / f"{name}.py").write_text(text)
    suite.run(folder, "sim", launcher, report, seconds=20)
    report.finish()
    return report.file.read_text()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("assert 1 == 2", "assert 1 == 2"),
        ("os.abort()", "died of signal 6"),
        ("os._exit(0)", "exited with status 0"),
        ("time.sleep(100)", "Timeout"),
        (POISON, "CUDA error"),
    ],
    ids=["fails", "crashes", "exits", "hangs", "poisons"],
)
def test_a_bad_test_costs_no_other_result(launcher, report, body, said):
    text = run_files(launcher, report, test_a=FILE.format(body), test_b=FILE.format("pass"))
    assert [problem.split("/")[-1] for problem in report.problems()] == [
        "test_a.py::test_bad failed"
    ]
    assert "5 passed, 1 failed." in text
    assert said in text


@pytest.mark.parametrize("source", ["import nothing_of_this_name", "import time; time.sleep(100)"])
def test_a_file_that_cannot_be_imported_fails_alone(launcher, report, source):
    text = run_files(launcher, report, test_a=source, test_b=FILE.format("pass"))
    (problem,) = report.problems()
    assert "test_a.py" in problem
    assert "3 passed." in text


@pytest.mark.parametrize(
    ("others", "has_passed"), [({}, False), ({"test_b": "def test(): 0"}, True)]
)
def test_skips_alone_do_not_pass(launcher, report, others, has_passed):
    skip = "import pytest; pytest.skip('no second card', allow_module_level=True)"
    assert "no second card" in run_files(launcher, report, test_a=skip, **others)
    assert (not report.problems()) == has_passed


def test_a_part_that_hangs_keeps_its_figures_and_shows_where(launcher, report):
    script = """
import json, sys, time
with open(sys.argv[1].split("=")[1], "a") as file:
    print(json.dumps({"figure": ["save", "1 GB/s", "0.5x", ">= 0.9x", "MISSED"]}), file=file)
def stuck(): time.sleep(100)
stuck()
"""
    section, started = report.section("Part"), time.monotonic()
    section.end(launcher.run(["-c", script], 2, section.add))
    assert time.monotonic() - started < 20
    text = report.file.read_text()
    assert "| save | 1 GB/s |" in text
    assert "in stuck" in text
    assert report.problems() == [
        "The run has not finished",
        "Part: The process was ended after its 2 s",
        "Part: save: 0.5x, and the target is: >= 0.9x",
    ]
