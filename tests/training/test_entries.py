"""`state`, `per_rank`, extra state and the random generators."""

import collections
import copy
import fractions
import random

import dcpfast
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError
from support import checkpoints
from support.checkpoints import assert_same
from support.ranks import run_ranks
from support.sharding import locals_of, striped
from support.training import build, recipe_state, started, weights, wrap
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler


class Box:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


@pytest.fixture
def model():
    return build("plain")


SHAPES = {
    "grown list": ([1], [1, 2, 3]),
    "shrunk list": ([torch.ones(1)] * 3, [torch.zeros(2)]),
    "grown dict": ({"a": 1}, {"z": 1, "b": {"c": [torch.ones(2), {}]}, "a": 2}),
    "emptied dict": ({"a": 1}, {}),
    "integer keys": ({}, collections.Counter({30: 1, -2: 4})),
    "keys spelled alike": ({}, {1: "a", "1": "b"}),
    "dotted keys": ({}, {"a.b": 1, "a": {"b": 2}}),
    "tuple keys": ({}, {(1, 2): torch.ones(1)}),
    "default dict": ({}, collections.defaultdict(list, a=[1])),
    "resized tensor": (torch.zeros(2), torch.arange(6).view(2, 3)),
    "new tensor": (None, torch.ones(0, 3, dtype=torch.bfloat16)),
    "tensor to none": (torch.ones(1), None),
    "aliased tensors": ([torch.zeros(1)] * 2, [torch.ones(1), torch.full([1], 2.0)]),
    "tuple": ((), (1, "a", torch.ones(1), {"b": {2}})),
}


def test_values_come_back_as_they_were_saved(path, model):
    saved = {name: value for name, (_, value) in SHAPES.items()}
    for keyword in ("state", "per_rank"):
        for hold in (lambda value: value, Box):
            dcpfast.save(path, model, **{keyword: {n: hold(v) for n, v in saved.items()}})
            entries = {name: hold(copy.deepcopy(live)) for name, (live, _) in SHAPES.items()}
            # An entry of per_rank is one pickle, in which torch does not trust a defaultdict.
            dcpfast.load(path, model, **{keyword: entries}, weights_only=keyword == "state")
            found = {name: getattr(entry, "content", entry) for name, entry in entries.items()}
            assert repr(found) == repr(saved)


def test_what_others_may_refer_to_is_refilled_in_place(path, model):
    saved = {"log": [1, 2], "best": torch.ones(2), "last": torch.zeros(2), "boxes": [Box(1), 2]}
    dcpfast.save(path, model, state=saved)
    log, best, box = [], torch.full([2], 9.0), Box(0)
    state = {"log": log, "best": best, "last": best, "boxes": [box]}
    dcpfast.load(path, model, state=state)
    assert (log, best.tolist(), box.content) == ([1, 2], [1, 1], 1)
    assert (state["last"].tolist(), state["boxes"]) == ([0, 0], [box, 2])
    with pytest.raises(CheckpointError, match=r"missing: boxes\.2"):
        dcpfast.load(path, model, state={"boxes": [box, 2, Box(0)]})


def test_tensors_are_refilled_at_any_depth(path, model):
    def entries(average):
        return {
            "table": dict(average.first.state_dict()),
            "nested": [{"tuple": tuple(average.blocks.parameters())}],
            "frozen": average.head.requires_grad_(False).state_dict(keep_vars=True),
        }

    for keyword in ("state", "per_rank"):
        saved, resumed = build("plain", seed=1), build("plain", seed=2)
        resumed.last.load_state_dict(saved.last.state_dict())
        dcpfast.save(path, model, **{keyword: entries(saved)})
        dcpfast.load(path, model, **{keyword: entries(resumed)})
        assert_same(weights(resumed), weights(saved))


