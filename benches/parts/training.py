"""`dcpfast.save` and `dcpfast.load` on two ranks, beside torch's recipe. Loads start a new run."""

import functools

import contenders
import dcpfast
import torch
import torch.distributed as dist
from contest import (
    COPIES_IN_TMPFS,
    Ours,
    Recipe,
    checked_load,
    empty_folder,
    place_of,
    saves_and_loads,
)
from measure import bytes_from_storage, fits, on_ranks
from models import (
    BASE,
    DENSE,
    EXPERTS,
    Run,
    by_dimension,
    dense_run,
    module_of,
    noise,
    sharded,
    trained,
)
from report import OURS, limited, timed
from torch.nn.parallel import DistributedDataParallel

ALONE = "each rank reading for itself"


def compete(make_run, medium, options, skip_frozen=False):
    run = make_run()
    peers = {"stock": contenders.stock(1), "torch_checkpointing": contenders.TorchCheckpointing()}
    entrants = {name: Recipe(peer, skip_frozen) for name, peer in peers.items()}
    entrants[OURS] = Ours(skip_frozen=skip_frozen)
    new_path = functools.partial(empty_folder, getattr(options, medium))
    return saves_and_loads(run, entrants, new_path, options.rounds), place_of(medium, run)


def replicas(options):
    """It has no optimizer, for which the recipe would take a step, so only the reading differs."""
    run = Run(BASE.cut(options.scale).module(DistributedDataParallel), None)
    entrants = {OURS: Ours(), ALONE: Recipe(contenders.fast_with_planners())}
    costs = saves_and_loads(run, entrants, lambda: empty_folder(options.disk), options.rounds)
    return timed(f"`load`: {BASE.name} under DDP", place_of("disk", run), costs["load"], target=1)


def columns_from_rows(options):
    def run_of(dimension):
        return Run(module_of({"weight": by_dimension(whole, dimension).clone()}), None)

    whole = noise((round(1024 * max(options.scale, 1)) * 4, 4096))
    with empty_folder(options.disk) as folder:
        dcpfast.save(folder, run_of(0).model)
        run, before = run_of(1), bytes_from_storage()
        checked_load(Ours().load, run, folder)
        dist.all_reduce(read := torch.tensor(bytes_from_storage() - before))
    assert read >= whole.nbytes, "this file system does not count its reads"
    work, share = "`load`: column shards from row shards", read.item() / whole.nbytes
    return limited(work, place_of("disk", run), share, "reads of each byte", 1.2)


def rows(options):
    def experts():
        return Run(EXPERTS.cut(options.scale).module(sharded), None)

    def lora():
        return trained(BASE.cut(2 * options.scale).module(sharded, has_lora=True))

    def contest(title, make_run, medium, skip_frozen=False):
        costs, place = on_ranks(2, compete, make_run, medium, options, skip_frozen)
        return (timed(f"`{call}`: {title}", place, costs[call]) for call in costs)

    yield from contest(f"{DENSE.name} and AdamW", lambda: dense_run(options.scale), "disk")
    if fits(f"{EXPERTS.name} in tmpfs", COPIES_IN_TMPFS * EXPERTS.cut(options.scale).size()):
        yield from contest(EXPERTS.name, experts, "tmpfs")
    yield from contest(f"only the LoRA of {BASE.name}", lora, "disk", skip_frozen=True)
    yield on_ranks(2, replicas, options)
    yield on_ranks(4, columns_from_rows, options)
