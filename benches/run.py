"""Times what users call, beside the fastest peer, and prints the worst ratio first.

Run it as `make bench`, with ARGS for the arguments. The table goes to the standard output, and each
row also goes to the standard error and to a file as soon as it is measured.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import report

ROOT = Path(__file__).absolute().parents[1]
PARTS = {
    "plugin": ("parts.plugin", None),
    "training": ("parts.training", None),
    "background": ("parts.background", None),
    "overhead": ("parts.overhead", None),
    "tools": ("parts.tools", None),
    "hub": ("parts.hub", "libraries"),
    "subclasses": ("parts.subclasses", "libraries"),
    "bucket": ("parts.bucket", "stores"),
    "tiers": ("parts.tiers", "stores"),
    "titan": ("frameworks.titan", "frameworks"),
    "trainer": ("frameworks.trainer", "frameworks"),
    "lightning": ("frameworks.lightning", "frameworks"),
    "megatron": ("frameworks.megatron", "megatron"),
    "scale": ("scale", None),
}
"""Each part's module, and the environment that it needs if that is not this one."""


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--scale", type=float, default=1, help="times the usual size")
    parser.add_argument("--rounds", type=int, default=3, help="of which a figure is the median")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--results", type=Path, default=ROOT / "target/bench", help="their folder")
    parser.add_argument("--report", action="store_true", help="only print the earlier results")
    parser.add_argument("--chart", type=Path, help="draw the README's chart into this file")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")
    return options


def results_of(name, options):
    return options.results / f"{name}-{options.scale:g}.jsonl"


def measure_part(name, options):
    import dcpfast
    from support.offline import stay_offline

    if dcpfast._native.DEBUG_BUILD:
        raise SystemExit("this is a debug build; run `make build`")
    stay_offline()
    # Some are imported when first used, and no turn should pay for that.
    for entry in dcpfast.__all__:
        getattr(dcpfast, entry)
    for row in importlib.import_module(PARTS[name][0]).rows(options):
        report.append(results_of(name, options), row)
        print(report.line(row), flush=True)


def launch_part(name, options):
    """Returns whether it succeeded. Its scratch folders go, however it ends."""
    options.results.mkdir(parents=True, exist_ok=True)
    results_of(name, options).unlink(missing_ok=True)
    python, started = sys.executable, time.monotonic()
    if venv := PARTS[name][1]:
        python = Path(sys.prefix).with_name(f".venv-{venv}") / "bin/python"
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("python", "tests"))
    environment = os.environ | {"PYTHONPATH": paths}
    with (
        results_of(name, options).with_suffix(".log").open("w") as log,
        TemporaryDirectory(prefix="bench-", dir=options.disk.absolute()) as disk,
        TemporaryDirectory(prefix="bench-", dir=options.tmpfs.absolute()) as tmpfs,
    ):
        command = [
            python,
            __file__,
            *sys.argv[1:],
            "--inside",
            name,
            "--disk",
            disk,
            "--tmpfs",
            tmpfs,
        ]
        try:
            subprocess.run(command, env=environment, stdout=2, stderr=log, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            ending = Path(log.name).read_text(errors="replace")[-3000:]
            print(ending, f"{name} failed: {error}", f"See {log.name}", sep="\n", file=sys.stderr)
            return False
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return True


def main(options):
    names, succeeded = options.parts or list(PARTS), {}
    try:
        for name in () if options.report else names:
            succeeded[name] = False
            succeeded[name] = launch_part(name, options)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    shown = names if options.report else succeeded
    print(report.table(row for name in shown for row in report.read(results_of(name, options))))
    if options.chart:
        importlib.import_module("chart").draw(
            report.read(results_of("plugin", options)), options.chart
        )
    if failed := [name for name, is_whole in succeeded.items() if not is_whole]:
        raise SystemExit(f"\nThese parts did not finish, and rows are missing: {', '.join(failed)}")


if __name__ == "__main__":
    arguments = parse()
    if arguments.inside:
        measure_part(arguments.inside, arguments)
    else:
        main(arguments)
