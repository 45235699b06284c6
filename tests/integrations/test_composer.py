"""Composer's Trainer under FSDP1, with local folders and with its local object store."""

import errno
import itertools
import multiprocessing
import os
import shutil

import composer
import dcpfast
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from composer.utils import LibcloudObjectStore, checkpoint
from dcpfast import FastWriter, _native
from dcpfast.integrations._composer import ComposerReader, ComposerWriter
from support import faults
from support.checkpoints import assert_same, damage, listing, loaded_like
from support.frameworks import (
    LAST,
    SAVED_AT,
    Resumes,
    assert_resumed,
    examples,
    is_ours,
    launch,
    network,
    whole_state,
)
from support.kernel import fail_calls
from torch.distributed.fsdp import FullyShardedDataParallel

NAME = f"ep0-ba{SAVED_AT}"
FILES = [".metadata", "__0_0.distcp", "__1_0.distcp"]
EVERY_STEP = range(SAVED_AT, LAST + 1)


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.network = network()
        for layer in self.network:
            layer._fsdp_wrap = True

    def forward(self, batch):
        return self.network(batch)

    def loss(self, outputs, batch):
        return outputs.square().sum()


class Watch(composer.Callback):
    def __init__(self, states):
        self.states = states

    def batch_end(self, state, logger):
        assert isinstance(state.model.network, FullyShardedDataParallel)
        self.states[state.timestamp.batch.value] = whole_state(state.model, state.optimizers[0])

    fit_start = batch_end


def run_composer(states, folder, resume, seed=None, frozen=False, last=LAST, **options):
    # Composer asks CUDA for FSDP's device, and names the rank's file as it is imported.
    torch.cuda.current_device = lambda: torch.device("cpu")
    checkpoint._TORCH_DISTRIBUTED_CHECKPOINTS_FILENAME = f"__{dist.get_rank()}_0.distcp"
    torch.manual_seed(bool(resume) if seed is None else seed)
    model = Model()
    model.network[0].requires_grad_(not frozen)
    sampler = composer.utils.dist.get_sampler(examples(), shuffle=False)
    trainer = composer.Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(examples(), 2, sampler=sampler),
        optimizers=torch.optim.AdamW(model.parameters(), 0.01),
        max_duration=f"{last}ba",
        device="cpu",
        precision="fp32",
        parallelism_config={"fsdp": {"state_dict_type": "sharded", "mixed_precision": "FULL"}},
        run_name="run",
        save_folder=str(folder),
        save_interval=f"{SAVED_AT}ba",
        load_path=resume and str(resume),
        callbacks=Watch(states),
        progress_bar=False,
        **options,
    )
    trainer.fit()
    trainer.close()


