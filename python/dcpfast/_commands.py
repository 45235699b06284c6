"""The `reshard` and `dcpfast` scripts, which run the same code as the native executables."""

import signal
import sys

from dcpfast import _native


def _run(name: str) -> int:
    # The core takes over Ctrl-C. Python's handler would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(name, [name, *sys.argv[1:]])


def reshard() -> int:
    return _run("reshard")


def dcpfast() -> int:
    return _run("dcpfast")
