"""Checks a rescue as a save is checked, from what each rank recorded in its part."""

from dcpfast.errors import CheckpointError
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.save.agreement import RankDigests, find_agreement
from dcpfast.training.state import schema


def why_unsound(saved: Saved) -> str | None:
    """Returns the reason for which the ranks together would have refused to save this."""
    lost, first = set(saved.load.checkpoint.lost_ranks()), saved.first_rank
    if schema.of_rank(first, schema.CLAIMS) not in saved.entries:
        return None
    for key in sorted(saved.differing_keys or ()) if lost else ():
        # Each part has its buffers under a key of its own too.
        is_own = schema.of_rank(first, key) in saved.entries
        if key.startswith((f"{schema.MODEL}.", f"{schema.OPTIM}.state.")) and not is_own:
            return f"not every rank wrote its part, and those that did differ in {key!r}"
    ranks = (rank for rank in range(saved.value(schema.WORLD_SIZE)) if rank not in lost)
    keys = [schema.of_rank(rank, schema.CLAIMS) for rank in ranks]
    saved.prefetch(keys)
    claims = [RankDigests.unpacked(saved.value(key)) for key in keys]
    try:
        find_agreement(claims)
    except CheckpointError as error:
        return str(error)
    return None
