"""How much a conversion reads, alone and when a process group shares it."""

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint
from support.checkpoints import WRITERS, assert_same, damage, listing, random_bits, save
from support.commands import chunks_of, snapshot, stock_load
from support.hub import by_file, write_folder
from support.kernel import moved_by
from support.ranks import run_ranks
from support.sharding import sharded
from support.subclasses import quantized
from support.training import mesh

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {f"w{n}": random_bits((300, 1000), seed=n) for n in range(11)} | {"few": torch.ones(2)}
SIZE = sum(it.nbytes for it in WEIGHTS.values())


@pytest.mark.parametrize("form", ["ours", "stock", "pt"])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (1, 1)])
def test_a_source_is_read_once_whatever_the_layouts(form, before, after, path, tmp_path):
    state = {"w": random_bits((512, 2048)), "v": random_bits((256, 2048))}

    def job(rank):
        parts = {key: sharded(it, mesh(6), (before,)) for key, it in state.items()}
        if form == "pt":
            return torch.save(parts, path / f"rank{rank}.pt")
        return bool(
            save(parts, path, dcpfast.FastWriter if form == "ours" else dcp.FileSystemWriter)
        )

    path.mkdir()
    run_ranks(6, job)
    options = {"place": {"*": after}, "max_memory": "16MiB"}
    read, _ = moved_by(lambda: dcpfast.reshard(path, tmp_path / "out", 5, **options))
    headers = 6 * (512 << 10) if form == "pt" else 0
    assert read - headers < 1.2 * sum(it.nbytes for it in state.values())
    assert_same(stock_load(tmp_path / "out"), state)


@WRITERS
@pytest.mark.parametrize("dim", [0, -1])
def test_ranks_share_a_reshard_evenly(writer, dim, path, tmp_path):
    save(WEIGHTS | {"step": 3, "q": quantized(8, 3)}, path, writer)
    (path / "meta.pt").write_text("theirs")
    alone = dcpfast.reshard(path, tmp_path / "alone", 4, place={"*": dim})

    def job(rank):
        options, reports = {"place": {"*": dim}, "process_group": dist.group.WORLD}, []
        dcpfast.reshard(path, tmp_path / "out", 4, dry_run=True, **options)
        moved = moved_by(
            lambda: reports.append(dcpfast.reshard(path, tmp_path / "out", 4, **options))
        )
        assert reports[0] | {"destination": 0} == alone | {"destination": 0}
        return moved

    read, written = zip(*run_ranks(3, job), strict=True)
    # A stock record has one checksum, so two ranks that share a record each read all of it.
    assert sum(read) < (1.1 if writer is dcpfast.FastWriter else 1.3) * SIZE
    assert all(0.27 < it / SIZE < 0.38 for it in written)
    assert dcpfast.diff(path, tmp_path / "out")["identical"]
    assert sorted(chunks_of(tmp_path / "out", "w5")) == sorted(chunks_of(tmp_path / "alone", "w5"))
    assert (tmp_path / "out/meta.pt").read_text() == "theirs"
    assert listing(tmp_path) == ["alone", "checkpoint", "out"]


def test_ranks_share_the_files_of_a_hugging_face_folder(path, tmp_path):
    save({"model": WEIGHTS}, path)
    base = write_folder(
        tmp_path / "base", {k: torch.zeros_like(v) for k, v in WEIGHTS.items()}, shards=4
    )

    def job(rank):
        shared = {"process_group": dist.group.WORLD}
        plain = shared | {"rename": {"model.": ""}}
        dcpfast.convert(path, tmp_path / "one.pt", **plain)
        return [
            moved_by(lambda: dcpfast.convert(path, tmp_path / "hub", **plain))[1],
            moved_by(lambda: dcpfast.convert(path, tmp_path / "like", like=base, **shared))[1],
        ]

    assert all(0.4 < it / SIZE < 0.6 for of_rank in run_ranks(2, job) for it in of_rank)
    assert listing(tmp_path / "like") == listing(base)
    assert_same(torch.load(tmp_path / "one.pt"), WEIGHTS)
    for name in ("hub", "like"):
        assert_same(
            {k: v for it in by_file(tmp_path / name).values() for k, v in it.items()}, WEIGHTS
        )


def test_a_failure_on_one_rank_is_an_error_on_all_and_changes_nothing(path, tmp_path):
    save(WEIGHTS, path)
    save({"old": 1}, old := tmp_path / "old")
    damage(path, "w9")
    before = snapshot(tmp_path)

    def job(rank):
        def reshard(source=path, name="new", world_size=2):
            dcpfast.reshard(
                source, tmp_path / name, world_size, overwrite=True, process_group=dist.group.WORLD
            )

        for name in ("new", old.name):
            with pytest.raises(CorruptCheckpoint, match=r'on rank 1: .*"w9"'):
                reshard(name=name)
        with pytest.raises(CheckpointError, match="rank 1 has other arguments"):
            reshard(world_size=2 + rank)
        with pytest.raises(CheckpointError, match=r"on rank 1: .*No such file"):
            reshard(source=tmp_path / "none" if rank else path)
        with pytest.raises(CheckpointError, match=r"on rank 0: .*positive integers"):
            reshard(world_size=2 if rank else -1)

    run_ranks(2, job)
    assert snapshot(tmp_path) == before


def test_ranks_that_name_different_folders_of_one_architecture_are_refused(tmp_path):
    sources = [write_folder(tmp_path / str(n), {"w": torch.full([4], n)}) for n in range(2)]

    def job(rank):
        with pytest.raises(CheckpointError, match="other arguments"):
            dcpfast.reshard(sources[rank], tmp_path / "out", 2, process_group=dist.group.WORLD)

    run_ranks(2, job)
