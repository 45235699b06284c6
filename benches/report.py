"""The rows of the benchmark: their file, and their table."""

import json
import math
from typing import NamedTuple

OURS, RAW = "dcpfast", "raw"
"""How the names of our contenders begin, and of those that only move as many bytes."""


class Row(NamedTuple):
    """Less is better for every figure, so a ratio above 1 is in our favour."""

    work: str
    place: str
    ours: float
    peers: dict[str, float]
    target: float | None = None
    unit: str = "s"
    extra_mib: float = math.nan

    @property
    def best_peer(self):
        return min(self.peers, key=self.peers.get, default=None)

    @property
    def ratio(self):
        return self.peers[self.best_peer] / self.ours if self.peers else math.inf


def is_peer(name, against):
    """The peers are those whose names begin with `against`, or else all but ours and raw I/O."""
    return name.startswith(against) if against else not name.startswith((OURS, RAW))


def timed(work, place, costs, ours=OURS, against=None, target=None):
    peers = {name: cost.seconds for name, cost in costs.items() if is_peer(name, against)}
    return Row(work, place, costs[ours].seconds, peers, target, extra_mib=costs[ours].extra_mib)


def limited(work, place, figure, unit, limit):
    """For a target that is a limit, and not a ratio to a peer."""
    return Row(work, place, figure, {"the limit": limit}, 1, unit)


def append(file, row):
    with open(file, "a") as stream:
        print(json.dumps(row._asdict()), file=stream)


def read(file):
    lines = file.read_text().splitlines() if file.exists() else []
    return [Row(**json.loads(line)) for line in lines]


def table(rows):
    """In Markdown, with the worst ratio first."""
    header = "| Work | Place | dcpfast | Extra memory | Fastest peer | Ratio | Target |"
    return "\n".join(
        [header, "|---" * 7 + "|", *map(line, sorted(rows, key=lambda row: row.ratio))]
    )


def line(row):
    memory = "" if math.isnan(row.extra_mib) else f"{max(row.extra_mib, 0):,.0f} MiB"
    peer = ratio = target = ""
    if row.peers:
        peer = f"{row.best_peer}: {_figure(row.peers[row.best_peer], row.unit)}"
        ratio = f"{_number(row.ratio)}x"
    if row.target:
        target = f"{row.target:g}x" + ", **missed**" * (row.ratio < row.target)
    cells = row.work, row.place, _figure(row.ours, row.unit), memory, peer, ratio, target
    return f"| {' | '.join(cells)} |"


def _figure(value, unit):
    return f"{_number(value * 1e3)} ms" if unit == "s" and value < 1 else f"{_number(value)} {unit}"


def _number(value):
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
