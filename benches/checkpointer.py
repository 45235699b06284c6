"""What a Checkpointer costs a training loop, beside a plain copy and stock dcp.async_save.

python benches/checkpointer.py [--dir DIRECTORY] [--scale 10]
"""

import argparse
import gc
import statistics
import threading
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import dcpfast
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim.swa_utils import AveragedModel

MIB = 1 << 20


def build(layers, width):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def tensors_of(model, optimizer):
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [*model.state_dict().values(), *moments]


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def stock_save(path, model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return dcp.async_save({"model": weights, "optim": moments}, checkpoint_id=path)


def memory_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1]) / 1024


def measure_memory(folder, scale):
    run, saves = build(8 * scale, 1024), max(100 // scale, 3)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before, growth = memory_mib("VmRSS"), []
    with dcpfast.Checkpointer(folder / "memory", *run, every=1, keep=1) as checkpointer:
        for _ in range(saves):
            checkpointer.step()
            checkpointer.wait()
            growth.append(memory_mib("VmRSS") - before)
    state = sum(tensor.nbytes for tensor in tensors_of(*run)) / MIB
    print(
        f"memory: state {state:.0f} MiB; peak +{memory_mib('VmHWM') - before:.0f} MiB; "
        f"+{growth[1]:.0f} MiB after 2 saves, +{growth[-1]:.0f} MiB after {saves}"
    )


def measure_stall(folder, run, repeats):
    tensors = tensors_of(*run)
    copies = [tensor.clone() for tensor in tensors]
    checkpointer = dcpfast.Checkpointer(folder / "stall", *run, keep=1)
    times, futures = {"copy": [], "dcpfast": [], "stock": []}, []
    for _ in range(repeats + 1):
        times["copy"].append(seconds(lambda: [*map(torch.Tensor.copy_, copies, tensors)]))
        checkpointer.step()
        times["dcpfast"].append(seconds(checkpointer.save))
        checkpointer.wait()
        times["stock"].append(seconds(lambda: futures.append(stock_save(folder / "stock", *run))))
        futures.pop().result()
    copy, ours, stock = (min(found[1:]) for found in times.values())
    print(
        f"stall, {sum(t.nbytes for t in tensors) / MIB:.0f} MiB in {len(tensors)} tensors: copy "
        f"{copy * 1e3:.0f} ms, dcpfast {ours / copy:.2f}x, stock {stock / copy:.2f}x"
    )


def python_rate(goes_on):
    """Iterations a second of a loop that never releases the GIL, and for how long it ran."""
    started, count = time.perf_counter(), 0
    while goes_on() or not count:
        sum(range(5000))
        count += 1
    elapsed = time.perf_counter() - started
    return count / elapsed, elapsed


def measure_slowdown(folder, run):
    checkpointer = dcpfast.Checkpointer(folder / "slowdown", *run)

    def ours():
        checkpointer.step()
        checkpointer.save()
        (thread,) = (t for t in threading.enumerate() if t.name == "dcpfast-save")
        return thread.is_alive

    def stock():
        future = stock_save(folder / "stock", *run)
        return lambda: not future.done()

    for name, start in {"dcpfast": ours, "stock": stock}.items():
        until = time.perf_counter() + 0.5
        alone, _ = python_rate(lambda until=until: time.perf_counter() < until)
        beside, elapsed = python_rate(start())
        print(f"Python loop beside {name}: {1 - beside / alone:.0%} slower for {elapsed:.2f} s")


def averages(scale):
    """128 MiB of averaged weights, in each of the forms that jobs keep them in."""
    elements = 32 * MIB * scale
    yield "one tensor", lambda: torch.randn(elements)
    count = 300 * scale
    yield (
        f"a dict of {count}",
        lambda: {f"w{n}": torch.randn(elements // count) for n in range(count)},
    )
    yield "an AveragedModel", lambda: AveragedModel(step_model(scale, 579))


def step_model(scale, width):
    """300 parameters and 150 buffers."""
    kinds = [lambda: nn.Linear(width, width)] * 2 + [lambda: nn.BatchNorm1d(width)]
    return nn.Sequential(*(make() for _ in range(50 * scale) for make in kinds))


def measure_step(folder, scale):
    model = step_model(scale, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    batch, scheduler = torch.randn(2, 256), torch.optim.lr_scheduler.StepLR(optimizer, 10)
    print(f"step(), {len([*model.parameters()])} parameters, {len([*model.buffers()])} buffers:")
    for name, make in [("no average", lambda: None), *averages(scale)]:
        state, times = {"scheduler": scheduler, "average": make()}, []
        with dcpfast.Checkpointer(folder / "step", model, optimizer, state=state) as checkpointer:
            for _ in range(41 if scale == 1 else 11):
                # A real step leaves the caches cold. It is padded to at least 100 ms.
                until = time.perf_counter() + 0.1
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                while time.perf_counter() < until:
                    pass
                times.append(seconds(checkpointer.step))
        median = statistics.median(times)
        print(f"  {name}: {median * 1e3:.2f} ms, {median / 0.1:.2%} of a 100 ms step")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default=".", help="on the disk to be measured")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="times the layers; 10 takes 17 GiB")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(1)
    with TemporaryDirectory(dir=arguments.dir) as name:
        folder = Path(name)
        measure_memory(folder, arguments.scale)
        measure_step(folder, arguments.scale)
        run = build(8 * arguments.scale, 2048)
        measure_stall(folder, run, arguments.repeats)
        gc.collect()
        measure_slowdown(folder, run)


if __name__ == "__main__":
    main()
