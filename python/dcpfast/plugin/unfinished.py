"""Clears away the files of a `dcp.save` in which a rank failed.

DCP then tells no writer of the failure: it only leaves out the coordinator's `finish`. So the
coordinator removes those files when it plans its next save, before any rank writes again.
"""

import os
import threading

from dcpfast._io.save import Save
from dcpfast.errors import CheckpointError

# The planned saves, by token. Whoever pops one decides whether its files are committed or removed.
_planned: dict[str, tuple[threading.Thread, Save]] = {}
# A forked child would mistake its parent's running saves for failed ones.
os.register_at_fork(after_in_child=_planned.clear)


def note_planned(token: str, save: Save) -> None:
    for earlier, (thread, failed) in list(_planned.items()):
        has_ended = thread is threading.current_thread() or not thread.is_alive()
        if has_ended and _planned.pop(earlier, None) is not None:
            failed.destination.discard_by_token(earlier)
    _planned[token] = threading.current_thread(), save


def claim_for_commit(token: str, save: Save) -> None:
    if _planned.pop(token, None) is None:
        raise CheckpointError(
            f"{save.path}: this save was not finished before the next began, so its files were "
            "removed. Nothing was committed",
            str(save.path),
        )
