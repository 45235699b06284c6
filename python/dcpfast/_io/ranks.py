"""Collectives that raise any rank's error on every rank."""

import contextlib
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dcpfast import _names
from dcpfast._compat import distributed as compat
from dcpfast._io.rendezvous import private_gloo_group
from dcpfast.errors import CheckpointError

# It keeps our messages apart from any that the training code has in flight.
_TAG = 0xDC9F

_Local = TypeVar("_Local")
_Result = TypeVar("_Result")

_alive: "weakref.WeakSet[Ranks]" = weakref.WeakSet()
_inherited: list["Ranks"] = []
# A forked worker has none of a group's threads, and shares its sockets, so it must never free one.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))


class Ranks:
    """The members of a process group. All that they exchange travels as host tensors.

    Private ranks talk over a gloo group of their own, and making them is a collective. They can
    serve a thread beside the training, and they outlive `destroy_process_group()`.
    """

    _members: "weakref.ref[dist.ProcessGroup] | None" = None

    def __init__(self, group: dist.ProcessGroup | None = None, *, is_private: bool = False) -> None:
        self.rank, self.size = rank_and_size(group)
        self._transport: Any = None
        self._store: Any = None
        self._last_work: Any = None
        if self.size == 1:
            return
        members = group or compat.default_group()
        self._members = weakref.ref(members)
        if is_private:
            with typed_errors():
                self._transport, self._store = private_gloo_group(members)
        else:
            self._transport = weakref.proxy(members)
        _alive.add(self)

    @classmethod
    def alone(cls) -> "Ranks":
        """Returns this process as a job of its own, whose collectives are plain calls."""
        alone = cls.__new__(cls)
        alone.rank, alone.size = 0, 1
        return alone

    def members(self) -> dist.ProcessGroup | None:
        """Returns the job's own group of these ranks, if there is one still."""
        return None if self._members is None else self._members()

    def store_under(self, prefix: str) -> Any:
        """Returns a part of the job's store. Only private ranks have one."""
        return compat.under(prefix, compat.local_store() if self.size == 1 else self._store)

    def close(self) -> None:
        self._transport = self._store = self._last_work = None

    def run_on_each(self, work: Callable[[], _Local]) -> _Local:
        """Runs `work` on every rank, and returns this rank's result once all have succeeded."""
        results = []
        self.decide(lambda: results.append(work()), lambda _: None)
        return results.pop()

    def run_on_first(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the first rank only, and returns its result on every rank."""
        return self.decide(lambda: None, lambda _: work())

    def decide(
        self, local: Callable[[], _Local], reduce: Callable[[list[_Local]], _Result]
    ) -> _Result:
        """Gathers every rank's `local()`, reduces them on the first rank, and shares the result."""
        return self._decide(local, reduce, lambda error: error, self._broadcast)  # type: ignore[no-any-return]

    def decide_for_each(
        self, local: Callable[[], _Local], reduce: Callable[[list[_Local]], list[_Result]]
    ) -> _Result:
        """Works like `decide`, but `reduce` returns a separate result for each rank."""
        return self._decide(local, reduce, lambda error: [error] * self.size, self._scatter)  # type: ignore[no-any-return]

    def highest(self, number: int) -> int:
        """Returns the maximum of `number` over all ranks."""
        if self.size == 1:
            return number
        highest, options = _tensor_of(number), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        with typed_errors():
            self._finish(self._transport.allreduce([highest], options))
        return int(highest)

    def from_first(self, number: int) -> int:
        """Returns the first rank's `number`. This is a tree, where `highest` is a ring."""
        if self.size == 1:
            return number
        firsts = _tensor_of(number)
        with typed_errors():
            self._finish(self._transport.broadcast([firsts], dist.BroadcastOptions()))
        return int(firsts)

    @contextlib.contextmanager
    def exchanging(
        self, out: torch.Tensor, to_rank: int, into: torch.Tensor, from_rank: int
    ) -> Iterator[None]:
        """Sends and receives host tensors during the block. An empty one is left out."""
        works = [self._transport.recv([into], from_rank, _TAG)] if len(into) else []
        works += [self._transport.send([out], to_rank, _TAG)] if len(out) else []
        yield
        for work in works:
            work.wait()

    def send(self, out: torch.Tensor, to_rank: int, tag: int) -> None:
        self._transport.send([out], to_rank, tag).wait()

    def start_receiving(self, into: torch.Tensor, from_rank: int | None, tag: int) -> Any:
        """Returns the work to wait for. None takes a message from any other rank."""
        if from_rank is None:
            return self._transport.recv_anysource([into], tag)
        return self._transport.recv([into], from_rank, tag)

    def _decide(
        self,
        local: Callable[[], Any],
        reduce: Callable[[list[Any]], Any],
        for_all: Callable[[CheckpointError], Any],
        send: Callable[[Any], Any],
    ) -> Any:
        own, cause = _attempt(local)
        result: Any = None
        with typed_errors():
            gathered = self._gather(own)
            if self.rank == 0:
                failed = {
                    rank: error
                    for rank, error in enumerate(gathered)
                    if isinstance(error, CheckpointError)
                }
                if failed:
                    result = self._merged(failed)
                else:
                    result, cause = _attempt(lambda: reduce(gathered))
                if isinstance(result, CheckpointError):
                    result = for_all(result)
            result = send(result)
        if isinstance(result, CheckpointError):
            raise result from cause
        return result

    def _gather(self, own: object) -> list[Any]:
        if self.size == 1:
            return [own]
        pickled = pickle.dumps(own)
        length = self.highest(len(pickled))
        buffers = [] if self.rank else [bytearray(length) for _ in range(self.size)]
        outputs = [[*map(_viewed, buffers)]] if buffers else []
        self._finish(
            self._transport.gather(outputs, [_padded(pickled, length)], dist.GatherOptions())
        )
        return [*map(pickle.loads, buffers)]

    def _scatter(self, results: Any) -> Any:
        if self.size == 1:
            return results[0]
        pickles = [*map(pickle.dumps, results or ())]
        buffer = bytearray(self.from_first(max(map(len, pickles), default=0)))
        inputs = [[_padded(pickled, len(buffer)) for pickled in pickles]] if pickles else []
        self._finish(self._transport.scatter([_viewed(buffer)], inputs, dist.ScatterOptions()))
        return pickle.loads(buffer)

    def _broadcast(self, result: Any) -> Any:
        if self.size == 1:
            return result
        pickled = b"" if self.rank else pickle.dumps(result)
        buffer = bytearray(pickled.ljust(self.from_first(len(pickled))))
        self._finish(self._transport.broadcast([_viewed(buffer)], dist.BroadcastOptions()))
        return pickle.loads(buffer)

    def _finish(self, work: Any) -> None:
        # If gloo's own thread freed the tensors, it would need the GIL while the program ends.
        self._last_work = work
        work.wait()

    def _merged(self, failed: dict[int, CheckpointError]) -> CheckpointError:
        error = next(iter(failed.values()))
        alike = [rank for rank, other in failed.items() if str(other) == str(error)]
        if len(alike) == self.size:
            return error
        where = f"rank{'s' * (len(alike) > 1)} {_names.listed(alike)}"
        return type(error)(f"on {where}: {error}", error.path, error.key)


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    if isinstance(group, str | list | tuple | range):
        raise CheckpointError(
            f"process_group must be a group from torch.distributed.new_group, not {group!r:.80}"
        )
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if (rank := dist.get_rank(group)) < 0:
        raise CheckpointError("this rank is not in process_group")
    return rank, dist.get_world_size(group)


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    """Turns the failure of a collective, as when a rank has died, into a `CheckpointError`."""
    try:
        yield
    except Exception as error:
        raise _typed(error) from error


def _attempt(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Runs `work`. Returns its result and None, or a picklable error and that error's cause."""
    try:
        return work(), None
    except Exception as error:
        return _typed(error), error.__cause__ if isinstance(error, CheckpointError) else error


def _typed(error: Exception) -> CheckpointError:
    """Converts an error to a `CheckpointError` that is sure to pickle."""
    if isinstance(error, CheckpointError) and type(error).__module__ == CheckpointError.__module__:
        return type(error)(str(error), error.path, error.key)
    return CheckpointError(f"{type(error).__name__}: {error}")


def _tensor_of(number: int) -> torch.Tensor:
    return torch.tensor([number], dtype=torch.int64, device="cpu")


def _viewed(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _padded(pickled: bytes, length: int) -> torch.Tensor:
    """Unpickling ignores what follows a pickle."""
    return _viewed(bytearray(pickled.ljust(length)))
