"""Checks which `ResumeWarning`s a block gives."""

import contextlib
import re
import warnings

from dcpfast import LossyCastWarning, ResumeWarning


@contextlib.contextmanager
def warns_only(*patterns):
    """Each pattern must match a warning of ours, and each such warning a pattern."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(w.message) for w in caught if w.category in (ResumeWarning, LossyCastWarning)]
    for pattern in patterns:
        assert any(re.search(pattern, message) for message in ours), (pattern, ours)
    for message in ours:
        assert any(re.search(pattern, message) for pattern in patterns), message
