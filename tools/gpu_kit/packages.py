"""Unpacks the kit's wheels, with no installer, and gives the environment that finds them."""

import importlib.util
import os
import sys
import zipfile
from pathlib import Path


def prepare(kit, folder):
    packages = folder / "packages"
    for wheel in (kit / "wheels").glob("*.whl"):
        name, *_, abi, _ = wheel.stem.split("-")
        # The machine's torch may have been built for the machine's numpy.
        if name == "numpy" and importlib.util.find_spec(name):
            continue
        if abi in ("none", "abi3", "cp{}{}".format(*sys.version_info)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        else:
            print(f"{wheel.name} is for another Python, so this one must have its own {name}.")
    paths = [packages, *packages.glob("*.data/*lib")]
    paths += [kit / "tools", kit / "tests", kit / "benches", os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        # The machine's own plug-ins and options are not ours to test.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    # A torch that is read-only and has no bytecode would be compiled again in every process.
    if (torch := importlib.util.find_spec("torch")) and not Path(torch.cached or "").is_file():
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    return environment
