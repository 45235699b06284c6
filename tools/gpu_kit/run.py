"""Runs the device tests, the jobs and the benchmark, and writes one report.

This is the kit's entry: `make gpu-kit` moves it to the top. It needs Python and torch. It exits
with 0 if no test or job failed, every part ran and every target was met.
"""

import argparse
import contextlib
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

KIT = Path(__file__).resolve().parent
sys.path.insert(0, str(KIT / "tools"))

from gpu_kit import packages, suite  # noqa: E402
from gpu_kit.jobs import part as jobs  # noqa: E402
from gpu_kit.jobs.catalog import JOBS  # noqa: E402
from gpu_kit.processes import Launcher  # noqa: E402
from gpu_kit.report import Report  # noqa: E402

# Each part's title, and its weight in the time left. The disk can use whatever the others leave.
BENCHMARKS = {
    "stalls": ("Training time lost to a background save", 12),
    "loaders": ("Weights onto the device", 8),
    "memory": ("Saves and loads in /dev/shm", 5),
    "small": ("Small tensors", 2),
    "disk": ("Saves and loads on the disk", 10),
}
# The same for the three kinds of part.
WEIGHTS = {"tests": 3, "jobs": 4, "benchmarks": 4}


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ["tests", "jobs", *BENCHMARKS]
    parser.add_argument("--device", choices=["cuda", "sim", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for gpu-report.md")
    parser.add_argument("--dir", type=Path, default=Path(), help="scratch, on the disk to measure")
    parser.add_argument("--size", type=float, default=8, help="of the state, in GB")
    parser.add_argument("--repeats", type=int, default=5, help="of a measurement, at most")
    parser.add_argument("--budget", type=float, default=900, help="seconds for the whole run")
    parser.add_argument("--only", nargs="+", choices=parts, help="parts to run")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS], metavar="JOB")
    options = parser.parse_args()
    options.only = options.only or (["jobs"] if options.device == "cpu" else parts)
    if options.device == "cpu" and options.only != ["jobs"]:
        parser.error("only the jobs run with --device cpu")
    if min(options.size, options.repeats, options.budget) <= 0:
        parser.error("--size, --repeats and --budget must be above 0")
    return options


@contextlib.contextmanager
def scratch(parent):
    """A folder of ours in `parent`, or None if there can be none."""
    try:
        folder = tempfile.TemporaryDirectory("", "dcpfast-gpu-", parent, ignore_cleanup_errors=True)
    except OSError:
        yield None
    else:
        with folder as name:
            yield Path(name).resolve()


def run_benchmark(name, launcher, report, options, tmpfs, seconds, limit):
    section = report.section(BENCHMARKS[name][0])
    with scratch(launcher.folder) as disk, scratch(tmpfs or disk) as memory:
        arguments = ["-m", "gpu", name, f"--device={options.device}", f"--size={options.size}"]
        arguments += [f"--repeats={options.repeats}", f"--until={time.time() + seconds}"]
        arguments += [f"--disk={disk}", *([f"--tmpfs={memory}"] if tmpfs else [])]
        ending = launcher.run(arguments, limit, section.add, echo=True)
    section.end(ending)


def run_parts(launcher, report, options, tmpfs, end):
    section = report.section("The machine")
    probe = ["-m", "gpu_kit.machine", options.device]
    section.end(launcher.run(probe, options.budget / 5, section.add, echo=True))
    names = [name for name in BENCHMARKS if name in options.only]
    waiting = {*options.only, *(["benchmarks"] if names else [])} & {*WEIGHTS}

    def seconds_for(kind):
        share = WEIGHTS[kind] / sum(WEIGHTS[other] for other in waiting)
        waiting.remove(kind)
        return share * (end - time.monotonic())

    if "tests" in waiting:
        suite.run(KIT / "tests/devices", options.device, launcher, report, seconds_for("tests"))
    if "jobs" in waiting:
        device_type = "cuda" if options.device == "cuda" else "cpu"
        jobs.run(options.jobs, device_type, launcher, report, seconds_for("jobs"))
    while names:
        left = end - time.monotonic()
        share = left * BENCHMARKS[names[0]][1] / sum(BENCHMARKS[name][1] for name in names)
        # A part aims for its share. It is ended only once it has taken half of the others' too.
        limit = min(2 * share, (left + share) / 2)
        run_benchmark(
            names.pop(0), launcher, report, options, tmpfs, min(share, 0.9 * limit), limit
        )


def main():
    options = parse()
    end = time.monotonic() + options.budget
    # A core file would hold the whole state, and take minutes to write.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for folder in (options.out, options.dir):
        folder.mkdir(parents=True, exist_ok=True)
    report = Report(options.out / "gpu-report.md", is_simulated=options.device == "sim")
    with scratch(options.dir) as folder, scratch("/dev/shm") as tmpfs:
        if folder is None:
            raise SystemExit(f"cannot write in {options.dir.resolve()}: name another with --dir")
        run_parts(Launcher(folder, packages.prepare(KIT, folder)), report, options, tmpfs, end)
    report.finish()
    print(f"\n{report.summary()}\nThe report is {report.file}")
    return 1 if report.problems() else 0


if __name__ == "__main__":
    sys.exit(main())
