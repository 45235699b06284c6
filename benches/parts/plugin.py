"""`dcp.save` and `dcp.load` with our writer and reader, with the default planners and with ours."""

import functools
import os

import contenders
from contenders import Raw
from contest import COPIES_IN_TMPFS, empty_folder, place_of, saves_and_loads
from measure import fits, on_ranks
from models import BASE, EXPERTS, by_dimension, noise
from report import OURS, RAW, is_peer, timed

CORES = len(os.sched_getaffinity(0))
PLANNERS = f"{OURS}, our planners"


def lineup(state, medium, ranks):
    share, buffer = max(CORES // ranks, 1), functools.cache(lambda: Raw.buffer_for(state))
    is_direct = medium == "disk"
    settings = [(2, 16 << 20), (16, 4 << 20)] if is_direct else [(share, 1 << 20), (4, 1 << 20)]
    return {
        **{
            f"{RAW} I/O, {threads} at once": lambda how=(threads, size): Raw(
                buffer(), *how, is_direct
            )
            for threads, size in settings
        },
        OURS: contenders.fast,
        PLANNERS: contenders.fast_with_planners,
        "stock": lambda: contenders.stock(1),
        "threaded stock": lambda: contenders.stock(max(share, 2)),
        "safetensors": contenders.Safetensors,
        "torch_checkpointing": contenders.TorchCheckpointing,
    }


def compete(make_state, medium, ranks, takes_part, options):
    state = make_state(by_dimension) if ranks > 1 else make_state()
    entrants = {
        name: make() for name, make in lineup(state, medium, ranks).items() if takes_part(name)
    }
    new_path = functools.partial(empty_folder, getattr(options, medium))
    return saves_and_loads(state, entrants, new_path, options.rounds), place_of(medium, state)


def rows(options):
    def contest(title, make_state, medium, ranks, *comparisons):
        """A comparison is our contender, its peers, and the targets of the save and the load."""

        def takes_part(name):
            return any(name == ours or is_peer(name, peers) for ours, peers, *_ in comparisons)

        costs, place = on_ranks(ranks, compete, make_state, medium, ranks, takes_part, options)
        for ours, against, *targets in comparisons:
            for call, target in zip(costs, targets or [None, None], strict=True):
                work = f"`dcp.{call}`{ours.removeprefix(OURS)}: {title}"
                yield timed(work, place, costs[call], ours, against, target)

    def small():
        return {f"layers.{n}.weight": noise((60, 128)) for n in range(round(6000 * scale))}

    def transposed():
        """It cannot be used where it lies, and memory must stay bounded all the same."""
        return {"weight": noise((4096, round(16_000 * scale))).t()}

    scale = options.scale
    base, experts = BASE.cut(2 * scale), EXPERTS.cut(scale)
    yield from contest(BASE.name, base.state, "disk", 1, (OURS, None), (OURS, RAW))
    if fits(f"{BASE.name} in tmpfs", COPIES_IN_TMPFS * base.size()):
        yield from contest(BASE.name, base.state, "tmpfs", 2, (OURS, RAW, 0.9, 0.85))
    yield from contest(EXPERTS.name, experts.state, "disk", 2, (PLANNERS, None))
    title = f"{round(6000 * scale):,} tensors of 30 KB"
    yield from contest(
        title, small, "tmpfs", 1, (PLANNERS, "safetensors", 1.5, 1.5), (OURS, "stock", 4, 6)
    )
    yield from contest("one transposed tensor", transposed, "tmpfs", 1, (OURS, "stock"))
