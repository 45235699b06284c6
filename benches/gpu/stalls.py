"""The training time that one background save costs, from its call to the end of its write."""

import contextlib
import functools
import gc
import math
import os
import shutil
import socket
import statistics
import time

import dcpfast
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import status_mib

from . import savers
from .bench import duration, rate
from .workloads import Training

MIB = 1 << 20
# Far longer than any step() that does not wait: half a second at 2 GHz.
SLEEP_CYCLES = 1_000_000_000
PLAIN_STEPS = 4
# A Checkpointer whose save has failed never says that it is done.
LONGEST_WRITE = 60
BOUNDS = "the GPU", "launches"
OURS = {
    "Checkpointer, overlap=True": functools.partial(savers.Checkpointer, overlap=True),
    "Checkpointer": functools.partial(savers.Checkpointer, overlap=False),
    "async_save with FastWriter": functools.partial(savers.AsyncSave, writer=dcpfast.FastWriter),
}
# They pin with torch's allocator, which the simulated device lacks.
PEERS = {
    "async_save in a process": savers.Process,
    "torch_checkpointing": savers.TorchCheckpointing,
    "async_save, cached": functools.partial(
        savers.AsyncSave, writer=dcp.FileSystemWriter, cache_staged_state_dict=True
    ),
}


class Loop:
    """Training whose forward and backward last one and a half pinned copies of the state."""

    def __init__(self, bench):
        self._bench, self.run = bench, Training(bench.size, bench.device)
        self.copy, _ = bench.pinned_copy(self.run.size)
        self._counter = torch.zeros(1, device=bench.device)
        self._units = dict(zip(BOUNDS, (self.run.backward, self._launch), strict=True))
        self._counts = {
            bound: math.ceil(1.5 * self.copy / min(bench.seconds(unit) for _ in range(3)))
            for bound, unit in self._units.items()
        }
        bench.note(f"The state is {self.run}.")

    def _launch(self):
        for _ in range(100):
            self._counter.add_(1)

    def step(self, bound, saver):
        """Returns its seconds. It reads a value first, as transformers does, and last, to log."""
        started = time.perf_counter()
        self._counter.item()
        for _ in range(self._counts[bound]):
            self._units[bound]()
        self.run.backward(tokens=8)
        saver.before_update()
        self.run.optimizer.step()
        self.run.optimizer.zero_grad()
        self._counter.item()
        saver.mark()
        return time.perf_counter() - started

    def plain(self, bound, saver):
        return [self.step(bound, saver) for _ in range(PLAIN_STEPS)]

    def lost(self, bound, saver):
        """Returns the seconds that one save costs training, and those until it is whole."""
        before, steps = self.plain(bound, saver), 0
        started = time.perf_counter()
        saver.start()
        while not steps or not (saver.is_done() or time.perf_counter() > started + LONGEST_WRITE):
            self.step(bound, saver)
            steps += 1
        seconds = time.perf_counter() - started
        saver.finish()
        # A GPU's clock drifts as it warms up, so the steps before and after both count.
        return seconds - steps * statistics.median(before + self.plain(bound, saver)), seconds


def compare(bench):
    loop, entrants = Loop(bench), OURS | (PEERS if bench.is_real else {})
    folder, losses = (bench.tmpfs_for(2 * loop.run.size) or bench.disk) / "run", {}
    if folder.parent == bench.disk:
        bench.caveat("With no room in /dev/shm, these saves go to the disk.")
    idle = savers.Saver(loop.run, folder)
    bare = {bound: statistics.median(loop.plain(bound, idle)) for bound in BOUNDS}
    for bound in BOUNDS:
        bench.figure(f"a step bound by {bound}", duration([bare[bound]]))
    _start_group()
    for done, (name, entrant) in enumerate(entrants.items(), 1):
        if bench.seconds_left <= 0:
            bench.caveat(f"There was no time for {name}.")
            continue
        spare = bench.seconds_left * (1 - 1 / (len(entrants) - done + 1))
        gc.collect()
        resident = status_mib("VmRSS")
        with bench.attempt(name), contextlib.closing(entrant(loop.run, folder)) as saver:
            losses[name] = _measure(bench, loop, name, saver, spare)
            if isinstance(saver, savers.Checkpointer):
                _report_arena(bench, name, loop.run.size, status_mib("VmRSS") - resident)
                _report_marks(bench, loop, saver, bare)
                _check_snapshot(bench, loop.run, saver.checkpointer)
                _report_rescue(bench, loop.run, saver.checkpointer)
        shutil.rmtree(folder, ignore_errors=True)
        _judge(bench, losses)


