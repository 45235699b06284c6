"""The README's chart: the saves and loads in which every peer took part."""

import collections

import matplotlib.pyplot as plt
from report import OURS, RAW


def draw(rows, file):
    panels = collections.defaultdict(dict)
    for row in rows:
        peers = row.peers
        if row.best_peer.startswith(RAW):
            peers = {"raw I/O": peers[row.best_peer]}
        panels[f"{row.work}\n{row.place}".replace("`", "")] |= {OURS: row.ours, **peers}
    panels = {title: times for title, times in panels.items() if "torch_checkpointing" in times}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dcpfast", "font.size": 8})
    figure, axes = plt.subplots(2, len(panels) // 2, figsize=(2.4 * len(panels), 4.2))
    for plot, (title, times) in zip(axes.T.flat, panels.items(), strict=True):
        names = sorted(times, key=times.get, reverse=True)
        colors = ["#1565c0" if name == OURS else "#b0b7bf" for name in names]
        plot.bar_label(plot.barh(names, [times[name] for name in names], color=colors), fmt=" %.2f")
        plot.set(title=title, xticks=[], xlim=(0, 1.25 * max(times.values())))
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Seconds; shorter is faster")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
