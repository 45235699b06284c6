"""Packs what `make gpu` needs, besides Python and torch, into one folder.

Run it with a Python that has pip and uv, as `make gpu-kit` does.
"""

import argparse
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIMIT_MIB = 50
SOURCES = [
    "pyproject.toml",
    "tests/conftest.py",
    "tests/devices",
    "tools/gpu_kit",
    "tests/support",
    "benches/contenders.py",
    "benches/gpu",
    "benches/measure.py",
]


def download(folder, python, glibc):
    """uv resolves for another Python than the one that runs it, and pip keeps the wheels whole."""
    machine, newest = platform.machine(), int(glibc.split(".")[1])
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "--quiet"]
    resolve += ["--no-header", "--no-annotate"]
    resolve += [f"--python={sys.executable}", f"--python-platform={machine}-manylinux_2_{newest}"]
    fetch = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    fetch += [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, newest + 1)]
    fetch += [f"--platform=manylinux2014_{machine}", "--no-deps", f"--dest={folder}"]
    both = [f"--python-version={python}", "--only-binary=:all:"]
    for group in ["--group=gpu-kit"], ["--group=gpu-peers", "--no-deps"]:
        pins = subprocess.check_output([*resolve, *both, *group], cwd=ROOT)
        subprocess.run([*fetch, *both, *pins.decode().split()], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--python", required=True, help="the version that will run it")
    parser.add_argument("--glibc", required=True, help="the oldest that it must run on")
    options = parser.parse_args()
    kit = options.kit
    if kit.exists():
        if not (kit / "wheels").is_dir():
            raise SystemExit(f"{kit} is not a kit, and is left alone")
        shutil.rmtree(kit)
    (kit / "wheels").mkdir(parents=True)
    shutil.copy(options.wheel, kit / "wheels")
    download(kit / "wheels", options.python, options.glibc)
    for source in SOURCES:
        (kit / source).parent.mkdir(exist_ok=True)
        if (ROOT / source).is_dir():
            shutil.copytree(
                ROOT / source, kit / source, ignore=shutil.ignore_patterns("__py*", ".*")
            )
        else:
            shutil.copy(ROOT / source, kit / source)
    (kit / "tools/gpu_kit/run.py").rename(kit / "run.py")
    size = sum(file.stat().st_size for file in kit.rglob("*")) / (1 << 20)
    if size >= LIMIT_MIB:
        raise SystemExit(f"{kit} has {size:.1f} MiB, and must have less than {LIMIT_MIB}")
    print(f"{kit}: {size:.1f} MiB. Run it with Python {options.python}: python3 {kit}/run.py")


if __name__ == "__main__":
    main()
