"""FastReader under torch's own recipe: get_state_dict, dcp.load, set_state_dict."""

import logging
import warnings

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, FastReader, ResumeWarning
from dcpfast.plugin.reader import Repair
from support.checkpoints import assert_same, fails_with, load, save
from support.ranks import run_ranks
from support.training import (
    FAMILIES,
    RECIPE_OUTPUTS,
    adafactor,
    adamw,
    assert_same_weights,
    build,
    dampened,
    nadam,
    recipe_state,
    set_frozen,
    set_recipe_state,
    sgd,
    train,
    weights,
)

FIRST_BLOCK = [f"blocks.0.{layer}.{p}" for layer in ("up", "down") for p in ("weight", "bias")]
WRAPPERS = ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]


def resume(path, model, optimizer, flat=False, **options):
    state = recipe_state(model, optimizer, flat)
    reader = load(state, path, **options)
    set_recipe_state(model, optimizer, state)
    return reader


def thaw_at_resume(path, kind, make, flat=False):
    model = build(kind, outputs=RECIPE_OUTPUTS)
    optimizer = make(model.parameters())
    set_frozen(model, True)
    train(model, optimizer, range(2))
    save(recipe_state(model, optimizer, flat), path, dcp.FileSystemWriter)
    set_frozen(model, False)
    train(model, optimizer, range(2, 4))

    resumed = build(kind, seed=1, outputs=RECIPE_OUTPUTS)
    optimizer = make(resumed.parameters())
    reader = resume(path, resumed, optimizer, flat)
    train(resumed, optimizer, range(2, 4))
    assert_same_weights(resumed, weights(model), (kind, make, flat))
    assert sorted(reader.report) == sorted(Repair("fresh", f"optim.state.{n}") for n in FIRST_BLOCK)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_parameter_saved_with_no_state_starts_fresh(path, kind):
    def job(rank):
        makers = [adamw, sgd] if kind == "fsdp1-flat" else [adamw, sgd, dampened, nadam]
        for make in makers + [adafactor] * (kind == "ddp"):
            thaw_at_resume(path, kind, make)
        if kind == "fsdp2":
            thaw_at_resume(path, kind, adamw, flat=True)

    run_ranks(2, job)


@pytest.fixture
def with_expert():
    model = build("plain", expert=True)
    optimizer = adamw(model.parameters())
    train(model, optimizer, range(2))
    return model, optimizer


def fresh_pair():
    model = build("plain", seed=1, expert=True)
    return model, adamw(model.parameters())


def test_an_unused_expert_starts_fresh_under_any_prefix(path, with_expert, caplog):
    def as_composer(state):
        return {
            "state": {"model": state["model"], "optimizers": {"DecoupledAdamW": state["optim"]}}
        }

    save(as_composer(recipe_state(*with_expert)), path)
    train(*with_expert, range(2, 4), use_expert=True)
    model, optimizer = fresh_pair()
    state = recipe_state(model, optimizer)
    with caplog.at_level(logging.WARNING, "dcpfast"):
        reader = load(as_composer(state), path)
    set_recipe_state(model, optimizer, state)
    train(model, optimizer, range(2, 4), use_expert=True)
    assert_same_weights(model, weights(with_expert[0]))
    assert len(reader.report) == 4
    assert caplog.text.count("state.optimizers.DecoupledAdamW.state.expert.up.weight") == 1


def drop_field(state):
    del state["optim"]["state"]["head.bias"]["exp_avg"]


def drop_all_state(state):
    state["optim"]["state"].clear()


def drop_weight(state):
    del state["model"]["expert.up.bias"]


@pytest.mark.parametrize("damage", [drop_field, drop_all_state, drop_weight])
def test_other_missing_keys_stay_errors(path, with_expert, damage):
    state = recipe_state(*with_expert)
    damage(state)
    save(state, path)
    with fails_with(RuntimeError, "Missing key"):
        resume(path, *fresh_pair())


def test_a_weight_that_only_ends_alike_is_not_the_parameter(path):
    def optim(*names):
        return {"state": {n: {"sum": torch.ones(2)} for n in names}, "param_groups": [{"lr": 1}]}

    save({"model": {"a": torch.ones(2), "deep.b": torch.ones(2)}, "optim": optim("a")}, path)
    with fails_with(RuntimeError, "Missing key.*optim.state.b.sum"):
        load({"optim": optim("a", "b")}, path)


