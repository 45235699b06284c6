"""Runs one part in a process of its own, under a time limit."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from typing import NamedTuple


class Ending(NamedTuple):
    problem: str | None
    """How it ended, unless that was with status 0."""
    output: str
    seconds: float


class Launcher:
    def __init__(self, folder, environment):
        self.folder, self._environment, self._numbers = folder, environment, itertools.count()

    def run(self, arguments, limit, on_record, echo=False):
        """Runs Python, and passes on each line of JSON that it adds to the file in `--records`.

        Files and not pipes: a child of the part could hold a pipe open for ever.
        """
        if limit <= 0:
            return Ending("was not run, for lack of time", "", 0)
        started, stem = time.monotonic(), self.folder / str(next(self._numbers))
        log, records = stem.with_suffix(".log"), stem.with_suffix(".jsonl")
        records.touch()
        with open(log, "w") as sink, open(log, errors="replace") as shown, open(records) as lines:
            process = subprocess.Popen(
                [sys.executable, *arguments, f"--records={records}"],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
            unfinished = ""

            def relay():
                nonlocal unfinished
                *whole, unfinished = (unfinished + lines.read()).split("\n")
                for line in whole:
                    on_record(json.loads(line))
                if echo:
                    print(shown.read(), end="", flush=True)

            try:
                while (
                    status := _wait(process, 0.1)
                ) is None and time.monotonic() < started + limit:
                    relay()
            finally:
                _end(process)
            relay()
        if status is None:
            problem = f"was ended after its {limit:.0f} s"
        elif status < 0:
            problem = f"died of signal {-status} ({signal.strsignal(-status)})"
        else:
            problem = f"exited with status {status}" if status else None
        return Ending(problem, log.read_text(errors="replace"), time.monotonic() - started)


def _wait(process, seconds):
    """A process that is stuck in a driver may outlive even SIGKILL."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    return None


def _end(process):
    # On SIGABRT, Python's fault handler prints where each thread is.
    process.send_signal(signal.SIGABRT)
    _wait(process, 1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    _wait(process, 3)
