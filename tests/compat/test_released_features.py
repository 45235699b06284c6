"""Each kind of run that release 71f6fa0 wrote resumes to the values that it had, and goes on."""

import json
import re
import shutil
from pathlib import Path

import dcpfast
import pytest
import torch
from released_features import RUNS, Described, Lines, SharedFiles, SkipFrozen
from support.checkpoints import listing
from support.ranks import run_ranks
from support.warned import warns_only

RELEASE = Path(__file__).parent.parent / "corpus" / "dcpfast-71f6fa0"
EACH_RUN = pytest.mark.parametrize("name", RUNS)


def checkpoints_of(name):
    """Each checkpoint's folder and its values by rank, in the order in which they were saved."""
    folders = {
        re.sub(r"-[0-9a-f]{8}\b", "", folder.name): folder
        for folder in (RELEASE / name / "run").iterdir()
    }
    expected = json.loads((RELEASE / name / "expected.json").read_text())
    return [(folders[checkpoint], values) for checkpoint, values in expected.items()]


def step_of(folder):
    return int(folder.name.split("-")[1])


def copy_of(name, tmp_path):
    return shutil.copytree(RELEASE / name / "run", tmp_path / "run")


def assert_resumes(kind, root, folder, by_rank, rank, **options):
    run = kind(seed=1)
    checkpointer, expected = run.checkpointer(root, every=1), by_rank[rank]
    is_partial = bool(kind.lost_ranks) and folder.name.startswith("rescue")
    if is_partial and rank in kind.lost_ranks:
        expected = expected | {"per_rank": run.values()["per_rank"]}
    with warns_only(*["no part from rank"] * is_partial):
        assert checkpointer.resume(exact=not is_partial, **options) == step_of(folder)
    assert checkpointer.report.verified == "checkpoint"
    found = run.values()
    if is_partial and rank in kind.lost_ranks:
        assert checkpointer.report.rng == "derived"
        expected["draws"] = found["draws"]
    assert found == expected
    return run, checkpointer


@EACH_RUN
def test_each_checkpoint_resumes_and_the_run_goes_on(name, tmp_path):
    def job(rank):
        for folder, by_rank in older:
            assert_resumes(kind, root, folder, by_rank, rank, at=folder.name)[1].close()
        run, checkpointer = assert_resumes(kind, root, *newest, rank)
        with checkpointer:
            values = run.advance(checkpointer)
        checkpointer.close()
        assert_resumes(kind, root, Path(checkpointer.stats.path), {rank: values}, rank)
        assert checkpointer.stats.step == step_of(newest[0]) + 1

    kind, root = RUNS[name], copy_of(name, tmp_path)
    *older, newest = checkpoints_of(name)
    run_ranks(kind.world_size, job)


@EACH_RUN
def test_the_tools_open_each_checkpoint(name, tmp_path):
    for folder, _ in checkpoints_of(name):
        assert dcpfast.verify(folder)["ok"]
        assert dcpfast.inspect(folder, values=True)["values"]
        assert dcpfast.clean(folder)["leftovers"] == []
        dcpfast.copy(folder, tmp_path / folder.name)
        assert dcpfast.diff(folder, tmp_path / folder.name)["identical"]
    assert dcpfast.ls(RELEASE / name / "run")["resume"] == folder.name or RUNS[name].lost_ranks


def test_tags_and_lines_keep_their_meaning(tmp_path):
    def job(rank):
        for at, folder in [("best", second), (3, rescue), ("after the spike", forked), (2, forked)]:
            assert_resumes(Lines, root, *folder, rank, at=at)
        run = Lines(seed=1)
        checkpointer = run.checkpointer(root, every=1, keep=1)
        assert checkpointer.resume() == 3
        with checkpointer:
            run.advance(checkpointer)

    root = copy_of("lines", tmp_path)
    _, second, _, forked, rescue = checkpoints_of("lines")
    run_ranks(1, job)
    tagged, set_aside = ["step-000002", "step-000002-line2"], "step-000003"
    assert listing(root) == ["dcpfast-run.json", *tagged, set_aside, "step-000004-line2"]


def test_new_saves_share_the_released_files(tmp_path):
    def job(rank):
        run, checkpointer = assert_resumes(SharedFiles, root, *newest, rank)
        with checkpointer:
            run.advance(checkpointer)
        assert checkpointer.stats.shared_bytes == SharedFiles.shared_bytes

    root, newest = copy_of("shared-files", tmp_path), checkpoints_of("shared-files")[-1]
    run_ranks(1, job)


def test_a_released_fingerprint_refuses_another_base():
    def job(rank):
        for folder, _ in checkpoints_of("skip-frozen"):
            run = SkipFrozen(seed=1)
            run.model.first.weight.to_local()[0, 0] += rank
            with pytest.raises(dcpfast.CheckpointError, match=r"first\.weight.*has other values"):
                dcpfast.load(folder, run.model, run.optimizer)

    run_ranks(2, job)


def test_a_released_description_shows_a_lost_tie_and_an_unfilled_buffer():
    def job(rank):
        run = Described(seed=1)
        run.model.rotary.zero_()
        run.model.tied.weight = torch.nn.Parameter(torch.zeros(4, 3))
        with warns_only(r"tied\.weight", "'rotary' are not persistent"):
            dcpfast.load(checkpoints_of("described")[0][0], run.model)
        with warns_only():
            dcpfast.load(checkpoints_of("described")[0][0], Described(seed=1).model)

    run_ranks(1, job)
