"""Describes all that a program can depend on: names, arguments, flags and JSON fields.

`python tests/compat/interface.py > tests/compat/released_interface.json` records a release.
"""

import dataclasses
import importlib
import inspect
import json
import re
import tempfile
import warnings
from pathlib import Path

import dcpfast
import torch
from support import checkpoints, commands

MODULES = [
    "dcpfast",
    "dcpfast.errors",
    "dcpfast.integrations.patching",
    "dcpfast.stats",
    "dcpfast.tools",
    "dcpfast.training.loading",
    "dcpfast.training.report",
    "dcpfast.training.saving",
]
# Pickles and installed scripts name these.
PRIVATE = {
    "dcpfast._commands": ["dcpfast", "reshard"],
    "dcpfast._inert": ["inert_class"],
    "dcpfast._lazy": ["Columns", "LazyTensor", "StorageTable"],
    "dcpfast._native": ["Table"],
}
COMMANDS = ["reshard", "inspect", "verify", "diff", "convert", "clean"]


def public_objects():
    for name in MODULES:
        module = importlib.import_module(name)
        defined = [n for n, it in vars(module).items() if getattr(it, "__module__", "") == name]
        for attribute in getattr(module, "__all__", defined):
            if not attribute.startswith("_"):
                yield f"{name}:{attribute}", getattr(module, attribute)


def parameters(function):
    """Of each, its name, its kind, and its default if it has one."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, *[repr(p.default)] * (p.default is not p.empty)] for p in found]


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("dcpfast")


def describe_python():
    signatures, members, bases = {}, {}, {}
    for name, thing in public_objects():
        if not inspect.isclass(thing):
            signatures[name] = parameters(thing)
            continue
        own = {n: it for cls in thing.__mro__[::-1] if is_ours(cls) for n, it in vars(cls).items()}
        public = {n for n in own if n[0] != "_" or n in ("__enter__", "__exit__", "__init__")}
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        members[name] = sorted(public | {field.name for field in fields})
        ancestors = (cls for cls in thing.__mro__[1:-1] if cls.__module__ not in ("abc", "typing"))
        bases[name] = sorted(cls.__name__ for cls in ancestors if cls.__name__[0] != "_")
        for member in public:
            if inspect.isfunction(own[member]):
                signatures[f"{name}.{member}"] = parameters(own[member])
    instances = [
        dcpfast.FastWriter("unused"),
        dcpfast.FastReader("unused"),
        dcpfast.FastSavePlanner(),
        dcpfast.Checkpointer("unused", torch.nn.Linear(1, 1)),
        dcpfast.CheckpointError("unused"),
    ]
    for instance in instances:
        own = (n for n in dir(instance) if n in vars(instance) or is_property(instance, n))
        members[f"{type(instance).__name__}()"] = [name for name in own if name[0] != "_"]
    for module, names in PRIVATE.items():
        members[module] = [n for n in names if hasattr(importlib.import_module(module), n)]
    return {"signatures": signatures, "members": members, "bases": bases}


def is_property(instance, name):
    return isinstance(getattr(type(instance), name, None), property)


def describe_flags():
    texts = {name: commands.run(name, "--help").stdout for name in COMMANDS}
    texts["dcpfast"] = commands.run("--help").stdout
    lines = r"^ +(?:(-\w), )?(--[\w-]+)"
    found = {name: re.findall(lines, text, re.MULTILINE) for name, text in texts.items()}
    return {name: sorted({*sum(pairs, ())} - {""}) for name, pairs in found.items()}


def fields_of(value, path=""):
    """Each path into a JSON value that is not null, with its type."""
    if isinstance(value, dict):
        return {f for key, inner in value.items() for f in fields_of(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(fields_of(inner, f"{path}[]") for inner in value))
    return {path if value is None else f"{path}: {type(value).__name__}"}


def describe_reports(folder):
    one, other, damaged = (folder / name for name in ("one", "other", "damaged"))
    checkpoints.save({"t": torch.ones(2000), "u": torch.ones(2), "a": 1, "v": 1}, one)
    checkpoints.save({"t": torch.zeros(2000), "u": torch.ones(3), "b": 1, "v": 2}, other)
    checkpoints.save({"t": torch.ones(2000)}, damaged)
    checkpoints.damage(damaged, "t")
    for name in ("__0_0.0123456789abcdef.distcp", "__0_0.distcp"):
        (damaged / name).touch()
    reports = {
        "inspect": commands.report("inspect", one),
        "verify": commands.report("verify", damaged, status=1),
        "diff": commands.report("diff", one, other, status=1),
        "convert": commands.report("convert", one, folder / "one.safetensors"),
        "reshard": commands.report("reshard", one, folder / "two", "--world-size=2"),
        "clean": commands.report("clean", damaged),
        "error": commands.report("inspect", folder / "absent", status=2),
    }
    return {name: sorted(fields_of(report)) for name, report in reports.items()}


def describe():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reports = describe_reports(Path(folder))
    return describe_python() | {"flags": describe_flags(), "reports": reports}


if __name__ == "__main__":
    sections = (
        json.dumps(name)
        + ": {\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(it)}" for key, it in sorted(found.items()))
        + "\n}"
        for name, found in describe().items()
    )
    print("{" + ",\n".join(sections) + "}")
