"""Each call of the core by saves, rescues and retention fails in turn, or is the last one."""

import contextlib
import errno
import itertools
import os
import re
import signal
import types
import warnings

import dcpfast
import pytest
import torch
from dcpfast import Checkpointer, CheckpointError
from support import faults
from support.checkpoints import listing
from support.ranks import DEADLINE, start_ranks

MILESTONE = 4
OPTIONS = {"every": 2, "keep": 1, "keep_every": MILESTONE}


class Crash(Exception):
    pass


class Run:
    """Its weights, its momentum and its count each tell the step."""

    def __init__(self, folder, **options):
        self.model = torch.nn.ParameterList([torch.zeros(3)])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0, momentum=1.0)
        self.state = {"step": 0}
        self.checkpointer = Checkpointer(
            folder / "root", self.model, self.optimizer, state=self.state, **OPTIONS | options
        )

    def step(self):
        (-self.model[0].sum()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["step"] += 1
        self.checkpointer.step()
        self.checkpointer.wait()

    def assert_whole(self, step):
        momentum = self.optimizer.state[self.model[0]].get("momentum_buffer", torch.zeros(3))
        assert (self.state["step"], momentum.tolist()) == (step, [-step] * 3)
        assert self.model[0].tolist() == [step * (step + 1) / 2] * 3


def live(folder, promise):
    """Two attempts of a job, each ending in a crash. It says which steps it was told are safe.

    Retention deletes a checkpoint, a rescue, and nothing beside a milestone.
    """
    for last in (3, 7):
        try:
            run = Run(folder)
            start = run.checkpointer.resume()
            with run.checkpointer:
                for step in range(start + 1, last + 1):
                    run.step()
                    if step % OPTIONS["every"] == 0:
                        promise(step)
                raise Crash
        except (Crash, CheckpointError) as error:
            notes = "\n".join(getattr(error, "__notes__", []))
            if rescued := re.search(r"step (\d+) was rescued", notes):
                promise(int(rescued[1]))


def is_resumed(folder, name):
    try:
        Run(folder).checkpointer.resume(at=name)
    except CheckpointError as error:
        assert "it has no checkpoint named" in str(error)
        return False
    return True


def check(folder, promised):
    """What must hold, whatever has happened."""
    run = Run(folder, rescue=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = run.checkpointer.resume()
    assert step >= max(promised, default=0), "a step that was safe is lost"
    run.assert_whole(step)
    assert all(re.search("never finished|rescue-", str(w.message)) for w in caught)

    root = folder / "root"
    whole = [name for name in listing(root) if is_resumed(folder, name)] if root.exists() else []
    for name in whole:
        assert dcpfast.verify(root / name)["ok"], "what is half deleted passes for a checkpoint"
    assert MILESTONE not in promised or any("-000004" in name for name in whole)

    # A later save clears away all that was left.
    run.checkpointer._job.step = 9
    run.step()
    assert set(listing(folder / "root")) - {"step-000004"} == {"step-000010"}


@contextlib.contextmanager
def at_operation(number, action, *calls):
    """`.was_reached` says whether there were that many."""
    numbers, fault = itertools.count(), types.SimpleNamespace(was_reached=False)

    def before():
        if next(numbers) == number:
            fault.was_reached = True
            action()

    with faults.watching(calls, before):
        yield fault


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")
def test_any_operation_fails(tmp_path):
    for number in itertools.count():
        folder, promised = tmp_path / str(number), set()
        with at_operation(number, fail, faults.CHANGES, faults.READS) as fault:
            live(folder, promised.add)
        check(folder, promised)
        if not fault.was_reached:
            break
    assert promised == {2, 3, 4, 6, 7} and number > 25


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_is_killed_before_any_change(tmp_path, victim):
    def job(rank, folder, number):
        def die():
            os.kill(os.getpid(), signal.SIGKILL)

        with at_operation(number if rank == victim else -1, die, faults.CHANGES, faults.TIDYING):
            live(folder, lambda step: os.mknod(folder / f"promised-{step}-{rank}"))

    for number in itertools.count():
        (folder := tmp_path / str(number)).mkdir()
        with start_ranks(2, job, folder, number) as started:
            started.processes[victim].join(DEADLINE)
            exit_code = started.processes[victim].exitcode
        promised = {int(file.name.split("-")[1]) for file in folder.glob("promised-*")}
        check(folder, promised)
        if exit_code != -signal.SIGKILL:
            break
    assert promised == {2, 3, 4, 6, 7} and number > 5
