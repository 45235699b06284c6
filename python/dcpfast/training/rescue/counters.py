"""Counters in the job's store, through which ranks talk when they cannot join a collective.

A call on a store whose host has frozen never returns, so only one thread makes any. The others
queue their changes, and read its last copy of the counters.
"""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

_ALARM = "alarm"
"""It is the only key that is polled while all is well."""


class SharedCounters:
    """No method waits for the store. Each counter starts at 0.

    Attributes:
        interval: The seconds between two polls while all is well. An alarm makes it a tenth.
        longest_silence: The seconds after which a store or a rank is presumed dead.
    """

    def __init__(self, store: Any, world_size: int, keys: Iterable[str]) -> None:
        """Each poll reads `keys` in order, and then any other counter that has been used."""
        # At most about 2,000 polls a second reach the store.
        self.interval = 0.1 + world_size / 2000
        self.longest_silence = 20 * self.interval
        self._keys = dict.fromkeys(keys)
        self._values: dict[str, int] = {}
        self._changes: collections.deque[Callable[[Any], object]] = collections.deque()
        self._last_contact = time.monotonic()
        self._is_closed = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[store], name="dcpfast-store")
        self._thread.daemon = True
        self._thread.start()

    @property
    def is_silent(self) -> bool:
        """Whether the store's host has gone, or seems to have frozen."""
        is_late = time.monotonic() - self._last_contact > self.longest_silence
        return is_late or not self._thread.is_alive()

    def read(self, key: str) -> int:
        self._keys.setdefault(key)
        return self._values.get(key, 0)

    def count(self, key: str) -> None:
        self._keys.setdefault(key)
        self._send(lambda store: store.add(key, 1))

    def announce(self, count: str, key: str, number: int) -> None:
        """Sets `key` to `number`, unless it is greater. Then counts, and raises the alarm."""
        self._send(functools.partial(_raise_to, key=key, number=number))
        self.count(count)
        self.count(_ALARM)

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        self._thread.join(0 if self.is_silent else 1)

    def _send(self, change: Callable[[Any], object]) -> None:
        self._changes.append(change)
        self._woken.set()

    def _run(self, store: Any) -> None:
        created: set[str] = set()
        try:
            while self._changes or not self._is_closed:
                while self._changes:
                    self._changes.popleft()(store)
                if created or store.check([_ALARM]):
                    keys = [*self._keys]
                    # Reading a key that does not exist would wait for it.
                    for key in set(keys) - created:
                        store.add(key, 0)
                        created.add(key)
                    self._values = dict(zip(keys, map(int, store.multi_get(keys)), strict=True))
                self._last_contact = time.monotonic()
                if not self._is_closed:
                    self._woken.wait(self.interval / 10 if created else self.interval)
                    self._woken.clear()
        except RuntimeError:
            # The store's host has gone.
            return


def _raise_to(store: Any, key: str, number: int) -> None:
    present = store.add(key, 0)
    while present < number:
        present = int(store.compare_set(key, str(present), str(number)))
