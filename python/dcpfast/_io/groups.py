"""Gloo groups of our own: for each of a Checkpointer's threads, and beside a group of NCCL alone.

torch does not know of them. So only their members take part in making them, they outlive
`destroy_process_group()`, and they are freed with their owner.
"""

import os
import pickle
import weakref
from typing import Any

import torch
import torch.distributed as dist

from dcpfast._compat import distributed as compat
from dcpfast._io.plans import PlanCache
from dcpfast._io.ranks import Ranks, typed_errors

_alive: "weakref.WeakSet[PrivateRanks]" = weakref.WeakSet()
_inherited: list["PrivateRanks"] = []
# A forked worker has none of a group's threads, and shares its sockets, so it must never free one.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))


class PrivateRanks(Ranks):
    def __init__(self, members: dist.ProcessGroup | None) -> None:
        super().__init__(members)
        self.group, self._plans = None, PlanCache()
        self._gloo: Any = compat.unregistered_gloo_group(members) if self.size > 1 else None
        self._store = compat.store_of(members) if self.size > 1 else compat.local_store()
        self._last_work: Any = None
        _alive.add(self)

    def plan_cache(self) -> PlanCache:
        return self._plans

    def store_under(self, prefix: str) -> Any:
        return compat.under(prefix, self._store)

    def close(self) -> None:
        self._gloo = self._store = self._last_work = None
        self._plans = PlanCache()

    def highest(self, number: int) -> int:
        """Returns the maximum of `number` over all ranks."""
        if self.size == 1:
            return number
        vote, options = _tensor_of(number), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        with typed_errors():
            self._finish(self._gloo.allreduce([vote], options))
        return int(vote)

    def from_first(self, number: int) -> int:
        """Returns the first rank's `number`. This is a tree, where `highest` is a ring."""
        if self.size == 1:
            return number
        news = _tensor_of(number)
        with typed_errors():
            self._finish(self._gloo.broadcast([news]))
        return int(news)

    def _gather(self, said: object) -> list[Any]:
        if self.size == 1:
            return [said]
        pickled = pickle.dumps(said)
        length = self.highest(len(pickled))
        rooms = [] if self.rank else [bytearray(length) for _ in range(self.size)]
        outputs = [[*map(_viewed, rooms)]] if rooms else []
        self._finish(self._gloo.gather(outputs, [_padded(pickled, length)]))
        return [*map(pickle.loads, rooms)]

    def _scatter(self, verdicts: Any) -> Any:
        if self.size == 1:
            return verdicts[0]
        pickled = [*map(pickle.dumps, verdicts or ())]
        room = bytearray(self.from_first(max(map(len, pickled), default=0)))
        inputs = [[_padded(it, len(room)) for it in pickled]] if pickled else []
        self._finish(self._gloo.scatter([_viewed(room)], inputs))
        return pickle.loads(room)

    def _broadcast(self, verdict: Any) -> Any:
        if self.size == 1:
            return verdict
        pickled = b"" if self.rank else pickle.dumps(verdict)
        room = bytearray(pickled.ljust(self.from_first(len(pickled))))
        self._finish(self._gloo.broadcast([_viewed(room)]))
        return pickle.loads(room)

    def _transport(self) -> Any:
        return self._gloo

    def _finish(self, work: Any) -> None:
        # If gloo's own thread freed the tensors, it would need the GIL while the program ends.
        self._last_work = work
        work.wait()


_companions: "weakref.WeakKeyDictionary[Any, PrivateRanks]" = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None) -> Ranks:
    """Returns the ranks for a blocking save or load. It is a collective.

    A group that refuses CPU tensors is given one of gloo, once. torch would send our objects
    through the current device, which may not be this rank's, and keep buffers there.
    """
    ranks = Ranks(group)
    if ranks.size == 1 or compat.takes_cpu_tensors(members := group or dist.group.WORLD):
        return ranks
    if members not in _companions:
        with typed_errors():
            _companions[members] = PrivateRanks(group)
    return _companions[members]


def _tensor_of(number: int) -> torch.Tensor:
    return torch.tensor([number], dtype=torch.int64, device="cpu")


def _viewed(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _padded(pickled: bytes, length: int) -> torch.Tensor:
    """Unpickling ignores what follows a pickle."""
    return _viewed(bytearray(pickled.ljust(length)))
