"""Counters in the job's store, through which ranks talk when they cannot join a collective."""

from dcpfast._compat import training as compat
from dcpfast.training._ranks import Ranks


class SharedCounters:
    """No method waits for another rank. Once the store's host has gone, reads return None."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        self._store = compat.store_under(f"dcpfast/{token}", is_shared=ranks.size > 1)

    def read(self, key: str) -> int | None:
        try:
            if self._store is not None and self._store.check([key]):
                return int(self._store.get(key))
        except RuntimeError:
            self._store = None
        return None

    def count(self, key: str) -> None:
        try:
            if self._store is not None:
                self._store.add(key, 1)
        except RuntimeError:
            self._store = None

    def raise_to(self, key: str, number: int) -> None:
        """Sets `key` to `number`, unless another rank has stored a greater one."""
        present = ""
        try:
            while self._store is not None and (not present or int(present) < number):
                present = self._store.compare_set(key, present, str(number)).decode()
        except RuntimeError:
            self._store = None
