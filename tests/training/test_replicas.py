"""Ranks that hold different values under one name keep them, and are never blended in silence."""

import contextlib

import dcpfast
import pytest
import torch
import torch.distributed as dist
from support import checkpoints
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.training import adamw, build, mesh, optimizer_state, started, train, weights
from support.warned import warns_only
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Replicate, Shard


def test_replicas_that_were_trained_apart_are_kept_by_rank(path):
    def job(rank):
        run = started("plain", steps=1)
        with warns_only("ranks hold different values for 'first.weight'"):
            dcpfast.save(path, *run)
        with warns_only():
            dcpfast.load(path, *(resumed := started("plain", seed=1)))
        for found, expected in zip(resumed, run, strict=True):
            assert_same(found.state_dict(), expected.state_dict())
        return [it.state_dict() for it in run]

    first, second = run_ranks(2, job)
    assert not torch.equal(first[0]["first.weight"], second[0]["first.weight"])
    with warns_only("was saved by rank, and the world size has changed"):
        dcpfast.load(path, *(alone := started("plain", seed=1)))
    for found, expected in zip(alone, first, strict=True):
        assert_same(found.state_dict(), expected)


@pytest.mark.parametrize("way", ["dcpfast.save", "Checkpointer"])
@pytest.mark.parametrize("difference", ["one element", "two change places", "all"])
def test_any_difference_between_replicas_is_kept(path, way, difference):
    def job(rank):
        torch.manual_seed(rank if difference == "all" else 0)
        model, fresh = nn.Linear(600, 600), nn.Linear(600, 600)
        pair = model.weight.data[401, 7:9]
        if rank == 2:
            pair.copy_(pair.flip(0) if "two" in difference else pair + torch.tensor([0, 1e-6]))
        with warns_only("ranks hold different values for .*'weight'"):
            if way == "dcpfast.save":
                dcpfast.save(path / "step-000000", model)
            else:
                (checkpointer := dcpfast.Checkpointer(path, model)).save()
                checkpointer.close()
        dcpfast.load(path / "step-000000", fresh)
        assert_same(fresh.state_dict(), model.state_dict())

    run_ranks(3, job)


def test_replicas_of_a_distributed_entry_must_be_equal(path):
    def job(rank):
        average = DTensor.from_local(torch.full([3], float(rank)), mesh(2), [Replicate()])
        with pytest.raises(dcpfast.CheckpointError, match="'average' differs between ranks"):
            dcpfast.save(path, nn.Module(), state={"average": average})

    run_ranks(2, job)


def test_moments_that_differ_under_equal_weights_are_kept_by_rank(path):
    def job(rank):
        model, optimizer = started("plain", steps=1)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data)
        with warns_only("ranks hold different values"):
            dcpfast.save(path, model, optimizer)
        dcpfast.load(path, *(resumed := started("plain", seed=1)))
        assert_same(resumed[1].state_dict(), optimizer.state_dict())

    run_ranks(2, job)


def test_replicas_of_a_shard_that_differ_are_kept_by_rank(path):
    def model_of(value):
        model, both = nn.Module(), mesh(2, 2, names=("replicate", "shard"))
        local = torch.full((2, 3), value)
        model.weight = nn.Parameter(DTensor.from_local(local, both, [Replicate(), Shard(0)]))
        return model

    def job(rank):
        with warns_only("ranks hold different values for 'weight'"):
            dcpfast.save(path, model_of(1 + rank / 64))
        dcpfast.load(path, model := model_of(0.0))
        assert_same(model.weight.to_local(), torch.full((2, 3), 1 + rank / 64))

    run_ranks(4, job)


def test_equal_replicas_are_saved_once(path):
    def job(rank):
        model, optimizer = started("ddp")
        train(model, optimizer, range(2))
        with warns_only():
            dcpfast.save(path, model, optimizer)

    run_ranks(2, job)
    keys = checkpoints.stock_metadata(path).state_dict_metadata
    assert {key.split(".")[3] for key in keys if key.startswith("dcpfast.ranks.")} == {"rng"}


def test_replicas_that_are_sharded_now_all_take_one_ranks(path):
    def job(rank):
        model, optimizer = started("plain", steps=1, outputs=2)
        with warns_only("ranks hold different values"):
            dcpfast.save(path, model, optimizer)
        with warns_only("it is sharded now, so all took one rank's"):
            dcpfast.load(path, *(sharded := started("fsdp2", seed=1, outputs=2)))
        own = {name: optimizer.state[it] for name, it in model.named_parameters()}
        return [model.state_dict(), own], [weights(sharded[0]), optimizer_state(*sharded)]

    for found, expected in zip(*reversed(run_ranks(2, job)[0]), strict=True):
        assert_same(found, expected)


def rescued(root, kind):
    model, optimizer = started(kind, outputs=2)
    with contextlib.suppress(KeyError), dcpfast.Checkpointer(root, model, optimizer) as manager:
        train(model, optimizer, range(1), manager.step)
        dist.barrier()
        raise KeyError
    return weights(model) if kind == "ddp" else model.state_dict()


@pytest.mark.parametrize(("kind", "warning"), [("plain", ["was saved by rank"]), ("ddp", [])])
def test_a_rescue_says_whether_its_replicas_differed(path, kind, warning):
    def resume(rank, kind):
        model, optimizer = started(kind, seed=1, outputs=2)
        with warns_only(*warning):
            assert dcpfast.Checkpointer(path, model, optimizer).resume() == 1
        return dict(model.state_dict()) if kind == "plain" else None

    first, _ = run_ranks(2, lambda rank: rescued(path, kind))
    for found in run_ranks(3, resume, "plain"):
        assert_same(found, dict(first))
    run_ranks(2, resume, "fsdp2")


def test_groups_of_flat_shards_that_were_trained_apart(path):
    def job(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        runs = []
        for seed in range(2):
            model = FSDP(build("plain", seed), group, device_id=torch.device("cpu"))
            runs.append((model, adamw(model.parameters())))
        train(*runs[0], range(1))
        with warns_only("ranks hold different values"):
            dcpfast.save(path, *runs[0])
        dcpfast.load(path, *runs[1])
        for run in runs:
            train(*run, range(1, 2))
        assert_same(*(next(model.parameters()) for model, _ in runs))

    run_ranks(4, job)


@pytest.mark.parametrize("rename", [None, {"model.weight": "model.table"}])
def test_a_ranks_own_shard_goes_back_only_to_its_own_rows(path, rename):
    def model(name, whole, placements):
        grid = dist.init_device_mesh("cpu", (2, 2))
        local = whole.chunk(2)[grid.get_coordinate()[placements.index(Shard(0))]]
        return nn.ParameterDict({name: DTensor.from_local(local.clone(), grid, placements)})

    def job(rank):
        rows, name = torch.arange(4.0), "table" if rename else "weight"
        saved = model("weight", rows + 10 * (rank // 2), [Replicate(), Shard(0)])
        with warns_only("ranks hold different values"):
            dcpfast.save(path, saved)
        same = model(name, -rows, [Replicate(), Shard(0)])
        with warns_only():
            dcpfast.load(path, same, rename=rename)
        assert_same(same[name].to_local(), saved["weight"].to_local())
        turned = model(name, -rows, [Shard(0), Replicate()])
        with warns_only(*["sharded in another way now"] * (rank in (1, 2))):
            dcpfast.load(path, turned, rename=rename)
        return turned[name].to_local().tolist()

    assert run_ranks(4, job) == [[0, 1], [0, 1], [2, 3], [12, 13]]
