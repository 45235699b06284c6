"""Sends a letter between the ranks' writers, within DCP's own exchange of plans.

A planner stands between them, and may cache a plan, drop it or put it in the metadata. So a letter
is taken off its plan as that is unpickled, and no planner ever sees one.
"""

import dataclasses
import functools
import threading
from typing import Any

from torch.distributed.checkpoint.planner import SavePlan


class _Inbox(threading.local):
    def __init__(self) -> None:
        self.letters: dict[int | None, Any] = {}


_inbox = _Inbox()


def attach(plan: SavePlan, letter: object, sender: int | None) -> SavePlan:
    """Returns a copy of the plan that carries the letter, through `dataclasses.replace` too."""
    kind: type = type(plan)
    carrier: SavePlan = object.__new__(_carrier_of(kind))
    vars(carrier).update(vars(plan), dcpfast_letter=(sender, letter))
    return carrier


def collect() -> dict[int | None, Any]:
    """Returns, by sender, the letters that have reached this thread since it last asked."""
    letters, _inbox.letters = _inbox.letters, {}
    return letters


@functools.cache
def _carrier_of(kind: type) -> type:
    return dataclasses.make_dataclass(
        kind.__name__,
        [("dcpfast_letter", Any, None)],
        bases=(kind,),
        namespace={"__reduce__": lambda plan: (_deliver, (kind, vars(plan)))},
        frozen=True,
    )


def _deliver(kind: type, fields: dict[str, Any]) -> object:
    plan: object = object.__new__(kind)
    vars(plan).update(fields)
    sender, letter = vars(plan).pop("dcpfast_letter")
    _inbox.letters[sender] = letter
    return plan
