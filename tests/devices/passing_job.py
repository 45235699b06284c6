"""One of four ranks that pass tensors on a device to each other. `test_ranks.py` starts it."""

import sys
from pathlib import Path
from unittest import mock

import dcpfast
import dcpfast._compat
import pytest
import torch
import torch.distributed as dist
from dcpfast._io import load
from dcpfast._tensors import ring
from dcpfast.training.load import links, passing, replicas
from support import simulator
from support.checkpoints import assert_same, damage, random_bits
from support.devices import backend
from support.sharding import locals_of, sharded
from torch.distributed.device_mesh import DeviceMesh

RANKS = 4
TENSORS = {
    "a": random_bits((300, 50)),
    "b": random_bits((7, 9), torch.bfloat16),
    "c": random_bits((130, 64), seed=1),
    **{f"small_{n}": random_bits((40, 20), seed=n) for n in range(12)},
    "cast": torch.arange(4000, dtype=torch.int16).view(100, 40),
}
under_way = []


def stand_in_for_nccl():
    """As NCCL's, a batch runs when the stream gets to it, and ends once its peers have joined."""
    from support.simulator.memory import host_view

    def enqueue(batch):
        views = [host_view(operation.tensor) for operation in batch]

        def run():
            pairs = zip(batch, views, strict=True)
            for work in [own.op(view, own.peer, tag=1) for own, view in pairs]:
                work.wait()
            under_way.pop()

        under_way.append(batch)
        torch.sim.current_stream(batch[0].tensor.device).queue.put(run)
        return []

    dist.batch_isend_irecv, dist.all_reduce = enqueue, lambda *_, **__: dist.barrier()
    links.compat.has_nccl = links.compat.may_use = lambda *_: True


def model_of(tensors, mesh, dims):
    model = torch.nn.Module()
    for name, whole in tensors.items():
        own = whole.to(device, torch.int64 if name == "cast" else None)
        model.register_buffer(name, sharded(own, mesh, dims) if mesh else own)
    if not mesh:
        model.c = model.c.t().contiguous().t()
    model.register_buffer("on_the_host", tensors["a"][:20].clone())
    return model


def check(path, link):
    blank = {name: torch.zeros_like(whole) for name, whole in TENSORS.items()}
    for mesh, dims in layouts:
        with mock.patch.object(link, "pack", autospec=True, side_effect=link.pack) as pack:
            dcpfast.load(path / "sound", model := model_of(blank, mesh, dims))
        assert {type(call.args[0]) for call in pack.mock_calls} == {link} and not under_way
        expected = model_of(TENSORS, mesh, dims)
        assert_same(locals_of(model.state_dict()), locals_of(expected.state_dict()))
        with pytest.raises(dcpfast.CorruptCheckpoint, match=r"model\.c"):
            dcpfast.load(path / "damaged", model)


if __name__ == "__main__":
    kind, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    if kind == "sim":
        simulator.install()
        dcpfast._compat.has_context = torch.sim.has_context
        stand_in_for_nccl()
    device = torch.device(kind, getattr(torch, kind).device_count() - 1)
    if rank == 0:
        saved = torch.nn.Module()
        for name, whole in (TENSORS | {"on_the_host": TENSORS["a"][:20].clone()}).items():
            saved.register_buffer(name, whole)
        for name in ("sound", "damaged"):
            dcpfast.save(folder / name, saved, rng=False)
        damage(folder / "damaged", "model.c")
    replicas.LEAST_BYTES, ring.SLOT_BYTES, ring.SMALL_BYTES = 1, 32 << 10, 1 << 10
    load._LEAST_BATCH = 1
    links._MESSAGE_BYTES = passing._BATCH_BYTES = 16 << 10
    store = dist.FileStore(str(folder / "store"), RANKS)
    options = {"backend": "nccl", "device_id": device} if kind == "cuda" else {"backend": "gloo"}
    dist.init_process_group(store=store, rank=rank, world_size=RANKS, **options)
    with backend(device).device(device):
        line, square = (
            DeviceMesh(kind, torch.arange(RANKS).view(shape), _init_backend=False)
            for shape in ([4], [2, 2])
        )
    layouts = [(None, None), (line, [1]), (square, [None, 1])]
    check(folder, links.DeviceLink)
    # One rank that cannot use its device's link is enough for all to go through the host.
    if rank == 1:
        links.compat.may_use = lambda *_: False
    check(folder, links.Link)
    dist.destroy_process_group()
