"""A model's weights onto the device, beside safetensors' fast loaders, which verify nothing."""

import importlib.util
import shutil
import statistics

import dcpfast
import safetensors.torch
from contenders import sync
from measure import evict

from .bench import rate
from .workloads import Weights

FILES = 4
OURS, FASTEST = "dcpfast.load, verified", "instanttensor"


def plain(files):
    for file in files:
        yield from safetensors.torch.load_file(file, device="cuda").items()


def prefetch(files):
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            yield from opened.prefetch(device=0)


def fastsafetensors(files):
    from fastsafetensors import fastsafe_open

    with fastsafe_open(files, device="cuda:0", nogds=True) as opened:
        yield from ((key, opened.get_tensor(key)) for key in opened.keys())  # noqa: SIM118


def instanttensor(files):
    from instanttensor import safe_open

    with safe_open(files, framework="pt", device=0) as opened:
        yield from opened.tensors()


def runai(files):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files)
        yield from streamer.get_tensors()


# Each one's module, and what yields the files' tensors.
PEERS = {
    FASTEST: ("instanttensor", instanttensor),
    "safetensors, prefetch": ("safetensors", prefetch),
    "fastsafetensors": ("fastsafetensors", fastsafetensors),
    "Run:ai's streamer": ("runai_model_streamer", runai),
    "safetensors": ("safetensors", plain),
}


def compare(bench):
    run = Weights(bench.size, bench.device)
    bench.note(f"The weights are {run}.")
    places = {"/dev/shm": bench.tmpfs_for(2 * run.size), "the disk": bench.disk}
    for place, root in places.items():
        if root is None or bench.seconds_left <= 0:
            bench.caveat(f"There was no room or no time for {place}.")
            continue
        spare = 0 if root == bench.disk else 0.7 * bench.seconds_left
        _heat(bench, run, root / "weights", place, spare)
        shutil.rmtree(root / "weights")


def _heat(bench, run, folder, place, spare):
    tensors, expected = run.tensors(), run.digests()
    dcpfast.save(folder / "ours", run.model)
    files = [str(folder / f"{number}.safetensors") for number in range(FILES)]
    for number, file in enumerate(files):
        safetensors.torch.save_file(dict([*tensors.items()][number::FILES]), file)
        sync(file)

    def filling_from(loader):
        return lambda: [tensors[key].copy_(tensor) for key, tensor in loader(files)]

    loads = {OURS: lambda: dcpfast.load(folder / "ours", run.model)}
    for name, (module, loader) in PEERS.items() if bench.is_real else ():
        if importlib.util.find_spec(module):
            loads[name] = filling_from(loader)
        else:
            bench.caveat(f"{name} is not installed.")
    times = {}
    for _ in bench.rounds(spare):
        for name, load in loads.items():
            with bench.attempt(f"{name}, from {place}"):
                evict(folder)
                run.scramble()
                seconds = bench.seconds(load)
                run.check(expected)
                times.setdefault(name, []).append(seconds)
    for name, own in times.items():
        cells = [f"{name}, from {place}", rate(run.size, own)]
        if name != OURS and OURS in times:
            ratio = statistics.median(own) / statistics.median(times[OURS])
            target = 1 if name == FASTEST else 2
            cells += [f"ours is {ratio:.2f}x", f">= {target}x", ratio >= target]
        bench.figure(*cells)
