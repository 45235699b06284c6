"""Fill fuzz/corpus from the checkpoints under the folders that are its arguments."""

import hashlib
import io
import json
import pickle
import sys
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

CORPUS = Path(__file__).parent / "corpus"
LARGEST = 8 << 10


def keep(target: str, seed: bytes) -> None:
    if len(seed) <= LARGEST:
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
        (CORPUS / target / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def keep_archive(archive: bytes, *targets: str) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        (name,) = (name for name in opened.namelist() if name.endswith("/data.pkl"))
        start = archive.index(b"\x80\x02", opened.getinfo(name).header_offset)
        pickled = archive[start : start + opened.getinfo(name).file_size]
    for target in targets:
        keep(target, pickled if target == "pickle" else archive)
    if "pt" in targets:
        keep("pt", pickled)
        keep("ranks", pickled)


def from_metadata(file: bytes) -> None:
    if file[-12:-4] == b"DCPFAST\0":
        start = -24 - int.from_bytes(file[-24:-16], "little")
        keep("index", file[start:-24])
        file = file[:start]
    keep("pickle", file)


def from_data(file: bytes) -> None:
    start = 0
    while (end := file.find(b"PK\x05\x06", start)) >= 0:
        if file.startswith(b"PK", start):
            keep_archive(file[start : end + 22], "zip", "pickle")
        start = end + 22


def dtensors() -> list[dict[str, DTensor]]:
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2))
    placements = [(Shard(0), Shard(1)), (_StridedShard(0, split_factor=2), Shard(0))]
    found = [{"w": DTensor.from_local(torch.ones(2, 3), mesh, it)} for it in placements]
    dist.destroy_process_group()
    return found


def made_here() -> None:
    matrix = torch.arange(6, dtype=torch.int16).reshape(2, 3)
    for state in [
        {"a": [matrix, {1: (matrix.T, "x")}], "b": [1, 2.5, 1 << 80], "c": {}, "d": {1, 2}},
        OrderedDict(p=torch.nn.Parameter(torch.ones(4)), e=torch.ones(0, 2)),
        {"c": torch.ones(2, dtype=torch.complex64).conj(), "s": torch.ones(1).expand(3, 2)},
        {"u": torch.ones(3, dtype=torch.uint16)[1:], "b": b"bytes", "n": None},
    ]:
        torch.save(state, archive := io.BytesIO())
        keep_archive(archive.getvalue(), "zip", "pt")
        torch.save(state, archive := io.BytesIO(), _use_new_zipfile_serialization=False)
        keep("legacy", archive.getvalue())
    layout = ("dict", "Counter", [(3, ("value",)), (0.5, ("tuple", [("tensor", None)]))])
    for value in (layout, *dtensors()):
        torch.save(value, archive := io.BytesIO())
        keep_archive(archive.getvalue(), "pt")
    keep("pickle", pickle.dumps([{1}, frozenset("a"), bytearray(b"b"), OrderedDict(a=1)], 5))
    attributes = {
        "planner_data": {"a.0": ("a", 0), "b": ("b",)},
        "safetensors_metadata": {"k": "v"},
    }
    keep("pickle", pickle.dumps((attributes, {"b": {"extra": 1}}), 4))
    # Enough keys for some objects to take the parser's short cut for flat ones.
    for count in 2, 16:
        with tempfile.TemporaryDirectory() as folder:
            state = {"a": [matrix] * count, "b": 1}
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)
            from_metadata(Path(folder, ".metadata").read_bytes())
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F4", "shape": [4], "data_offsets": [12, 14]},
        "c": {"dtype": "U8", "shape": [0, 7], "data_offsets": [14, 14]},
    }
    keep("safetensors", json.dumps(header).encode())
    keep("safetensors", json.dumps({"weight_map": {"a": "model.safetensors"}}).encode())


if __name__ == "__main__":
    made_here()
    for folder in map(Path, sys.argv[1:]):
        for path in folder.rglob("*.metadata"):
            from_metadata(path.read_bytes())
        for path in folder.rglob("*.distcp"):
            from_data(path.read_bytes())
