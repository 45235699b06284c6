"""Optimizers that hold others, train master weights, have hooks, or are partitioned."""

import dcpfast
import pytest
import torch
from dcpfast import CheckpointError
from support.checkpoints import assert_same
from support.optimizers import Combined, Hooked, Lookahead, OverMasters, zero
from support.ranks import run_ranks
from support.training import WIDTH, adamw, build, started, weights, wrap
from support.warned import warns_only


def narrow_run(kind, make, seed):
    model = wrap(build("plain", seed, outputs=2).bfloat16(), kind)
    return model, make(model.parameters())


def train(model, optimizer, steps):
    for step in steps:
        seed = 10 * step + torch.distributed.get_rank()
        batch = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))
        model(batch.bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"])
def test_each_resumes_exactly(tmp_path, kind):
    def job(rank):
        for make in [Combined, Lookahead, OverMasters, Hooked, *[zero] * (kind == "ddp")]:
            run, resumed = narrow_run(kind, make, 0), narrow_run(kind, make, 1)
            train(*run, range(3))
            with warns_only():
                dcpfast.save(tmp_path / make.__name__, *run)
                dcpfast.load(tmp_path / make.__name__, *resumed)
            for model, optimizer in (run, resumed):
                train(model, optimizer, range(3, 7))
            assert_same(weights(resumed[0]), weights(run[0]), make.__name__)

    run_ranks(2, job)


@pytest.mark.parametrize("make", [Combined, Lookahead, OverMasters, Hooked])
def test_each_is_resharded(tmp_path, make):
    """Out to three ranks and back, after which it must go on as if it had stayed."""

    def there(rank):
        with warns_only():
            dcpfast.load(tmp_path / "two", *(run := narrow_run("fsdp2", make, 1)))
            dcpfast.save(tmp_path / "three", *run)

    def job(rank, is_back):
        run = narrow_run("fsdp2", make, 2 * is_back)
        if is_back:
            dcpfast.load(tmp_path / "three", *run)
        else:
            train(*run, range(3))
            dcpfast.save(tmp_path / "two", *run)
        train(*run, range(3, 5))
        return weights(run[0])

    expected = run_ranks(2, job, False)[0]
    run_ranks(3, there)
    assert_same(run_ranks(2, job, True)[0], expected)


def test_masters_of_flat_shards_are_refused_at_another_world_size(path):
    def load(rank):
        with pytest.raises(CheckpointError, match=r"dcpfast\.masters\.rank"):
            dcpfast.load(path, *narrow_run("fsdp1", OverMasters, 1))

    run_ranks(2, lambda rank: dcpfast.save(path, *narrow_run("fsdp1", OverMasters, 0)))
    run_ranks(3, load)


def test_zero_state_moves_to_another_world_size_and_to_a_plain_optimizer(path):
    def save(rank):
        model, optimizer = started("ddp", zero, steps=2)
        dcpfast.save(path, model, optimizer)
        optimizer.consolidate_state_dict()
        return rank or optimizer.state_dict()["state"]

    def load(rank):
        model, optimizer = started("ddp", zero, seed=1)
        dcpfast.load(path, model, optimizer)
        optimizer.consolidate_state_dict()
        return rank or optimizer.state_dict()["state"]

    expected = run_ranks(2, save)[0]
    assert_same(run_ranks(3, load)[0], expected)
    dcpfast.load(path, *(plain := started("plain", seed=1)))
    assert_same(plain[1].state_dict()["state"], expected)


def test_a_wrappers_state_that_nothing_takes_gives_a_warning(path):
    dcpfast.save(path, *(saved := started("plain", Lookahead, steps=1)))
    with warns_only("the outer one's state was left unread", "dcpfast.wrappers.0.* left unread"):
        dcpfast.load(path, *(plain := started("plain", adamw)))
    assert_same(plain[1].state_dict()["state"], saved[1].inner.state_dict()["state"])


class Warmup:
    """It has no state dict."""

    def __init__(self, parameters, warmup_steps=4):
        self.optimizer, self.warmup_steps, self.n_steps = adamw(parameters), warmup_steps, 0

    def step(self):
        self.n_steps += 1
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()


def test_a_wrappers_numbers_are_restored_and_the_report_says_so(path):
    dcpfast.save(path, *started("plain", Warmup, steps=3))
    model, wrapper = started("plain", lambda own: Warmup(own, warmup_steps=9))
    wrapper.n_steps = 5
    with warns_only():
        (note,) = dcpfast.load(path, model, wrapper).notes
    assert note == "in the Warmup, the checkpoint replaced warmup_steps=9 with 4, n_steps=5 with 3"
    assert (wrapper.n_steps, wrapper.warmup_steps) == (3, 4)


def test_each_pipeline_stage_has_masters_of_its_own(path):
    def job(rank):
        def stage(seed):
            torch.manual_seed(seed)
            model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(4, 4)}).bfloat16()
            return model, OverMasters(model.parameters())

        with warns_only():
            dcpfast.save(path, *(saved := stage(rank)))
            dcpfast.load(path, *(found := stage(5)))
        assert_same(found[1].masters[0], saved[1].masters[0])

    run_ranks(2, job)


def test_masters_that_were_not_saved_give_a_warning(path):
    dcpfast.save(path, narrow_run("plain", OverMasters, 0)[0])
    with warns_only("master copies were not, and its next step would undo the load"):
        dcpfast.load(path, *narrow_run("plain", OverMasters, 1), strict=False)


def test_masters_in_another_order_are_refused(path):
    dcpfast.save(path, *narrow_run("plain", OverMasters, 0))
    model = build("plain", 1, outputs=2).bfloat16()
    first, second = model.blocks
    swapped = [model.first, second, first, model.last, model.head]
    optimizer = OverMasters(param for module in swapped for param in module.parameters())
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"copy of 'blocks\.0\.up\.weight', but is"):
            dcpfast.load(path, model, optimizer)
    dcpfast.load(path, model, OverMasters(model.parameters()))


def test_parameters_of_another_model_are_not_taken_for_masters(path):
    with pytest.raises(CheckpointError, match="parameters are not the model's"):
        dcpfast.save(path, build("plain"), adamw(build("plain").parameters()))
