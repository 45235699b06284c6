"""Decides at which steps a save is due."""

import time
from datetime import timedelta

from dcpfast._io.ranks import Ranks
from dcpfast.training.checkpointer.background import BackgroundSaver

# The bits of what the first rank tells the others at a step.
_SAVE_HAS_SETTLED, _TIME_IS_UP = 1, 2


class Schedule:
    """Attributes:

    is_owed: Whether a save should start at the first step that can be saved.
    delays: For how many steps it has been put off.
    """

    def __init__(self, every: int | timedelta | None, keep_every: int | None) -> None:
        self.every, self._keep_every = every, keep_every
        self.restart()

    def restart(self) -> None:
        self._last_save_at, self.is_owed, self.delays = time.monotonic(), False, 0

    def is_a_milestone(self, step: int) -> bool:
        return self._keep_every is not None and step % self._keep_every == 0

    def is_due_at(self, step: int) -> bool:
        return isinstance(self.every, int) and step % self.every == 0

    def share_news(self, ranks: Ranks, saves: BackgroundSaver) -> None:
        """Collects a finished save, and looks at the clock.

        The first rank decides both, so that all ranks act at the same step.
        """
        news = _SAVE_HAS_SETTLED * saves.is_settled
        if isinstance(self.every, timedelta):
            elapsed = time.monotonic() - self._last_save_at
            news |= _TIME_IS_UP * (elapsed >= self.every.total_seconds())
        elif not saves.is_uncollected:
            return
        news = ranks.from_first(news)
        self.is_owed |= bool(news & _TIME_IS_UP)
        if news & _SAVE_HAS_SETTLED and saves.is_uncollected:
            saves.collect()
