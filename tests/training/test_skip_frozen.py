"""`skip_frozen=True`."""

import dcpfast
import pytest
from dcpfast import Checkpointer, CheckpointError
from support.fine_tuning import FROZEN_BYTES, FineTune
from support.ranks import run_ranks
from support.subclasses import quantized
from support.training import assert_same_weights, set_frozen, started, weights
from support.warned import warns_only
from torch import nn


def saved_weights(path):
    return {key for key in dcpfast.inspect(path)["tensors"] if key.startswith("model.")}


HEAD = {"model.head.weight", "model.head.bias"}


@pytest.mark.parametrize(
    ("before", "after"), [("fsdp2", "fsdp1"), ("fsdp1", "ddp"), ("tp", "fsdp2")]
)
def test_the_fingerprint_holds_under_any_sharding(before, after, path):
    def saving(rank):
        model, optimizer = started(before, frozen=True, outputs=2)
        if before == "tp":
            # Older versions of tensor parallelism make every parameter trainable.
            set_frozen(model, True)
        dcpfast.save(path, model, optimizer, skip_frozen=True)

    def loading(rank):
        with warns_only():
            assert "4 frozen weights were checked" in str(
                dcpfast.load(path, *started(after, frozen=True, outputs=2))
            )
        model, optimizer = started(after, seed=1, frozen=True, outputs=2)
        expected = weights(model)
        with pytest.raises(CheckpointError, match=r"blocks\.0\.up\.weight was left out by skip_fr"):
            dcpfast.load(path, model, optimizer)
        assert_same_weights(model, expected)

    run_ranks(4, saving)
    assert not any("blocks.0" in key for key in saved_weights(path))
    run_ranks(3, loading)


def test_any_other_base_is_an_error(path):
    dcpfast.save(path, FineTune().step().model, skip_frozen=True)
    assert saved_weights(path) == HEAD and dcpfast.inspect(path)["bytes"] < FROZEN_BYTES / 10
    swapped, lacking = FineTune().model, FineTune().model
    swapped.backbone[0].weight[[0, 1]] = swapped.backbone[0].weight[[1, 0]]
    del lacking.backbone[1]
    for model, message in [
        (swapped, "has other values"),
        (FineTune().model.bfloat16(), "was float32 .512, 512., but is bfloat16"),
        (lacking, "unexpected: model.backbone.1.weight"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            dcpfast.load(path, model)
    with pytest.raises(CheckpointError, match="First load the base"):
        dcpfast.load(path, swapped, strict=False)
    dcpfast.load(path, nn.ModuleDict({"a": FineTune().model}), rename={"model.": "model.a."})


def test_tied_and_quantized_weights(path):
    def built(seed):
        model = nn.ModuleDict({name: nn.Linear(3, 8) for name in "ab"})
        model.a.weight = model.b.weight = nn.Parameter(quantized(8, 3, seed=seed), False)
        return model

    dcpfast.save(path, built(0), skip_frozen=True)
    assert saved_weights(path) == {"model.a.bias", "model.b.bias"}
    dcpfast.load(path, built(0))
    with pytest.raises(CheckpointError, match="has other values"):
        dcpfast.load(path, built(1))


def checkpointer_of(run, path, **options):
    return Checkpointer(path, run.model, run.optimizer, every=1, skip_frozen=True, **options)


def test_a_save_fails_on_every_rank_once_a_skipped_weight_has_changed(path):
    def job(rank):
        checkpointer = checkpointer_of(run := FineTune("ddp"), path)
        run.step()
        checkpointer.step()
        run.step().model.module.backbone[0].weight.data[5, 5] += rank
        with pytest.raises(CheckpointError, match=r"on rank 1.*backbone\.0\.weight.*has changed"):
            checkpointer.step()
        assert checkpointer_of(FineTune("ddp"), path).resume() == 1

    run_ranks(2, job)


def test_what_the_next_start_will_not_have_is_never_skipped(path):
    """A weight that is unfrozen, or that a resume has loaded, is no longer the base's."""
    checkpointer = checkpointer_of(run := FineTune(), path)
    layer = run.model.backbone[0]
    with checkpointer:
        for is_trained in (False, True, False):
            layer.requires_grad_(is_trained).weight.data += is_trained
            run.step()
            checkpointer.step()
    later = checkpointer_of(resumed := FineTune(), path)
    assert later.resume() == 3
    assert_same_weights(resumed.model, weights(run.model))
    resumed.step()
    later.step()
    later.close()
    found = [saved_weights(it) - HEAD for it in sorted(path.glob("step-*"))]
    assert found == [set(), *[{"model.backbone.0.weight"}] * 3]


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_rescue_skips_a_base_that_is_unchanged(has_changed, path):
    run = FineTune()
    checkpointer = Checkpointer(path, run.model, run.optimizer, skip_frozen=True)
    with pytest.raises(MemoryError), checkpointer:
        run.step().model.backbone[0].weight.data += has_changed
        checkpointer.step()
        raise MemoryError
    if has_changed:
        with warns_only("has changed since the run began"):
            assert checkpointer_of(FineTune(), path).resume() == 0
        return
    assert saved_weights(*path.glob("rescue-*")) == HEAD
    resumed = FineTune()
    assert checkpointer_of(resumed, path).resume() == 1
    assert_same_weights(resumed.model, weights(run.model))
