"""The tools take the steps of a framework's run whole, and `latest` finds one that verifies."""

import errno
import json
import shutil
import zipfile

import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint
from safetensors.torch import save_file
from support.checkpoints import assert_same, flip_bit, listing, needs_rank_local, random_bits, save
from support.commands import refusal, report
from support.kernel import fail_calls, needs_linux
from support.ranks import run_ranks
from support.warned import warns_only

WEIGHT, MOMENT = random_bits((300, 400)), random_bits((400, 300)).T.contiguous()
TRACKER = "latest_checkpointed_iteration.txt"


def trainer_step(root, number):
    """As the Hugging Face Trainer lays one out under FSDP."""
    step = root / f"checkpoint-{number}"
    save({"model": {"weight": WEIGHT}}, step / "pytorch_model_fsdp_0")
    save({"optimizer": {"state": {"weight": {"exp_avg": MOMENT}}}}, step / "optimizer_0")
    torch.save({"cpu": random_bits((5000,))}, step / "rng_state_0.pth")
    torch.save(range(3), step / "training_args.bin")
    (step / "trainer_state.json").write_text(json.dumps({"global_step": number}))
    return step


def flip(file):
    flip_bit(file, file.stat().st_size // 2)


def save_with_zeroed_start(file):
    torch.save(WEIGHT, file)
    file.write_bytes(bytes(512) + file.read_bytes()[512:])


def data_of(folder):
    return next(folder.glob("*.distcp"))


def files_of(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in found}


def states(root):
    return {own["name"]: own["state"] for own in dcpfast.ls(root)["checkpoints"]}


@pytest.mark.parametrize("name", ["step-{}", "step_{}", "iter_{:07}", "global_step_{}"])
def test_steps_go_by_their_numbers_under_any_usual_name(name, tmp_path):
    for number in (9, 10, 100_000):
        save({"weight": WEIGHT}, tmp_path / name.format(number))
    listed = dcpfast.ls(tmp_path)
    assert [own["step"] for own in listed["checkpoints"]] == [9, 10, 100_000]
    assert (listed["resume"], listed["notes"]) == (name.format(100_000), [])
    assert report("latest", tmp_path)["path"] == str(tmp_path / name.format(100_000))
    assert len(dcpfast.verify(tmp_path)["checkpoints"]) == 3


def test_every_tool_takes_a_step_of_several_checkpoints(tmp_path):
    step, other = trainer_step(tmp_path / "run", 5), trainer_step(tmp_path / "run", 6)
    keys = ["model.weight", "optimizer.state.weight.exp_avg"]
    assert sorted(dcpfast.inspect(step)["tensors"]) == keys
    assert dcpfast.verify(step)["ok"] and dcpfast.diff(step, other)["compared"] == 2
    assert dcpfast.copy(step, tmp_path / "backup")["files"][-1] == "trainer_state.json"
    assert files_of(tmp_path / "backup") == files_of(step)
    report("convert", step, tmp_path / "whole.pt")
    expected = {
        "optimizer": {"state": {"weight": {"exp_avg": MOMENT}}},
        "model": {"weight": WEIGHT},
    }
    assert_same(torch.load(tmp_path / "whole.pt"), expected)
    dcpfast.reshard(step, tmp_path / "joined", 2)
    assert not {"optimizer_0", "pytorch_model_fsdp_0"} & {*listing(tmp_path / "joined")}
    for path in (step, step.parent, tmp_path / "joined"):
        dcpfast.load(path, model := torch.nn.Linear(400, 300, bias=False))
        assert_same(model.weight.data, WEIGHT)
    assert "never changed" in refusal("copy", step, step / "inside")


DAMAGE = {
    "optimizer": lambda step: flip(data_of(step / "optimizer_0")),
    "metadata": lambda step: (step / "optimizer_0/.metadata").unlink(),
    "loose": lambda step: flip(step / "rng_state_0.pth"),
    "emptied": lambda step: (step / "training_args.bin").write_bytes(b""),
    "zeroed": lambda step: (step / "rng_state_0.pth").write_bytes(bytes(5000)),
    "zeroed bin": lambda step: (step / "training_args.bin").write_bytes(bytes(5 << 20)),
    "zeroed start": lambda step: save_with_zeroed_start(step / "own.bin"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_part_is_found_and_passed_over(kind, tmp_path):
    good, bad = trainer_step(root := tmp_path / "run", 9), trainer_step(root, 10)
    DAMAGE[kind](bad)
    assert not dcpfast.verify(bad)["ok"]
    assert [own["ok"] for own in dcpfast.verify(root)["checkpoints"]] == [True, False]
    with pytest.raises((CorruptCheckpoint, dcpfast.IncompleteCheckpoint, OSError)):
        dcpfast.copy(bad, tmp_path / "backup")
    assert not (tmp_path / "backup").exists()
    with warns_only("passed over checkpoint-10"):
        assert dcpfast.latest(root) == str(good)


def test_a_users_array_of_zeros_is_no_damage(tmp_path):
    ((step := trainer_step(tmp_path, 1)) / "counts.bin").write_bytes(bytes(64))
    with warns_only("only in part: .counts.bin. has no checksum"):
        assert dcpfast.latest(tmp_path) == str(step)


@needs_linux
@pytest.mark.parametrize("name", ["step-2", "last.ckpt"])
def test_an_io_error_is_raised_and_is_no_damage(name, tmp_path):
    def job(rank):
        fail_calls(pread=errno.EIO)
        for tool in (dcpfast.latest, dcpfast.verify):
            with pytest.raises(OSError, match=name) as raised:
                tool(tmp_path)
            assert raised.value.errno == errno.EIO

    save({"weight": WEIGHT}, tmp_path / name)
    torch.save({"global_step": 2, "lr_schedulers": []}, tmp_path / name / "meta.pt")
    run_ranks(1, job)


@pytest.mark.parametrize("state", [None, '{"global_step": 1'])
def test_a_step_whose_parts_are_intact_may_be_unfinished(state, tmp_path):
    good, bad = trainer_step(tmp_path, 9), trainer_step(tmp_path, 10)
    shutil.rmtree(bad / "optimizer_0")
    file = bad / "trainer_state.json"
    file.unlink() if state is None else file.write_text(state)
    assert states(tmp_path) == {"checkpoint-9": "complete", "checkpoint-10": "unfinished"}
    with warns_only("passed over checkpoint-10: .*trainer_state.json"):
        assert dcpfast.latest(tmp_path) == str(good)
    assert dcpfast.verify(tmp_path)["ok"]


def test_a_tracker_says_which_steps_are_finished(tmp_path):
    for number in (1, 2):
        for role in ("actor", "critic"):
            save({"model": {"weight": WEIGHT}}, tmp_path / f"global_step_{number}" / role)
    (tmp_path / TRACKER).write_text("1\n")
    assert states(tmp_path) == {"global_step_1": "complete", "global_step_2": "unfinished"}
    (tmp_path / TRACKER).write_text("3")
    with warns_only("names step 3, which is not there"):
        assert dcpfast.latest(tmp_path) == str(tmp_path / "global_step_2")
    step = tmp_path / "global_step_1"
    assert "Name one" in refusal("inspect", step)
    dcpfast.copy(step, tmp_path / "backup")
    assert files_of(tmp_path / "backup") == files_of(step)


def test_lightning_steps_are_files_or_folders(tmp_path):
    for name in ("epoch=0-step=9.ckpt", "epoch=1-step=10.ckpt", "epoch=1-step=10-v1.ckpt"):
        torch.save({"state_dict": {"weight": WEIGHT}}, tmp_path / name)
    save({"state_dict": {"weight": WEIGHT}}, sharded := tmp_path / "epoch=2-step=11.ckpt")
    with warns_only("no meta.pt"):
        assert dcpfast.latest(tmp_path) == str(tmp_path / "epoch=1-step=10-v1.ckpt")
    torch.save({"global_step": 11}, sharded / "meta.pt")
    assert dcpfast.latest(tmp_path) == str(sharded)


def test_lightning_steps_go_by_what_they_hold(tmp_path):
    def state(step):
        return {"state_dict": {"weight": WEIGHT}, "global_step": step, "lr_schedulers": []}

    torch.save(state(3), tmp_path / "epoch=0-step=3.ckpt")
    torch.save(state(900), best := tmp_path / "epoch=9-val_loss=0.31.ckpt")
    assert dcpfast.latest(tmp_path) == str(best)
    save({"weight": WEIGHT}, last := tmp_path / "last.ckpt")
    torch.save(state(901), last / "meta.pt")
    assert dcpfast.latest(tmp_path) == str(last)
    torch.save({"state_dict": {}, "global_step": 902}, tmp_path / "weights.ckpt")
    with warns_only("weights.ckpt has neither"):
        assert dcpfast.latest(tmp_path) == str(last)


@pytest.mark.parametrize("content", [b"", bytes(5000), b"PK\x03"])
def test_a_lightning_file_that_was_not_written_is_passed_over(content, tmp_path):
    torch.save({"state_dict": {"weight": WEIGHT}}, good := tmp_path / "step=1.ckpt")
    (tmp_path / "step=2.ckpt").write_bytes(content)
    with warns_only("passed over step=2.ckpt"):
        assert dcpfast.latest(tmp_path) == str(good)
    assert states(tmp_path)["step=2.ckpt"] != "complete"
    assert not dcpfast.verify(tmp_path)["ok"]


@pytest.mark.parametrize("writer", [dcpfast.FastWriter, dcp.FileSystemWriter])
def test_a_step_needs_all_that_a_resume_reads_under_any_name(writer, tmp_path):
    good, no_optimizer, no_generators = (trainer_step(tmp_path, number) for number in (1, 2, 3))
    shutil.rmtree(no_optimizer / "optimizer_0")
    shards = no_generators / "pytorch_model_fsdp_0"
    shutil.rmtree(shards)
    # The second rank has nothing to write, as a replica has not.
    run_ranks(2, lambda rank: save({"model": {"weight": WEIGHT}}, shards, writer))
    # A killed save of more ranks has left this.
    (good / "pytorch_model_fsdp_0/__5_0.distcp").touch()
    save({"model": {"weight": WEIGHT}}, tmp_path / "step_4/pytorch_model_fsdp_0")
    with warns_only("(?s)step_4.*no rng_state_1.pth.*no optimizer_0"):
        assert dcpfast.latest(tmp_path) == str(good)


def test_latest_says_what_it_could_not_verify(tmp_path):
    (step := tmp_path / "step-1").mkdir()
    save_file({"weight": WEIGHT}, step / "model.safetensors")
    with warns_only("only in part: .weight. has no checksum"):
        assert dcpfast.latest(tmp_path) == str(step)


@pytest.mark.parametrize("key", ["state_dict", "model"])
def test_a_sharded_lightning_checkpoint_becomes_one_file(key, tmp_path):
    rest = {"pytorch-lightning_version": "2.6", "hyper_parameters": {"width": 6}, "callbacks": {}}
    save({key: {"weight": WEIGHT}}, sharded := tmp_path / "sharded.ckpt")
    torch.save(rest, sharded / "meta.pt")
    assert report("convert", sharded, tmp_path / "whole.ckpt")["left_out"] == []
    assert_same(torch.load(tmp_path / "whole.ckpt"), {"state_dict": {"weight": WEIGHT}} | rest)


def test_with_no_good_step_there_is_none(tmp_path):
    with warns_only():
        assert dcpfast.latest(tmp_path / "not yet") is None
    assert report("latest", tmp_path, status=1)["path"] is None
    torch.save({"weight": WEIGHT}, tmp_path / "last.ckpt")
    with warns_only("last.ckpt has neither"):
        assert dcpfast.latest(tmp_path) is None
    (tmp_path / "last.ckpt").rename(tmp_path / "last.pt")
    with warns_only("(?s)none of its names is a step's.*last.pt"):
        assert dcpfast.latest(tmp_path) is None
    DAMAGE["loose"](step := trainer_step(tmp_path, 1))
    with warns_only("rng_state_0.pth"):
        assert dcpfast.latest(tmp_path) is None
    with pytest.raises(CheckpointError, match=r"(?s)none of its steps.*rng_state") as raised:
        dcpfast.load(tmp_path, torch.nn.Linear(1, 1))
    assert not isinstance(raised.value, FileNotFoundError)
    with pytest.raises(CheckpointError, match="Give the folder above it"):
        dcpfast.latest(step)


def test_a_checkpointers_root_keeps_to_its_current_line(tmp_path):
    def checkpointer():
        return dcpfast.Checkpointer(tmp_path, torch.nn.Linear(400, 300), every=1)

    with checkpointer() as first:
        for _ in range(4):
            first.step()
            first.wait()
    (second := checkpointer()).resume(at=1)
    with second:
        second.step()
    newest = tmp_path / "step-000002-line2"
    (newest / "eval.pkl").touch()
    assert dcpfast.latest(tmp_path) == str(newest) and dcpfast.verify(newest)["ok"]
    flip(max(newest.glob("*.distcp"), key=lambda file: file.stat().st_size))
    with warns_only("passed over step-000002-line2"):
        assert dcpfast.latest(tmp_path) == str(tmp_path / "step-000001")


def test_a_checkpointer_does_not_advise_renaming_another_trainers_step(tmp_path):
    save({"weight": WEIGHT}, tmp_path / "step-4")
    with pytest.raises(CheckpointError, match="Use another root") as raised:
        dcpfast.Checkpointer(tmp_path, torch.nn.Linear(1, 1)).resume()
    assert "rename" not in str(raised.value)


@pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")
def test_ranks_share_the_reading_and_agree_whichever_finds_the_damage(tmp_path):
    state = {str(number): random_bits((1 << 18,)) for number in range(12)}
    for number, place in enumerate([None, 0.1, 0.5, 0.9]):
        save(state, step := tmp_path / "run" / f"step-{number}")
        if place:
            flip_bit(data_of(step), int(place * data_of(step).stat().st_size))
    save(state, tmp_path / "whole/step-0")

    def job(rank):
        def bytes_read():
            with open("/proc/self/io") as counts:
                return int(counts.read().split()[1])

        found = dcpfast.latest(tmp_path / "run", process_group=dist.group.WORLD)
        before = bytes_read()
        dcpfast.latest(tmp_path / "whole", process_group=dist.group.WORLD)
        return found, (bytes_read() - before) >> 20

    assert run_ranks(3, job) == [(str(tmp_path / "run/step-0"), 4)] * 3


def test_a_step_of_loose_files_is_checked_under_any_path(tmp_path, monkeypatch):
    """DeepSpeed's folder within the Trainer's step is named as a step too."""
    (inner := tmp_path / "run/checkpoint-2/global_step2").mkdir(parents=True)
    torch.save({"weight": WEIGHT}, file := inner / "mp_rank_00_model_states.pt")
    (inner.parent / "trainer_state.json").write_text("{}")
    (tmp_path / "best").symlink_to(inner.parent)
    assert dcpfast.latest(tmp_path / "run") == str(inner.parent)
    assert states(tmp_path / "run") == {"checkpoint-2": "complete"}
    flip(file)
    monkeypatch.chdir(inner.parent)
    assert not any(dcpfast.verify(path)["ok"] for path in (".", tmp_path / "best", inner.parent))


def test_a_step_with_no_weights_is_passed_over(tmp_path):
    save({"weight": WEIGHT}, tmp_path / "step-1")
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-2/config.json").write_text("{}")
    with warns_only("step-2: .*holds no checkpoint"):
        assert dcpfast.latest(tmp_path) == str(tmp_path / "step-1")


def test_a_copy_takes_what_it_cannot_read_and_follows_no_link_out(tmp_path):
    step = trainer_step(tmp_path, 1)
    with zipfile.ZipFile(step / "logs.bin", "w") as logs:
        logs.writestr("logs/today", "text")
    kept = files_of(step)
    save({"secret": WEIGHT}, tmp_path / "outside")
    torch.save({"secret": WEIGHT}, tmp_path / "private.pt")
    (step / "base").symlink_to(tmp_path / "outside")
    (step / "other.pt").symlink_to(tmp_path / "private.pt")
    made = report("copy", step, tmp_path / "backup")
    assert [own["name"] for own in made["left_out"]] == ["base", "other.pt"]
    assert files_of(tmp_path / "backup") == kept
    assert report("verify", tmp_path / "backup")["unverifiable"] == ["logs.bin"]


def test_a_step_that_could_mean_other_weights_is_refused(tmp_path):
    save({"model": {"weight": WEIGHT}}, tmp_path / "step-1/ema")
    torch.save({"weight": WEIGHT}, tmp_path / "step-1/model.pt")
    assert "model.pt" in refusal("inspect", tmp_path / "step-1")


@needs_rank_local
def test_rank_local_parts_are_not_joined(tmp_path):
    folder = tmp_path / "step-1/model"
    run_ranks(2, lambda rank: dcp.save({"a": rank}, checkpoint_id=folder, use_collectives=False))
    assert "Name one" in refusal("inspect", folder.parent)