def run(folder, resume=None, prepare=lambda: None, patched=True, **options):
    def train(states):
        prepare()
        run_composer(states, folder, resume, **options)

    return launch(2, train, patched=patched)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The states of a run with no dcpfast in it."""
    return run(tmp_path_factory.mktemp("stock"), patched=False)[0].states


class TestLoadPath(Resumes):
    checkpoint = NAME

    @pytest.fixture(scope="class")
    @classmethod
    def train(cls):
        return run_composer

    def test_the_files_have_their_stock_names(self, saved):
        assert listing(saved) == FILES

    def test_stock_composer_resumes_from_it(self, saved, expected, tmp_path):
        assert_same(run(tmp_path, saved, patched=False)[0].states[LAST], expected[LAST])

    def test_the_validation_function_is_asked_and_heeded(self, saved, tmp_path, monkeypatch):
        def validate(path, ranges):
            (tmp_path / "asked" / os.path.basename(path)).write_text(str(len(ranges or ())))
            return not refusing or ranges is None

        monkeypatch.setattr(composer, "validate", validate, raising=False)
        monkeypatch.setenv("CHECKPOINT_VALIDATION_FUNCTION", "composer.validate")
        (tmp_path / "asked").mkdir()
        refusing = False
        assert run(tmp_path / "next", saved)[0].loads == [(saved, "checkpoint")]
        assert listing(tmp_path / "asked") == FILES
        refusing = True
        assert "is invalid" in str(run(tmp_path / "refused", saved)[0].failures[0])


def test_autoresume(tmp_path, expected):
    run(tmp_path, last=SAVED_AT, autoresume=True)
    assert_resumed(run(tmp_path, seed=1, autoresume=True), expected, EVERY_STEP)


def test_a_run_saved_with_a_frozen_layer_resumes_unfrozen(tmp_path):
    original = run(tmp_path, frozen=True)[0].states[SAVED_AT]
    stock = run(tmp_path / "stock", tmp_path / NAME, patched=False)[0]
    assert "Missing key in checkpoint state_dict: state.optimizers.AdamW.state." in str(
        stock.failures[0]
    )
    states = run(tmp_path / "ours", tmp_path / NAME)[0].states
    assert_same(states[SAVED_AT]["weights"], original["weights"])
    for name, moments in original["moments"].items():
        assert_same(states[SAVED_AT]["moments"][name], moments)
    assert not states[SAVED_AT]["moments"]["network.0.weight"]["exp_avg"].any()
    steps = {name: int(state["step"]) for name, state in states[LAST]["moments"].items()}
    assert (steps["network.0.weight"], steps["network.2.weight"]) == (LAST - SAVED_AT, LAST)


class TestSaveOverwrite:
    @pytest.fixture
    def saved(self, tmp_path):
        run(tmp_path, last=SAVED_AT)
        (tmp_path / NAME / "notes.txt").write_text("mine")
        return tmp_path / NAME

    def overwrite(self, saved, prepare=lambda: None):
        return run(saved.parent, None, prepare, seed=5, last=SAVED_AT, save_overwrite=True)

    def test_it_replaces_the_checkpoint(self, saved, tmp_path):
        new = self.overwrite(saved)[0].states
        assert listing(saved) == [*FILES, "notes.txt"]
        assert_resumed(run(tmp_path / "next", saved), new, [SAVED_AT])

    def test_one_that_fails_leaves_the_old_to_resume_from(self, saved, expected, tmp_path):
        def fail_after_the_writes():
            FastWriter.finish = lambda *args: os.stat("")

        for _ in range(2):
            assert self.overwrite(saved, fail_after_the_writes)[0].failures
        assert_resumed(run(tmp_path / "next", saved), expected, EVERY_STEP)
        new = self.overwrite(saved)[0].states
        assert listing(saved) == [*FILES, "notes.txt"]
        assert_resumed(run(tmp_path / "last", saved), new, [SAVED_AT])

    def test_with_no_hard_links_it_is_refused(self, saved):
        def refuse_links():
            fail_calls(link=errno.EPERM)

        before = [(saved / name).read_bytes() for name in FILES]
        assert type(self.overwrite(saved, refuse_links)[0].failures[0]) is dcpfast.CheckpointExists
        assert listing(saved) == [*FILES, "notes.txt"]
        assert [(saved / name).read_bytes() for name in FILES] == before


def test_the_uploader_and_the_object_store_reader(tmp_path, expected, monkeypatch):
    (tmp_path / "store" / "bucket").mkdir(parents=True)
    store = {"provider": "local", "container": "bucket", "provider_kwargs": {"key": "store"}}
    monkeypatch.chdir(tmp_path)

    def save(states):
        uploader = composer.loggers.RemoteUploaderDownloader(
            "libcloud://bucket", backend_kwargs=store, num_concurrent_uploads=1, use_procs=False
        )
        run_composer(states, "local", None, loggers=uploader)

    launch(2, save)
    shutil.rmtree(tmp_path / "local")
    uploaded = tmp_path / "store" / "bucket" / "local" / NAME
    assert listing(uploaded) == FILES
    assert is_ours(uploaded)

    def resume(folder):
        return run(folder, f"local/{NAME}", load_object_store=LibcloudObjectStore(**store))

    assert_resumed(resume("next"), expected, EVERY_STEP)
    damage(uploaded, "state.model.network.0.weight")
    assert type(resume("damaged")[0].failures[0]) is dcpfast.CorruptCheckpoint


def test_the_patch_raises_if_the_validating_reader_has_gone(monkeypatch):
    monkeypatch.delattr(checkpoint, "FileSystemReaderWithValidation")
    with pytest.raises(dcpfast.NotSupported, match="FileSystemReaderWithValidation does not exist"):
        dcpfast.patch()


def test_an_overwrite_that_stops_at_any_change_of_names_leaves_the_old_or_the_new(tmp_path):
    """`rust/core/src/engine/tests/aside.rs` stops it within each of these calls too."""

    def save_dying(path, fatal):
        calls, changes = itertools.count(), {_native: ["put_aside", "remove_aside"]}
        with faults.watching(
            [faults.CHANGES, changes], lambda: next(calls) == fatal and os._exit(1)
        ):
            dcp.save(new, storage_writer=ComposerWriter(path, stock_file_names=True))

    old, new, outcomes = {"w": torch.zeros(9)}, {"w": torch.ones(9)}, []
    for fatal in itertools.count():
        path = tmp_path / str(fatal)
        dcp.save(old, storage_writer=ComposerWriter(path, stock_file_names=True))
        saver = multiprocessing.get_context("fork").Process(target=save_dying, args=(path, fatal))
        saver.start(), saver.join()
        outcomes.append(loaded_like(old, path, ComposerReader)["w"].tolist())
        if saver.exitcode == 0:
            break
    assert outcomes == [[0.0] * 9] * 3 + [[1.0] * 9] * 2
