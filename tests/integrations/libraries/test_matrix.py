"""Every way of training resumes bit for bit, from a save, a background save and a rescue.

The cells are a seeded sample that has every pair of values. `make test-matrix` runs them all.
"""

import collections
import itertools
import os
import random
import warnings

import dcpfast
import pytest
from support.checkpoints import assert_same
from support.libraries import BATCHES, LOADERS, OPTIMIZERS, TENSORS, WRAPPERS, Job, Recipe
from support.ranks import run_ranks

# In the middle of the second epoch, and then into the third.
STOP_AT, STEPS = BATCHES + 1, 2 * BATCHES + 1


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
            head = next(it for name, it in job.model.named_modules() if name.endswith("head"))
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
    """The ways of one job share its uninterrupted run."""
    cells, ways = all_cells(), collections.defaultdict(list)
    for *recipe, size, way in cells if os.getenv("DCPFAST_ALL_CELLS") else with_every_pair(cells):
        ways[Recipe(*recipe), size].append(way)
    for (recipe, size), own in ways.items():
        yield pytest.param(recipe, size, own, id="-".join([*recipe, str(size), *own]))


def warnings_are_errors(recipe):
    warnings.simplefilter("error", dcpfast.ResumeWarning)
    warnings.simplefilter("error", dcpfast.LossyCastWarning)
    # Each rank rounds an int8 weight with its own random numbers.
    if recipe.wrapper == "none" or recipe.tensors == "int8":
        warnings.filterwarnings("ignore", "ranks hold different values")


@pytest.mark.parametrize(("recipe", "world_size", "ways"), list(cases()))
def test_the_resumed_run_is_the_uninterrupted_one(tmp_path, recipe, world_size, ways):
    def before(rank):
        warnings_are_errors(recipe)
        whole = Job(recipe, seed=0).run(STEPS)
        for way in ways:
            WAYS[way](job := Job(recipe, seed=0), tmp_path / way)
            assert job.losses == whole.losses[: len(job.losses)], "saving altered the run"
        return {"losses": whole.losses[STOP_AT:], "bits": whole.bits()}

    def after(rank):
        warnings_are_errors(recipe)
        results = {}
        for way in ways:
            job = Job(recipe, seed=1)
            if way == "save":
                job.call(dcpfast.load, tmp_path / way)
            else:
                assert job.call(dcpfast.Checkpointer, tmp_path / way).resume() == STOP_AT
            results[way] = {"losses": job.run(STEPS).losses, "bits": job.bits()}
        return results

    expected = run_ranks(world_size, before)
    for rank, found in enumerate(run_ranks(world_size, after)):
        assert_same(found, dict.fromkeys(ways, expected[rank]), f"rank {rank}")
    assert len(set(expected[0]["losses"])) > 1
