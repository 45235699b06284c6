"""Prints each cycle among the Rust modules' imports, and fails if there is one.

A module and its own submodules count as one concern, so they may use each other. Any other two may
not: neither two files of a folder, nor two folders.
"""

import graphlib
import re
import sys
from collections import defaultdict
from pathlib import Path

RUST = Path(__file__).parents[1] / "rust"
NOT_THE_LIBRARY = {"bin", "conformance", "simulated", "tests"}
USE = re.compile(r"^\s*(pub\S* )?use ([^;]+);", re.MULTILINE)
PATH = re.compile(r"(?<![\w:])(?:\w+::)+\w+")


def paths_in(tree):
    """Expands `a::{b, c::{d, e}}`."""
    while found := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = (found[1] + leaf.strip() for leaf in found[2].split(",") if leaf.strip())
        tree = tree.replace(found[0], ",".join(leaves), 1)
    return [path.split(" as ")[0].strip() for path in tree.split(",")]


class Crate:
    def __init__(self, folder):
        self.sources = {}
        for file in folder.rglob("*.rs"):
            parts = file.relative_to(folder).with_suffix("").parts
            if NOT_THE_LIBRARY.isdisjoint(parts):
                module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
                code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
                self.sources[module] = re.sub(r"//.*", "", code)

    def absolute(self, module, path):
        """Returns an empty path for what is not of this crate."""
        parts = tuple(part for part in path.split("::") if part != "self")
        if parts[0] == "crate":
            return parts[1:]
        if parts[0] != "super" and (*module, parts[0]) not in self.sources:
            return ()
        steps_up = parts.count("super")
        return module[: len(module) - steps_up] + parts[steps_up:]

    def uses(self, module):
        for _, tree in USE.findall(self.sources[module]):
            yield from filter(None, (self.absolute(module, path) for path in paths_in(tree)))

    def home_of(self, path):
        """The module that defines an item, wherever it was exported again."""
        module = path
        while module not in self.sources:
            module = module[:-1]
        name = path[len(module) : len(module) + 1]
        origins = (used for used in self.uses(module) if used[-1:] == name and used != path)
        return next(map(self.home_of, origins), module)

    def imports(self, module):
        inline = PATH.findall(USE.sub("", self.sources[module]))
        paths = [*self.uses(module), *(self.absolute(module, path) for path in inline)]
        return {self.home_of(path) for path in paths if path}

    def graph(self):
        """Has an edge between the two siblings in which each import starts and ends."""
        edges = defaultdict(set)
        for module in self.sources:
            for target in self.imports(module):
                pairs = enumerate(zip(module, target, strict=False), 1)
                if depth := next((n for n, (own, other) in pairs if own != other), 0):
                    edges["::".join(module[:depth])].add("::".join(target[:depth]))
        return edges


def cycles(edges):
    while True:
        try:
            return graphlib.TopologicalSorter(edges).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
        yield cycle
        edges[cycle[0]].remove(cycle[1])


if __name__ == "__main__":
    found = [
        f"{folder.parent.name}: {' uses '.join(cycle)}"
        for folder in sorted(RUST.glob("*/src"))
        for cycle in cycles(Crate(folder).graph())
    ]
    sys.exit("\n".join(found) or 0)
