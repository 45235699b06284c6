"""What the matrix does not vary: other readers, other world sizes, and frozen quantized weights."""

import bitsandbytes as bnb
import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastSavePlanner, FastWriter, NotSupported
from support import checkpoints
from support.checkpoints import assert_same
from support.libraries import (
    OPTIMIZERS,
    TORCHAO,
    WIDTH,
    Job,
    Net,
    Recipe,
    float8,
    fsdp2,
    int8,
    nf4,
    qlora,
)
from support.ranks import run_ranks
from support.subclasses import assert_same_bits, local_of, opened
from support.training import mesh
from support.warned import warns_only
from torch.distributed.tensor import DTensor, Shard
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_


def frozen(config):
    def convert(model):
        quantize_(model, config)
        return model

    return convert


WEIGHTS = {
    "float8 training": float8,
    "int8 training": int8,
    "nf4": nf4,
    "frozen int8": frozen(Int8WeightOnlyConfig()),
    "frozen float8": frozen(Float8WeightOnlyConfig()),
}


def build(convert, seed):
    torch.manual_seed(seed)
    return convert(Net())


@pytest.mark.parametrize("convert", WEIGHTS.values(), ids=WEIGHTS)
def test_weights_keep_their_bits_through_every_call(tmp_path, convert):
    saved = build(convert, 0)
    assert any(hasattr(it, "__tensor_flatten__") for it in saved.parameters())
    with warns_only():
        dcpfast.save(tmp_path / "run", saved)
        writer = FastWriter(tmp_path / "async")
        # The default planner asks whether a tensor is pinned, which not every class can answer.
        options = {"storage_writer": writer, "planner": FastSavePlanner(), "no_dist": True}
        dcp.async_save({"model": saved.state_dict()}, **options).result()
        for name in ("run", "async"):
            dcpfast.load(tmp_path / name, found := build(convert, 1))
            assert_same_bits(found.state_dict(), saved.state_dict())
            checkpoints.load(state := {"model": build(convert, 1).state_dict()}, tmp_path / name)
            assert_same_bits(state["model"], saved.state_dict())


@pytest.mark.parametrize("optimizer", TORCHAO)
def test_stock_torch_reads_low_bit_state(path, optimizer):
    def job(rank):
        saved, found = (Job(Recipe("fsdp2", optimizer), seed).run(2) for seed in range(2))
        saved.call(dcpfast.save, path)
        moments = [it.optimizer.state[it.model.block.up.weight]["exp_avg"] for it in (saved, found)]
        dcp.load({"optim.state.block.up.weight.exp_avg": moments[1]}, checkpoint_id=path)
        assert_same_bits(*moments)

    run_ranks(2, job)


@pytest.mark.parametrize("optimizer", TORCHAO)
@pytest.mark.parametrize(("saving", "loading"), [(2, 1), (1, 2)])
def test_low_bit_state_is_resharded_with_its_class(path, optimizer, saving, loading):
    def moment(job):
        local = local_of(job.optimizer.state[job.model.block.up.weight]["exp_avg"])
        return type(local).__name__, local.dequantize(torch.float32)

    def save(rank):
        dcpfast.save(path, (job := Job(Recipe("fsdp2", optimizer), 0).run(2)).model, job.optimizer)
        return moment(job)

    def load(rank):
        with warns_only():
            dcpfast.load(path, (job := Job(Recipe("fsdp2", optimizer), 1)).model, job.optimizer)
        loaded = moment(job)
        job.run(1)
        return loaded

    (names, expected), (found_names, found) = (
        zip(*run_ranks(*it), strict=True) for it in ((saving, save), (loading, load))
    )
    assert {*names} == {*found_names} != {"Tensor"}
    assert_same(torch.cat(found), torch.cat(expected))


def test_float8_weights_are_resharded_and_load_into_a_plain_model(path):
    def save(rank):
        dcpfast.save(path, fsdp2(build(float8, 0)))

    def load(rank):
        with warns_only():
            dcpfast.load(path, model := fsdp2(build(float8, 1)))
        assert_same_bits(model.state_dict(), fsdp2(build(float8, 0)).state_dict())

    run_ranks(2, save)
    run_ranks(3, load)
    dcpfast.load(path, plain := Net())
    assert_same(plain.state_dict(), build(lambda it: it, 0).state_dict())


def test_nf4_shards_are_refused_by_name_at_another_world_size(path):
    run_ranks(2, lambda rank: dcpfast.save(path, fsdp2(build(nf4, 0))))
    before = opened((model := build(nf4, 1)).state_dict())
    with pytest.raises(NotSupported, match=r"'model\.block\.down\.weight' is a NF4Tensor, and can"):
        dcpfast.load(path, model)
    assert_same(opened(model.state_dict()), before)
    assert model(torch.ones(1, WIDTH)).isfinite().all()


@pytest.mark.parametrize("kind", ["frozen int8", "frozen float8"])
def test_a_plain_model_takes_the_values_of_frozen_weights(path, kind):
    dcpfast.save(path, saved := build(WEIGHTS[kind], 0))
    dcpfast.load(path, plain := Net())
    assert_same(plain.head.weight, saved.head.weight.dequantize())


def test_frozen_float8_shards_are_cut_again(path):
    def rows(seed, rank, size):
        whole = build(WEIGHTS["frozen float8"], seed).head.weight.detach()
        local = whole[rank * 16 // size : (rank + 1) * 16 // size]
        options = {"run_check": False, "shape": whole.shape, "stride": whole.stride()}
        return {"weight": DTensor.from_local(local, mesh(size), [Shard(0)], **options)}

    def load(rank):
        dcpfast.load(path, torch.nn.Identity(), state=(state := rows(1, rank, 4)))
        assert_same_bits(state, rows(0, rank, 4))

    run_ranks(2, lambda rank: dcpfast.save(path, torch.nn.Identity(), state=rows(0, rank, 2)))
    run_ranks(4, load)


def test_4_bit_layers_load_from_a_file_and_as_an_entry(tmp_path):
    saved, batch = build(qlora, 0).eval(), torch.ones(1, WIDTH, requires_grad=True)
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    dcpfast.load(tmp_path / "a.pt", from_file := build(qlora, 1).eval())
    dcpfast.save(tmp_path / "run", torch.nn.Identity(), state={"reference": saved})
    state = {"reference": build(qlora, 1).eval()}
    dcpfast.load(tmp_path / "run", torch.nn.Identity(), state=state)
    assert_same(from_file(batch), saved(batch))
    assert_same(state["reference"](batch), saved(batch))


def test_4_bit_shards_load_whole(path):
    run_ranks(2, lambda rank: dcpfast.save(path, fsdp2(build(qlora, 0))))
    with warns_only():
        dcpfast.load(path, found := build(qlora, 1))
    assert_same_bits(found.state_dict(), build(qlora, 0).state_dict())


def test_bitsandbytes_optimizers_are_told_apart_by_their_state(tmp_path):
    def run(make):
        return (model := Net()), make(model.parameters())

    model, optimizer = run(bnb.optim.AdamW8bit)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    dcpfast.save(tmp_path / "run", model, optimizer)
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "a.pt")
    for name in ("run", "a.pt"):
        dcpfast.load(tmp_path / name, *(alike := run(bnb.optim.PagedAdamW8bit)))
        assert_same_bits(alike[1].state_dict()["state"], optimizer.state_dict()["state"])
    for other in (bnb.optim.AdamW, torch.optim.AdamW, OPTIMIZERS["adamw8bit"]):
        with pytest.raises(dcpfast.CheckpointError, match="another kind of optimizer"):
            dcpfast.load(tmp_path / "run", *run(other))
