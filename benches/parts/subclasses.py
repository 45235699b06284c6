"""`dcp.save` and `dcp.load` of a tensor subclass: torchao's moments of 8-bit Adam."""

import contenders
from contest import empty_folder, place_of, saves_and_loads
from measure import on_ranks
from models import BASE
from report import OURS, timed
from torchao.optim.subclass_8bit import OptimState8bit


def compete(options):
    blanks = BASE.cut(2 * options.scale).blanks()
    state = {key: OptimState8bit.zeros(blanks[key].shape) for key in blanks if "proj" in key}
    for moment in state.values():
        moment.codes.random_(256), moment.scale.uniform_()
    entrants = {OURS: contenders.fast(), "stock": contenders.stock(1)}
    costs = saves_and_loads(state, entrants, lambda: empty_folder(options.disk), options.rounds)
    title, place = f"8-bit Adam of {BASE.name}", place_of("disk", state)
    return [timed(f"`dcp.{call}`: {title}", place, costs[call]) for call in costs]


def rows(options):
    return on_ranks(1, compete, options)
