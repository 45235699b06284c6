"""Collectives that raise any rank's error on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dcpfast import _names
from dcpfast._io.plans import PlanCache
from dcpfast.errors import CheckpointError

# It keeps our messages apart from any that the training code has in flight.
_TAG = 0xDC9F

_Said = TypeVar("_Said")
_Verdict = TypeVar("_Verdict")


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if isinstance(group, str | list | tuple | range):
            raise CheckpointError(
                f"process_group must be a group from torch.distributed.new_group, not {group!r:.80}"
            )
        joined = dist.is_available() and dist.is_initialized()
        self.group = group
        self.rank = dist.get_rank(group) if joined else 0
        self.size = dist.get_world_size(group) if joined else 1
        if self.rank < 0:
            raise CheckpointError("this rank is not in process_group")

    def plan_cache(self) -> PlanCache:
        return PlanCache.of_group(self.group)

    def run_on_each(self, work: Callable[[], _Said]) -> _Said:
        """Runs `work` on every rank, and returns this rank's result once all have succeeded."""
        results = []
        self.decide(lambda: results.append(work()), lambda _: None)
        return results.pop()

    def run_on_first(self, work: Callable[[], _Verdict]) -> _Verdict:
        """Runs `work` on the first rank only, and returns its result on every rank."""
        return self.decide(lambda: None, lambda _: work())

    def decide(
        self, say: Callable[[], _Said], judge: Callable[[list[_Said]], _Verdict]
    ) -> _Verdict:
        """Gathers every rank's `say()`, runs `judge` on the first rank, and shares its result."""
        return self._decide(say, judge, lambda error: error, self._broadcast)  # type: ignore[no-any-return]

    def decide_for_each(
        self, say: Callable[[], _Said], judge: Callable[[list[_Said]], list[_Verdict]]
    ) -> _Verdict:
        """Works like `decide`, but `judge` returns a separate result for each rank."""
        return self._decide(say, judge, lambda error: [error] * self.size, self._scatter)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def exchanging(
        self, out: torch.Tensor, to_rank: int, into: torch.Tensor, from_rank: int
    ) -> Iterator[None]:
        """Sends and receives host tensors during the block. An empty one is left out."""
        group = self._transport()
        works = [group.recv([into], from_rank, _TAG)] if len(into) else []
        works += [group.send([out], to_rank, _TAG)] if len(out) else []
        yield
        for work in works:
            work.wait()

    def _decide(
        self,
        say: Callable[[], Any],
        judge: Callable[[list[Any]], Any],
        for_all: Callable[[CheckpointError], Any],
        send: Callable[[Any], Any],
    ) -> Any:
        said, cause = _attempt(say)
        verdict: Any = None
        with typed_errors():
            all_said = self._gather(said)
            if self.rank == 0:
                failed = {n: s for n, s in enumerate(all_said) if isinstance(s, CheckpointError)}
                if failed:
                    verdict = self._merged(failed)
                else:
                    verdict, cause = _attempt(lambda: judge(all_said))
                if isinstance(verdict, CheckpointError):
                    verdict = for_all(verdict)
            verdict = send(verdict)
        if isinstance(verdict, CheckpointError):
            raise verdict from cause
        return verdict

    def _transport(self) -> Any:
        return self.group or dist.group.WORLD

    def _gather(self, said: object) -> list[Any]:
        all_said = [said] * self.size
        if self.size > 1:
            dist.gather_object(said, None if self.rank else all_said, self._first(), self.group)
        return all_said

    def _scatter(self, verdicts: Any) -> Any:
        if self.size == 1:
            return verdicts[0]
        own = [None]
        dist.scatter_object_list(own, verdicts, self._first(), self.group)
        return own[0]

    def _broadcast(self, verdict: Any) -> Any:
        own = [verdict]
        if self.size > 1:
            dist.broadcast_object_list(own, self._first(), self.group)
        return own[0]

    def _first(self) -> int:
        return 0 if self.group is None else dist.get_global_rank(self.group, 0)

    def _merged(self, failed: dict[int, CheckpointError]) -> CheckpointError:
        error = next(iter(failed.values()))
        alike = [rank for rank, other in failed.items() if str(other) == str(error)]
        if len(alike) == self.size:
            return error
        where = f"rank{'s' * (len(alike) > 1)} {_names.listed(alike)}"
        return type(error)(f"on {where}: {error}", error.path, error.key)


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