def _start_group():
    """torch's process needs one, and makes its own at the address in the environment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("gloo")


def _measure(bench, loop, name, saver, spare):
    """Returns what each later save has cost, for each loop."""
    first, _ = loop.lost(BOUNDS[0], saver)
    losses, writes = {bound: [] for bound in BOUNDS}, []
    for _ in bench.rounds(spare):
        for bound in BOUNDS:
            lost, seconds = loop.lost(bound, saver)
            losses[bound].append(lost)
            writes.append(seconds)
    ratio = first / statistics.median(losses[BOUNDS[0]])
    target = ("<= 2x", 0 < ratio <= 2) if isinstance(saver, savers.Checkpointer) else ()
    bench.figure(f"{name}: the first save", duration([first]), f"{ratio:.1f}x a later", *target)
    bench.figure(f"{name}: until a save is whole", duration(writes))
    return losses


def _judge(bench, losses):
    for bound in BOUNDS:
        medians = {name: statistics.median(own[bound]) for name, own in losses.items()}
        best = min((medians[name] for name in PEERS if name in medians), default=None)
        for name, median in medians.items():
            cells = [f"{name}: lost, bound by {bound}", duration(losses[name][bound])]
            if best is not None and name in OURS:
                ratio = f"{median / best:.2f}x the best peer's" if best > 0 else "a peer lost none"
                cells += [ratio, "<= 0.5x", 0 < best >= 2 * median]
            bench.figure(*cells)


def _report_marks(bench, loop, saver, bare):
    for bound in BOUNDS:
        added = statistics.median(loop.plain(bound, saver)) - bare[bound]
        bench.figure(f"step() adds to a step bound by {bound}", duration([added]))
    _idle_step(bench, loop.run, saver.checkpointer)


def _report_arena(bench, name, size, growth):
    limit = 1.05 * size / MIB + 256
    ratio, target = f"{growth * MIB / size:.3f}x the state", f"<= {limit:,.0f} MiB"
    bench.figure(f"{name}: host memory", f"{growth:,.0f} MiB", ratio, target, growth <= limit)


def _idle_step(bench, run, saver):
    run.step()
    alone = bench.seconds(saver.step)
    bench.figure("step() with no save due, with the device's work", duration([alone]))
    run.step()
    bench.backend.synchronize(bench.device)
    bench.backend._sleep(SLEEP_CYCLES)
    awake = bench.backend.Event()
    awake.record()
    started = time.perf_counter()
    saver.step()
    seconds, has_waited = time.perf_counter() - started, awake.query()
    name = "step() with no save due, behind a busy device: host in the call"
    bench.figure(name, duration([seconds]), "", "does not wait", not has_waited)


def _check_snapshot(bench, run, saver):
    """Training goes on over the save, which must still hold the values of its own step."""
    run.step()
    saver.step()
    expected = run.digests()
    saver.save()
    run.step()
    saver.step()
    saver.wait()
    saver.resume()
    run.check(expected)
    bench.note("A save that training ran over was resumed, and had the right values.")


def _report_rescue(bench, run, saver):
    run.step()
    saver.step()
    error = RuntimeError("a crash")
    seconds = bench.seconds(lambda: saver.__exit__(RuntimeError, error, None))
    assert "was rescued" in error.__notes__[0], error.__notes__
    bench.figure("a rescue", rate(run.size, [seconds]))
