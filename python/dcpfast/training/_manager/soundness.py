"""Checks a rescue as a save is checked, from what each rank recorded in its part."""

from dcpfast.errors import CheckpointError
from dcpfast.training._load.saved.contents import Saved, Source
from dcpfast.training._save.agreement import RankDigests, find_agreement
from dcpfast.training._state import schema


def why_unsound(rescue: Source) -> str | None:
    """Returns the reason for which the ranks together would have refused to save this."""
    saved = Saved(rescue, rank=0)
    if schema.of_rank(0, schema.CLAIMS) not in saved.entries:
        return None
    keys = [schema.of_rank(rank, schema.CLAIMS) for rank in range(saved.value(schema.WORLD_SIZE))]
    saved.prefetch(keys)
    claims = [RankDigests.unpacked(saved.value(key)) for key in keys]
    try:
        find_agreement(claims)
    except CheckpointError as error:
        return str(error)
    return None