def optimizer_alone(model, optimizer, flat=False):
    return {"optimizer": recipe_state(model, optimizer, flat)["optim"]}


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_optimizer_saved_by_itself_gives_an_idle_parameter_fresh_state(path, kind):
    def job(rank):
        for flat in [False, True][: 1 + (kind == "fsdp2")]:
            model = build(kind, outputs=RECIPE_OUTPUTS)
            optimizer = adamw(model.parameters())
            set_frozen(model, True)
            train(model, optimizer, range(2))
            save(optimizer_alone(model, optimizer, flat), path / "optimizer")
            save({"model": recipe_state(model, optimizer)["model"]}, path / "model")
            set_frozen(model, False)
            train(model, optimizer, range(2, 4))

            resumed = build(kind, seed=1, outputs=RECIPE_OUTPUTS)
            optimizer = adamw(resumed.parameters())
            state = recipe_state(resumed, optimizer, flat)
            with dcpfast.patch():
                dcp.load({"model": state["model"]}, checkpoint_id=path / "model")
                reader = dcp.FileSystemReader(path / "optimizer")
                dcp.load({"optimizer": state["optim"]}, storage_reader=reader)
            set_recipe_state(resumed, optimizer, state)
            train(resumed, optimizer, range(2, 4))
            assert_same_weights(resumed, weights(model), flat)
            assert set(reader.report) == {
                Repair("fresh", f"optimizer.state.{name}") for name in FIRST_BLOCK
            }

    run_ranks(2, job)


def as_one_value(saved):
    saved["param_groups"] = tuple(saved["param_groups"])


def under_a_wrapper(saved):
    saved["state"] = {f"module.{name}": state for name, state in saved["state"].items()}
    for group in saved["param_groups"]:
        group["params"] = [f"module.{name}" for name in group["params"]]


@pytest.mark.parametrize("respell", [as_one_value, under_a_wrapper])
def test_saved_groups_name_their_parameters_in_any_spelling(path, with_expert, respell):
    state = optimizer_alone(*with_expert)
    respell(state["optimizer"])
    save(state, path)
    report = load(optimizer_alone(*fresh_pair()), path).report
    fresh = {repair.key for repair in report if repair.kind == "fresh"}
    assert fresh == {f"optimizer.state.{n.replace('blocks.0', 'expert')}" for n in FIRST_BLOCK}


@pytest.mark.parametrize("flat", [False, True])
def test_an_optimizer_saved_by_itself_must_name_the_parameter_and_have_state(path, flat):
    model = build("plain")
    save(optimizer_alone(model, adamw(model.parameters()), flat), path)
    with fails_with(RuntimeError, "Missing key.*expert"):
        load(optimizer_alone(*fresh_pair(), flat), path)

    saved = optimizer_alone(*fresh_pair(), flat)["optimizer"]
    save({"optimizer": {k: v for k, v in saved.items() if k.startswith("param_groups")}}, path)
    with fails_with(RuntimeError, "Missing key.*optimizer.state"):
        load(optimizer_alone(*fresh_pair(), flat), path)


def drop_settings(optim, *names):
    for table in optim.get("param_groups", [optim]):
        for key in [key for key in table if key.rpartition(".")[2] in names]:
            del table[key]


@pytest.mark.parametrize("flat", [False, True])
def test_switches_that_an_older_torch_did_not_save_are_kept(path, flat, caplog):
    model = build("plain")
    optimizer = adamw(model.parameters())
    optimizer.param_groups[0]["initial_lr"] = 1.0
    train(model, optimizer, range(2))
    state = recipe_state(model, optimizer, flat)
    drop_settings(state["optim"], "decoupled_weight_decay", "foreach", "capturable")
    save(state, path)
    train(model, optimizer, range(2, 4))

    resumed = build("plain", seed=1)
    optimizer = torch.optim.AdamW(resumed.parameters(), lr=9.0, foreach=False)
    state = recipe_state(resumed, optimizer, flat)
    with dcpfast.patch(), caplog.at_level(logging.WARNING, "dcpfast"):
        reader = load(state, path, dcp.FileSystemReader)
    set_recipe_state(resumed, optimizer, state)
    train(resumed, optimizer, range(2, 4))
    assert_same_weights(resumed, weights(model))
    assert optimizer.param_groups[0]["foreach"] is False
    assert (
        Repair("kept", f"optim.param_groups.{'head.bias' if flat else 0}.foreach") in reader.report
    )
    assert caplog.text.count("not saved, so kept as it is") == 1


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("setting", ["eps", "amsgrad"])
def test_any_other_missing_setting_is_an_error(path, with_expert, flat, setting):
    train(*with_expert, [2], use_expert=True)
    state = recipe_state(*with_expert, flat)
    drop_settings(state["optim"], "fused", setting)
    save(state, path)
    with fails_with(RuntimeError, f"Missing key.*{setting}"):
        resume(path, *fresh_pair(), flat)


@pytest.mark.parametrize("flat", [False, True])
def test_no_repair_lets_another_class_of_optimizer_load(tmp_path, flat):
    names = [
        "Adadelta",
        "Adagrad",
        "Adam",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ]
    switches = "capturable", "decoupled_weight_decay", "fused"

    def state_of(name):
        model = torch.nn.Linear(2, 2)
        return optimizer_alone(model, getattr(torch.optim, name)(model.parameters()), flat)

    for saved in names:
        state = state_of(saved)
        drop_settings(state["optimizer"], *switches)
        save(state, tmp_path / saved)
        load(state_of(saved), tmp_path / saved)
        for live in set(names) - {saved}:
            with fails_with(RuntimeError, "Missing key"):
                load(state_of(live), tmp_path / saved)


