"""Every way of training resumes bit for bit, from a save, a background save and a rescue.

The cells are a seeded sample that has every pair of values. `make test-matrix` runs them all.
"""

import collections
import contextlib
import itertools
import os
import random
import warnings

import dcpfast
import pytest
from support.checkpoints import assert_same
from support.libraries import BATCHES, LOADERS, OPTIMIZERS, TENSORS, WRAPPERS, Job, Recipe
from support.ranks import Pool

# In the middle of the second epoch, and then into the third.
STOP_AT, STEPS = BATCHES + 1, 2 * BATCHES + 1
ALL_CELLS = bool(os.getenv("DCPFAST_ALL_CELLS"))
# New ranks cost more than a job does. The sample can afford them for each job.
JOBS_IN_A_POOL = 100 if ALL_CELLS else 1


class Crash(Exception):
    pass


def crash(*_):
    raise Crash


def by_save(job, root):
    job.run(STOP_AT, lambda: job.state["step"] < STOP_AT or job.call(dcpfast.save, root))


def in_the_background(job, root):
    """Training goes on while it is written."""
    with job.call(dcpfast.Checkpointer, root, every=STOP_AT) as checkpointer:
        job.run(STOP_AT + 1, checkpointer.step)


def by_rescue(job, root):
    """The next step has taken its batch and drawn its dropout masks when it fails."""

    def after_step():
        checkpointer.step()
        if job.state["step"] == STOP_AT:
            head = next(part for name, part in job.model.named_modules() if name.endswith("head"))
            head.register_forward_pre_hook(crash)

    with pytest.raises(Crash), job.call(dcpfast.Checkpointer, root) as checkpointer:
        job.run(STEPS, after_step)


WAYS = {"save": by_save, "background": in_the_background, "rescue": by_rescue}


def all_cells():
    cells = itertools.product(WRAPPERS, OPTIMIZERS, TENSORS, LOADERS, range(1, 5), WAYS)
    cells = [cell for cell in cells if Recipe(*cell[:4]).trains(cell[4])]
    random.Random(int(os.environ.get("DCPFAST_SEED", "0"))).shuffle(cells)
    return cells


def with_every_pair(cells):
    pairs = {cell: set(itertools.combinations(enumerate(cell), 2)) for cell in cells}
    left, chosen = set().union(*pairs.values()), []
    while left:
        chosen.append(max(cells, key=lambda cell: len(pairs[cell] & left)))
        left -= pairs[chosen[-1]]
    return chosen


def cases():
    """The ways of one job share its uninterrupted run, and the jobs of one size their ranks."""
    cells, ways = all_cells(), collections.defaultdict(list)
    for *recipe, size, way in cells if ALL_CELLS else with_every_pair(cells):
        ways[Recipe(*recipe), size].append(way)
    # Like jobs follow each other, so that DTensor's caches serve them.
    for (recipe, size), own in sorted(ways.items(), key=lambda job: job[0][::-1]):
        yield pytest.param(recipe, size, own, id="-".join([*recipe, str(size), *own]))


def warnings_are_errors(recipe):
    warnings.simplefilter("error", dcpfast.ResumeWarning)
    warnings.simplefilter("error", dcpfast.LossyCastWarning)
    # Each rank rounds an int8 weight with its own random numbers.
    if recipe.wrapper == "none" or recipe.tensors == "int8":
        warnings.filterwarnings("ignore", "ranks hold different values")


def before(rank, recipe, ways, folder):
    warnings_are_errors(recipe)
    whole = Job(recipe, seed=0).run(STEPS)
    for way in ways:
        WAYS[way](job := Job(recipe, seed=0), folder / way)
        assert job.losses == whole.losses[: len(job.losses)], "saving altered the run"
    return {"losses": whole.losses[STOP_AT:], "bits": whole.bits()}


def after(rank, recipe, ways, folder):
    warnings_are_errors(recipe)
    results = {}
    for way in ways:
        job = Job(recipe, seed=1)
        if way == "save":
            job.call(dcpfast.load, folder / way)
        else:
            # The block's end has saved a later step, with no training beside it.
            at = STOP_AT if way == "background" else None
            assert job.call(dcpfast.Checkpointer, folder / way).resume(at=at) == STOP_AT
        results[way] = {"losses": job.run(STEPS).losses, "bits": job.bits()}
    return results


class Ranks:
    """One pool saves and another resumes, so a job never resumes in a process that has run it."""

    def __init__(self):
        self._pools, self._world_size, self._jobs_left = [], None, 0

    @contextlib.contextmanager
    def of_size(self, world_size):
        if world_size != self._world_size or not self._jobs_left:
            self.close()
            self._pools = [Pool(world_size), Pool(world_size)]
            self._world_size, self._jobs_left = world_size, JOBS_IN_A_POOL
        # A job that fails leaves the next with new ranks.
        jobs_left, self._jobs_left = self._jobs_left - 1, 0
        yield self._pools
        self._jobs_left = jobs_left

    def close(self):
        while self._pools:
            self._pools.pop().close()


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Ranks()) as ranks:
        yield ranks


@pytest.mark.parametrize(("recipe", "world_size", "ways"), list(cases()))
def test_the_resumed_run_is_the_uninterrupted_one(tmp_path, ranks, recipe, world_size, ways):
    with ranks.of_size(world_size) as (saving, resuming):
        expected = saving.run(before, recipe, ways, tmp_path)
        resumed = resuming.run(after, recipe, ways, tmp_path)
    for rank, found in enumerate(resumed):
        assert_same(found, dict.fromkeys(ways, expected[rank]), f"rank {rank}")
    assert len(set(expected[0]["losses"])) > 1