def test_a_refill_never_writes_over_something_else(path):
    def entries(model, box, memory):
        return {
            "best": model.state_dict(),
            "bias": model.head.bias.detach(),
            "box": box,
            "of_box": box.weight.detach(),
            "overlapping": [memory[:2], memory[1:]],
            "expanded": torch.zeros(1).expand(2),
        }

    model, box = build("plain"), nn.Linear(1, 1)
    saved = entries(build("plain", seed=1), nn.Linear(1, 1), torch.zeros(3)) | {
        "box": box,
        "overlapping": [torch.ones(2), torch.full([2], 2.0)],
        "expanded": torch.arange(2.0),
    }
    dcpfast.save(path, model, state=saved)
    resumed = build("plain", seed=2)
    state = entries(resumed, nn.Linear(1, 1), torch.zeros(3))
    dcpfast.load(path, resumed, state=state)
    assert_same(weights(resumed), weights(model))
    assert_same(state.pop("box").state_dict(), saved.pop("box").state_dict())
    assert repr(state) == repr(saved)


def test_a_scheduler_that_torchs_recipe_saved_gets_its_integer_keys_back(path):
    model, optimizer = started("plain", steps=1)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [2, 5])
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    state = {"scheduler": scheduler, "scaler": scaler}
    checkpoints.save(recipe_state(model, optimizer) | state, path, dcp.FileSystemWriter)
    state["scheduler"] = lr_scheduler.MultiStepLR(optimizer, [7])
    dcpfast.load(path, model, optimizer, state=state)
    assert state["scheduler"].state_dict() == scheduler.state_dict()
    assert type(state["scheduler"].milestones) is collections.Counter


def test_an_object_needs_the_callers_trust(path, tmp_path, model):
    dcpfast.save(path, model, state={"ratio": fractions.Fraction(1, 3)})
    torch.save({"model": model.state_dict(), "ratio": fractions.Fraction(1, 3)}, tmp_path / "f.pt")
    for source in (path, tmp_path / "f.pt"):
        state = {"ratio": None}
        with pytest.raises(CheckpointError, match=r"fractions\.Fraction.*weights_only=False"):
            dcpfast.load(source, model, state=state)
        dcpfast.load(source, model, state=state, weights_only=False)
        assert state == {"ratio": fractions.Fraction(1, 3)}
    assert "not asked for: 'ratio'" in str(dcpfast.load(path, model))


def draw():
    return random.random(), numpy.random.randn(), torch.rand(1).item()


def seed(number):
    for generator in (random.seed, numpy.random.seed, torch.manual_seed):
        generator(number)


def test_the_generators_can_be_left_out(path, model):
    dcpfast.save(path, model)
    seed(1)
    assert dcpfast.load(path, model, rng=False).rng == "untouched"
    found = draw()
    seed(1)
    assert found == draw()
    dcpfast.save(path, model, rng=False)
    assert dcpfast.load(path, model, rng=True).rng == "untouched"


def test_a_load_of_only_a_model_leaves_the_generators_alone(path, model):
    optimizer = torch.optim.SGD(model.parameters())
    seed(1)
    dcpfast.save(path, model, optimizer)
    saved = draw()
    seed(2)
    own = draw()
    parts = [{"optimizer": optimizer}, {"state": {}}, {"per_rank": {}}, {"rng": True}]
    for given, expected in [({}, own), *((part, saved) for part in parts)]:
        seed(2)
        dcpfast.load(path, model, **given)
        assert draw() == expected, given