def test_repairs_can_be_turned_off(path, with_expert):
    save(recipe_state(*with_expert), path)
    with fails_with(RuntimeError, "Missing key.*optim.state.expert"):
        resume(path, *fresh_pair(), repair=False)
    with fails_with(RuntimeError, "Missing key.*_orig_mod"):
        load({"model": {"_orig_mod.head.bias": torch.ones(1)}}, path, repair=False)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("backwards", [False, True])
def test_keys_match_across_wrappers(path, wrapper, backwards):
    saved, wanted = ["a.w", f"{wrapper}.a.{wrapper}.w"][:: -1 if backwards else 1]
    save({"model": {saved: torch.arange(3.0), f"{saved}2": "text"}}, path)
    state = {"model": {wanted: torch.zeros(3), f"{wanted}2": None}}
    reader = load(state, path)
    assert_same(state, {"model": {wanted: torch.arange(3.0), f"{wanted}2": "text"}})
    assert reader.report[0] == Repair("renamed", f"model.{wanted}", f"model.{saved}")
    load({"model": {saved: torch.zeros(3)}}, path, lambda _: reader)
    assert reader.report == []


def test_an_optimizer_saved_under_a_wrapper_resumes(path, with_expert):
    state = recipe_state(*with_expert)
    for table in (state["model"], state["optim"]["state"]):
        for name in list(table):
            table[f"_orig_mod.{name}"] = table.pop(name)
    (group,) = state["optim"]["param_groups"]
    group["params"] = [f"_orig_mod.{name}" for name in group["params"]]
    save(state, path)
    train(*with_expert, range(2, 4), use_expert=True)
    model, optimizer = fresh_pair()
    optimizer.param_groups[0]["lr"] = 9.0
    resume(path, model, optimizer)
    train(model, optimizer, range(2, 4), use_expert=True)
    assert_same_weights(model, weights(with_expert[0]))


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        (["module.w", "_orig_mod.w"], ["w"]),
        (["w"], ["module.w", "_orig_mod.w"]),
        (["w"], ["w", "module.w"]),
    ],
)
def test_an_ambiguous_match_is_an_error(path, saved, wanted):
    save({key: torch.ones(1) for key in saved}, path)
    state = {key: torch.zeros(1) for key in wanted}
    with fails_with(CheckpointError, "ambiguous"):
        load(state, path)
    assert not any(state.values())


def test_exact_keys_are_never_taken_for_wrappers(path):
    saved = {"w": torch.ones(1), "module.w": torch.full([1], 2.0), "other": 1}
    save(saved, path)
    state = {"w": torch.zeros(1), "module.w": torch.zeros(1)}
    assert load(state, path).report == []
    assert [*map(float, state.values())] == [1, 2]


def test_unread_optimizer_state_gives_a_warning_with_the_cause(path, with_expert):
    save({"optim": with_expert[1]}, path)
    with pytest.warns(ResumeWarning, match=r"optimizer is fresh.*passed straight to dcp.load"):
        load({"optim": fresh_pair()[1]}, path)

    save(recipe_state(*with_expert), path)
    model, optimizer = fresh_pair()
    set_frozen(model, True)
    with pytest.warns(ResumeWarning, match=r"blocks.0.*frozen now"):
        resume(path, model, optimizer)


def test_a_part_that_was_not_asked_for_gives_no_warning(path, with_expert):
    save(recipe_state(*with_expert, flat=True), path)
    model, _ = fresh_pair()
    stage = adamw(model.head.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        load({"model": model.state_dict()}, path)
        resume(path, model, stage, flat=True)
    assert_same(stage.state[model.head.bias], with_expert[1].state[with_expert[0].head.bias])


def test_a_planner_with_its_own_plan_is_left_alone(path):
    class Unwrapping(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            self.state_dict = {"w": self.state_dict["module.w"]}
            return super().create_local_plan()

    save({"w": torch.ones(1)}, path)
    state = {"module.w": torch.zeros(1)}
    assert load(state, path, FastReader, Unwrapping()).report == []
    assert state["module.w"] == 1


def test_groups_that_were_saved_whole_load_under_a_flat_key(path):
    """As `load_sharded_optimizer_state_dict` asks for those of torch 2.3."""
    dcp.save({"optim.param_groups": ({"lr": 0.5},), "other": 1}, checkpoint_id=path)
    found = {"optim.param_groups": None}
    dcp.load(found, storage_reader=FastReader(path))
    assert found == {"optim.param_groups": ({"lr": 0.5},)}
