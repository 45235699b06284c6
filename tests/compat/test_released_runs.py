"""Training checkpoints and run folders that a release wrote resume to the values that it had."""

import json
import shutil
from pathlib import Path

import dcpfast
import pytest
from released_runs import WORLD_SIZE, WRAPPERS, Run
from support.checkpoints import listing
from support.ranks import run_ranks

LAYOUT_1 = Path(__file__).parent.parent / "corpus" / "dcpfast-training-1"


def expected(wrapper, step):
    return json.loads((LAYOUT_1 / wrapper / "expected.json").read_text())[str(step)]


def assert_at(run, rank, values):
    assert run.shared_values() == values["shared"]
    assert run.own_values() == values["own"][rank]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_save_a_periodic_save_and_a_rescue_load(wrapper):
    def job(rank):
        (rescue,) = (LAYOUT_1 / wrapper).glob("run/rescue-000003-*")
        for step, path in enumerate(["saved", "run/step-000002", rescue], 1):
            run = Run(wrapper, seed=1)
            report = run.call(dcpfast.load, LAYOUT_1 / wrapper / path)
            assert (report.verified, report.rng, report.notes) == ("checkpoint", "restored", [])
            assert (report.saved_world_size, report.step) == (2, None if step == 1 else step)
            assert_at(run, rank, expected(wrapper, step))

    run_ranks(WORLD_SIZE, job)


def test_they_load_on_another_world_size_under_another_wrapper():
    def job(rank):
        for saved_by, wrapper in zip(WRAPPERS, [*WRAPPERS[1:], WRAPPERS[0]], strict=True):
            (rescue,) = (LAYOUT_1 / saved_by).glob("run/rescue-000003-*")
            run = Run(wrapper, seed=1)
            run.call(dcpfast.load, rescue, on_world_change="skip")
            assert run.shared_values() == expected(saved_by, 3)["shared"]

    run_ranks(3, job)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_run_resumes_past_what_never_finished_and_is_retained(tmp_path, wrapper):
    def job(rank):
        run = Run(wrapper, seed=1)
        checkpointer = run.call(dcpfast.Checkpointer, root, every=7, keep=1)
        with pytest.warns(dcpfast.ResumeWarning) as caught:
            assert checkpointer.resume() == 3
        unfinished, refused = (str(warning.message) for warning in caught)
        assert unfinished.endswith("step-000006: its save never finished")
        assert "rescue-000004-" in refused and "on rank 0, optimizer.step() had run" in refused
        assert_at(run, rank, expected(wrapper, 3))
        with checkpointer:
            for _ in range(4):
                run.step()
                checkpointer.step()

    root = shutil.copytree(LAYOUT_1 / wrapper / "run", tmp_path / "run")
    run_ranks(WORLD_SIZE, job)
    assert listing(root) == ["step-000007"]