def test_another_world_size(tmp_path):
    def saving(rank):
        model = build("plain", norm=True)
        model.norm.running_mean += rank + 1
        seed(rank)
        for name in ("a", "b"):
            dcpfast.save(tmp_path / name, model, per_rank={"loader": Box(rank + 10)})
            draw()

    def loading(rank):
        model, loader = build("plain", seed=1, norm=True), Box("new")
        before = weights(model)

        def load(name, policy):
            seed(rank // 2)
            per_rank = {"loader": loader}
            return dcpfast.load(tmp_path / name, model, per_rank=per_rank, on_world_change=policy)

        with pytest.raises(CheckpointError, match=r'2 ranks.*now 3.*"loader": "skip".*function'):
            load("a", None)
        assert_same(weights(model), before)
        report = load("a", {"loader": "skip"})
        assert (loader.content, report.rng) == ("new", "derived")
        assert "RNG was derived" in str(report)
        assert model.norm.running_mean.tolist() == [1] * 6
        first = draw()
        load("a", "skip")
        assert draw() == first
        load("b", {"loader": lambda *given: {"content": given}})
        assert loader.content == ([{"content": 10}, {"content": 11}], rank, 3)
        from_other_checkpoint = draw()
        seed(rank // 2)
        return first, from_other_checkpoint, draw()

    run_ranks(2, saving)
    alike, twin, other = run_ranks(3, loading)
    assert alike == twin
    numbers = [number for draws in (*alike, *other) for number in draws]
    assert len(set(numbers)) == len(numbers)


class Counting(nn.Linear):
    """It has extra state that grows."""

    def __init__(self):
        super().__init__(6, 6)
        self.seen = {}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_what_differs_between_ranks(path):
    def job(rank):
        model, optimizer = started("fsdp2", steps=1)
        scheduler = lr_scheduler.StepLR(optimizer, 3)
        words = {f"word{n}" for n in range(20)[:: 1 if rank else -1]}
        same = {"words": words, "table": dict.fromkeys(words, numpy.ones(2)), "nan": torch.nan}
        dcpfast.save(path, model, optimizer, state=same)
        before = checkpoints.listing(path)
        scheduler.last_epoch += rank
        for key, state in {
            "step": {"step": 3 + rank},
            "scheduler.last_epoch": {"scheduler": scheduler},
            "box.content": {"box": Box(torch.arange(9.0).roll(rank))},
            "table": {"table": {rank: 0}},
        }.items():
            with pytest.raises(CheckpointError, match=r"differs between ranks.*per_rank") as error:
                dcpfast.save(path, model, optimizer, state=state)
            assert error.value.key == key
        optimizer.state[model.head.bias]["step"] += rank
        with pytest.raises(CheckpointError, match=r"optim\.state\.head\.bias\.step.*same step"):
            dcpfast.save(path, model, optimizer)
        optimizer.state[model.head.bias]["step"] -= rank
        # As an optimizer that works on the local shards keeps its statistics.
        optimizer.state[model.first.weight]["scales"] = torch.full([3], float(rank))
        with pytest.raises(CheckpointError, match=r"first\.weight\.scales.*their own shards"):
            dcpfast.save(path, model, optimizer)
        assert checkpoints.listing(path) == before

        for kind in ("ddp", "fsdp1-flat"):
            saved, resumed = Counting(), Counting()
            saved.seen = {rank: torch.ones(rank + 1)}
            dcpfast.save(path, wrap(saved, kind))
            dcpfast.load(path, wrap(resumed, kind))
            assert_same(resumed.seen, saved.seen)

    run_ranks(2, job)


def test_sharded_state_is_resharded_even_if_it_does_not_exist_yet(path):
    def job(rank):
        model, average = build("fsdp2"), build("fsdp2", seed=1)
        lazy = {name: p.detach() * 2 for name, p in model.named_parameters()}
        dcpfast.save(path, model, state={"average": average, "lazy": lazy})
        state = {"average": build("fsdp2", seed=2), "lazy": {}}
        dcpfast.load(path, model, state=state)
        assert_same(weights(state["average"]), weights(average))
        for name, tensor in lazy.items():
            assert isinstance(state["lazy"][name], DTensor)
            assert_same(state["lazy"][name].to_local(), tensor.to_local())
        stripes = striped(torch.zeros(4, 2), 1)
        dcpfast.save(path, model, state={"old": [striped(torch.eye(4, 2), 1)]})
        dcpfast.load(path, model, state={"old": [stripes]})
        assert_same(locals_of(stripes), locals_of(striped(torch.eye(4, 2), 1)))
        with pytest.raises(CheckpointError, match="distributed tensor"):
            dcpfast.save(path, model, per_rank={"lazy": lazy})

    run_ranks(2, job)


def test_a_models_own_hooks_run(path):
    class Halving(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[f"{prefix}half"] = self.weight.detach() / 2

        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data.copy_(state[f"{prefix}half"] * 2)

    saved, resumed = (nn.ModuleDict({"module": Halving(2, 2, bias=False)}) for _ in range(2))
    dcpfast.save(path, saved)
    assert "model.module.half" in checkpoints.stock_metadata(path).state_dict_metadata
    dcpfast.load(path, resumed)
    assert_same(resumed.module.weight, saved.module.weight)
