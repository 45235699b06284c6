"""A pytest plug-in that records each test as it starts and ends, so that a crash loses nothing."""

import json
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--records", type=Path)
    parser.addoption("--done", type=Path, help="a JSON list of the tests to leave out")


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config.option.records, config.option.done))


class Recorder:
    def __init__(self, file, done):
        self._file, self._done = file, set(json.loads(done.read_text()))
        self._outcome, self._text = "passed", ""

    def _record(self, **record):
        with open(self._file, "a") as file:
            print(json.dumps(record), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self._done]
        self._record(collected=[item.nodeid for item in items])

    def pytest_collectreport(self, report):
        if report.skipped:
            self._record(test=report.nodeid, outcome="skipped", text=report.longrepr[2])

    def pytest_runtest_logstart(self, nodeid):
        self._outcome, self._text = "passed", ""
        self._record(started=nodeid)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._outcome = "failed"
            self._text += f"{report.longreprtext}\n{report.capstderr}"
        elif report.skipped and self._outcome != "failed":
            self._outcome = "skipped"
            is_expected = hasattr(report, "wasxfail")
            self._text = f"known to fail: {report.wasxfail}" if is_expected else report.longrepr[2]

    def pytest_runtest_logfinish(self, nodeid):
        self._record(test=nodeid, outcome=self._outcome, text=self._text)
        if self._outcome == "failed" and (torch := sys.modules.get("torch")):
            # After a fault in a kernel, every later test of this process would fail too.
            try:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            except RuntimeError:
                pytest.exit("the CUDA context is broken")
