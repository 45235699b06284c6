"""Contenders take turns to save one state or run, and to load it back from a cold cache."""

import contextlib
import shutil
from pathlib import Path

import dcpfast
from contenders import rank, sync
from measure import barrier, evict, measure, take_turns, world_size
from models import checksums_of, erase, tensors_of
from report import RAW
from torch.distributed.checkpoint import state_dict as stock

COPIES_IN_TMPFS = 3
"""Of a state: itself, its files, and a peer's copy."""


class Ours:
    """`dcpfast.save` and `dcpfast.load`, of a run."""

    def __init__(self, **options):
        self._options = options

    def save(self, run, path):
        dcpfast.save(path, *run, **self._options)

    def load(self, run, path):
        dcpfast.load(path, *run)


class Recipe:
    """torch's recipe for a run, around a contender that takes a state."""

    def __init__(self, contender, skip_frozen=False):
        self._contender = contender
        self._options = stock.StateDictOptions(
            ignore_frozen_params=skip_frozen, strict=not skip_frozen
        )

    def state_of(self, run):
        weights, moments = stock.get_state_dict(
            run.model, run.optimizer or [], options=self._options
        )
        return {"weights": weights, "moments": moments}

    def save(self, run, path):
        self._contender.save(self.state_of(run), path)

    def load(self, run, path):
        self._contender.load(state := self.state_of(run), path)
        states = {"model_state_dict": state["weights"], "optim_state_dict": state["moments"]}
        stock.set_state_dict(run.model, run.optimizer or [], **states, options=self._options)


@contextlib.contextmanager
def empty_folder(parent):
    (folder := parent / "checkpoint").mkdir(exist_ok=True)
    yield folder
    barrier()
    if rank() == 0:
        shutil.rmtree(folder)
        # Or the next contender's sync would pay for the removal.
        sync(parent)
    barrier()


def cold_load(load, subject, path):
    # A bucket's server keeps its cache, for all alike.
    if isinstance(path, Path):
        evict(path)
    return measure(lambda: load(subject, path))


def checked_load(load, subject, path):
    expected = checksums_of(subject)
    erase(subject)
    cost = cold_load(load, subject, path)
    assert checksums_of(subject) == expected, f"{load} gave other values"
    return cost


def saves_and_loads(subject, contenders, new_path, rounds):
    """`new_path()` is a context manager that gives somewhere empty."""

    def turn(name, contender):
        with new_path() as path:
            save = measure(lambda: contender.save(subject, path), allocates=size)
            load = cold_load if name.startswith(RAW) else checked_load
            return {"save": save, "load": load(contender.load, subject, path)}

    size = sum(tensor.nbytes for tensor in tensors_of(subject))
    return take_turns(contenders, turn, rounds)


def place_of(medium, subject):
    """The medium, the ranks, and the size of what each holds."""
    ranks = world_size()
    size = f"{sum(tensor.nbytes for tensor in tensors_of(subject)) / 1e6:,.0f} MB"
    return f"{medium}, {ranks} x {size}" if ranks > 1 else f"{medium}, {size}"
