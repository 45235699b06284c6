"""Saves and loads by dcpfast, stock DCP, safetensors and raw I/O, interleaved in one run."""

import argparse
import os
import random
import shutil
import tempfile
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
from contenders import Raw, Safetensors, local
from dcpfast import _native
from measure import barrier, evict, measure, on_ranks, print_table, scatter_free_memory, typical
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

CORES = len(os.sched_getaffinity(0))
# The matrices of one layer of a transformer of width 2,048, in float32: 201 MB.
LAYER = [(2048, 2048)] * 4 + [(8192, 2048), (2048, 8192)]
WORKLOADS = {
    "large": lambda scale: LAYER * round(5 * scale),
    "small": lambda scale: [(60, 128)] * round(6000 * scale),
    # One tensor that cannot be used where it is, to show that memory stays bounded.
    "transposed": lambda scale: [(round(61_000 * scale), 4096)],
}


def make_state(workload, scale, device):
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if device == "cuda":
        torch.cuda.set_device(contenders.rank() % torch.cuda.device_count())
    mesh = init_device_mesh(device, (world_size,)) if world_size > 1 else None
    state = {}
    for n, (rows, columns) in enumerate(WORKLOADS[workload](scale)):
        shape = rows // world_size, columns
        turned = workload == "transposed"
        tensor = torch.empty(shape[::-1] if turned else shape, device=device).uniform_()
        tensor = tensor.t() if turned else tensor
        state[f"layers.{n}.weight"] = (
            DTensor.from_local(tensor, mesh, [Shard(0)]) if mesh else tensor
        )
    return state


def lineup(state, direct, world_size):
    buffer, share = Raw.buffer_for(state), max(CORES // world_size, 1)
    raw_settings = [(share, 1 << 20), (4, 1 << 20)]
    if direct:
        raw_settings = [(2, 16 << 20), (4, 4 << 20), (max(16 // world_size, 8), 4 << 20)]
    return {
        **{f"raw {n}": Raw(buffer, *how, direct) for n, how in enumerate(raw_settings)},
        "dcpfast": contenders.fast(),
        "dcpfast, its planners": contenders.fast_with_planners(),
        "stock": contenders.stock(1),
        f"stock, {max(share, 2)} threads": contenders.stock(max(share, 2)),
        "safetensors": Safetensors(),
    }


def compete(root, medium, workload, world_size, options):
    """For each contender, the typical cost of its save and of its load. Also the bytes."""
    _held = options.scatter and scatter_free_memory(int(1e9 * options.scale) // world_size)
    state = make_state(workload, options.scale, options.device)
    size = sum(tensor.numel() * tensor.itemsize for tensor in state.values())
    corners = [local(tensor)[-1] for tensor in state.values()]
    expected = [corner.clone() for corner in corners]
    entrants = lineup(state, medium == "disk", world_size)
    if options.only:
        entrants = {n: e for n, e in entrants.items() if n.startswith("raw") or n in options.only}
    costs = {name: ([], []) for name in entrants}
    folder, order = root / "checkpoint", random.Random(0)
    for _ in range(options.rounds + 1):
        for name, entrant in order.sample(list(entrants.items()), len(entrants)):
            folder.mkdir(exist_ok=True)
            costs[name][0].append(
                measure(lambda e=entrant: e.save(state, folder), size // world_size)
            )
            evict(folder)
            for corner in corners if not name.startswith("raw") else ():
                corner.zero_()
            costs[name][1].append(measure(lambda e=entrant: e.load(state, folder)))
            assert all(map(torch.equal, corners, expected)), f"{name} loaded other values"
            if contenders.rank() == 0:
                shutil.rmtree(folder)
                contenders.sync(root)
            barrier()
    # The first round only warms up.
    results = {name: [typical(runs[1:]) for runs in both] for name, both in costs.items()}
    raws = [results.pop(name) for name in list(results) if name.startswith("raw")]
    results = {"raw": [min(each) for each in zip(*raws, strict=True)], **results}
    return results, size


def report(title, results, size):
    print(f"{title}: {size / 1e6:,.0f} MB\n")
    header = [
        "",
        *(f"{op} {unit}" for op in ("save", "load") for unit in ("s", "x raw", "CPU s", "+MiB")),
    ]
    rows = [[name] for name in results]
    for row, both in zip(rows, results.values(), strict=True):
        for cost, raw in zip(both, results["raw"], strict=True):
            row += [f"{cost.seconds:.3f}", f"{raw.seconds / cost.seconds:.2f}"]
            row += [f"{cost.cpu_seconds:.2f}", f"{cost.extra_mib:.0f}"]
    print_table(header, rows)


def draw(panels, file):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dcpfast", "font.size": 9})
    figure, axes = plt.subplots(2, len(panels), figsize=(3.3 * len(panels), 3.6), squeeze=False)
    for column, (title, (results, size)) in enumerate(panels.items()):
        for row, operation in enumerate(("save", "load")):
            plot = axes[row][column]
            rates = [size / 1e9 / both[row].seconds for both in results.values()]
            colors = ["#1565c0" if name.startswith("dcpfast") else "#b0b7bf" for name in results]
            plot.bar_label(plot.barh(list(results), rates, color=colors), fmt=" %.2f")
            plot.set(title=f"{operation}: {title}", xticks=[], xlim=(0, 1.25 * max(rates)))
            plot.invert_yaxis()
            plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("GB/s; longer is faster", fontsize=9)
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--media", nargs="+", choices=["disk", "tmpfs"], default=["disk", "tmpfs"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", nargs="+", help="contenders by name, besides raw I/O")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="times the usual size")
    parser.add_argument("--scatter", action="store_true", help="put the state in fragmented memory")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--chart", type=Path, help="draw the one-rank results into this file")
    options = parser.parse_args()
    if _native.DEBUG_BUILD:
        raise SystemExit("this is a debug build; run `make build`")

    panels = {}
    for workload in options.workloads:
        for medium in options.media if workload == "large" else options.media[-1:]:
            for ranks in options.ranks if workload != "transposed" else options.ranks[:1]:
                with tempfile.TemporaryDirectory(dir=getattr(options, medium)) as root:
                    outcome = on_ranks(ranks, compete, Path(root), medium, workload, ranks, options)
                report(f"{workload} tensors, {medium}, {ranks} rank(s), {options.device}", *outcome)
                if ranks == 1 and workload != "transposed":
                    panels[f"{workload}, {medium}"] = outcome
    if options.chart:
        draw(panels, options.chart)


if __name__ == "__main__":
    main()
