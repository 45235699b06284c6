"""Describes what a program can depend on: the manual's names, arguments, flags and JSON fields.

`python tests/compat/interface.py CHECKOUT > tests/compat/released_interface.json` records the
installed release, whose manual is in CHECKOUT. Module paths are no part of it.
"""

import inspect
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import dcpfast
import torch
from support import checkpoints, commands

COMMANDS = ["reshard", "inspect", "ls", "verify", "diff", "convert", "average", "copy", "clean"]
MACHINERY = ["abc", "typing", "typing_extensions"]
FOR_DEVELOPERS = ["architecture.md", "development.md"]


def instances(folder):
    """An object of each kind that a program makes or is given, by how it gets one."""
    model = torch.nn.Linear(1, 1)
    checkpointer = dcpfast.Checkpointer(folder / "run", model)
    checkpointer.save()
    checkpointer.close()
    writer = checkpoints.save({"module.weight": torch.ones(1)}, folder / "wrapped")
    reader = checkpoints.load({"weight": torch.ones(1)}, folder / "wrapped")
    (patch := dcpfast.patch()).undo()
    return {
        "dcpfast": dcpfast,
        "CheckpointError()": dcpfast.CheckpointError("unused"),
        "Checkpointer()": checkpointer,
        "Checkpointer().stats": checkpointer.stats,
        "FastReader()": reader,
        "FastReader().report[0]": reader.report[0],
        "FastReader().stats": reader.stats,
        "FastWriter()": writer,
        "FastWriter().stats": writer.stats,
        "load()": dcpfast.load(checkpointer.stats.path, model),
        "patch()": patch,
    }


def parameters(function):
    """Of each, its name, its kind, and its default if it has one."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, *[repr(p.default)] * (p.default is not p.empty)] for p in found]


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("dcpfast")


def describe_python(folder):
    signatures, members, bases = {}, {}, {}
    for name in dcpfast.__all__:
        thing = getattr(dcpfast, name)
        if inspect.isfunction(thing):
            signatures[name] = parameters(thing)
            continue
        # A program is given a report, and does not make one.
        if is_ours(thing.__init__) and thing is not dcpfast.LoadReport:
            signatures[name] = parameters(thing)
        ancestors = (cls for cls in thing.__mro__[1:-1] if cls.__module__ not in MACHINERY)
        bases[name] = sorted(cls.__name__ for cls in ancestors if cls.__name__[0] != "_")
    for way, instance in instances(folder).items():
        names = dcpfast.__all__ if instance is dcpfast else dir(instance)
        members[way] = sorted(name for name in names if name[0] != "_")
        for name in members[way]:
            if inspect.ismethod(method := getattr(instance, name)) and is_ours(method):
                signatures[f"{way}.{name}"] = parameters(method)
    return {"signatures": signatures, "members": members, "bases": bases}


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
        "average": commands.report("average", one, one, folder / "mean"),
        "copy": commands.report("copy", one, folder / "copied"),
        "ls": commands.report("ls", commands.CORPUS / "dcpfast-71f6fa0/lines/run"),
        "clean": commands.report("clean", damaged),
        "error": commands.report("inspect", folder / "absent", status=2),
    }
    return {name: sorted(fields_of(report)) for name, report in reports.items()}


def describe():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        python, reports = describe_python(Path(folder)), describe_reports(Path(folder))
    return python | {"flags": describe_flags(), "reports": reports}


def words_of_manual(checkout):
    """Those in its samples and its code spans."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name not in FOR_DEVELOPERS)
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def documented(interface, words):
    members = {way: sorted({*names} & words) for way, names in interface["members"].items()}
    signatures = {
        name: signature
        for name, signature in interface["signatures"].items()
        if name.rpartition(".")[2] in words
    }
    return interface | {"members": members, "signatures": signatures}


def as_text(interface):
    """JSON with a line for each name, so that a new release's changes are easy to read."""
    sections = []
    for section, entries in interface.items():
        lines = (f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries))
        sections.append(json.dumps(section) + ": {\n" + ",\n".join(lines) + "\n}")
    return "{" + ",\n".join(sections) + "}"


if __name__ == "__main__":
    print(as_text(documented(describe(), words_of_manual(Path(sys.argv[1])))))
