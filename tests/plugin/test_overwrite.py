"""Overwriting with real processes and a real file system. The Rust tests cut the power."""

import errno
import os
import random
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import FastWriter
from support.checkpoints import WRITERS, assert_same, fails_with, listing, loaded_like, save
from support.ranks import run_ranks, start_ranks


def generation(number, keys=("r0", "r1")):
    return {key: torch.full((600_000,), float(number)) for key in keys} | {"number": number}


def whole_generation(path):
    found = loaded_like(generation(0), path)
    assert_same(found, generation(found["number"]))
    return found["number"]


@WRITERS
def test_the_old_files_go_and_other_files_stay(path, writer):
    save(generation(1), path, writer)
    old = {name for name in listing(path) if name.endswith(".distcp")}
    others = {"meta.pt", "common.pt", "notes.distcp"}
    for name in others:
        (path / name).write_text("keep")
        os.utime(path / name, (0, 0))
    files = save(generation(2), path).stats.files
    assert whole_generation(path) == 2
    assert others < set(listing(path)) and not old & set(listing(path))
    assert len(listing(path)) == len(others) + files + 1


def test_a_kill_at_any_moment_leaves_one_whole_checkpoint(path):
    def keep_saving(rank, first):
        for number in range(first, first + 1000):
            save(generation(number, [f"r{rank}"]), path)

    save(generation(0), path)
    moments, last = random.Random(0), 0
    for _ in range(10):
        before = listing(path)
        with start_ranks(2, keep_saving, last + 1) as job:
            while listing(path) == before and job.processes[0].is_alive():
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.05))
            moments.choice(job.processes).kill()
            time.sleep(0.01)
        assert listing(path) != before
        found = whole_generation(path)
        assert found >= last
        last = found


def test_two_jobs_that_save_to_one_path(path):
    def job(rank, first):
        for number in range(first, first + 8):
            save(generation(number), path)

    with start_ranks(1, job, 100) as one, start_ranks(1, job, 200) as other:
        one.results(), other.results()
    assert whole_generation(path) in (107, 207)


def test_a_write_that_the_system_refuses(path):
    def job(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with fails_with(OSError, "cannot write") as failure:
            save(generation(2), path)
        return failure.error

    save(generation(1), path)
    before = listing(path)
    (error,) = run_ranks(1, job)
    assert (error.errno, os.path.dirname(error.filename)) == (errno.EFBIG, str(path))
    assert (listing(path), whole_generation(path)) == (before, 1)


def test_a_planner_that_raises_midway(path):
    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if write_item.index.fqn == "number":
                raise ZeroDivisionError
            return super().resolve_data(write_item)

    save(generation(1), path)
    before = listing(path)
    with fails_with(ZeroDivisionError):
        save(generation(2, map(str, range(30))), path, planner=Failing())
    assert (listing(path), whole_generation(path)) == (before, 1)


def test_a_path_that_is_a_file(path):
    path.write_text("mine")
    with fails_with(OSError, str(path)):
        save(generation(1), path)
    assert path.read_text() == "mine"


def test_ctrl_c_stops_a_save_and_leaves_the_old_checkpoint(path):
    def interrupt_once_writing():
        while listing(path) == before:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    def job(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # 40 GB if it ran to the end; the limit on file sizes would fail it first.
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 30, 2 << 30))
        endless = dict.fromkeys(map(str, range(200)), torch.zeros(50_000_000))
        threading.Thread(target=interrupt_once_writing).start()
        with pytest.raises(dcp.CheckpointException) as wrapper:
            dcp.save(endless, storage_writer=FastWriter(path))
        return type(wrapper.value.failures[0][0])

    save(generation(1), path)
    before = listing(path)
    assert run_ranks(1, job) == [KeyboardInterrupt]
    assert (listing(path), whole_generation(path)) == (before, 1)
