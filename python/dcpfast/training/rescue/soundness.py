"""Checks a rescue as a save is checked, from what each rank recorded in its part."""

from typing import Any

from dcpfast.errors import CheckpointError
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.save import agreement
from dcpfast.training.save.listing import Differences
from dcpfast.training.state import schema
from dcpfast.training.state.inventory import Snapshot


def claims_of(snapshot: Snapshot, known: Differences, step: int) -> tuple[Any, ...]:
    """Returns all that would refuse a save if another rank differed, in plain types."""
    inventory = snapshot.inventory
    found = agreement.claims_on_parts(inventory)
    strict = {part: claim for part, leaf, claim in found if not (claim[2] or leaf.is_distributed)}
    digests = agreement.digests_of_parts(snapshot, strict)
    claims = [(claim[:2], digests[part]) for part, claim in strict.items()]
    for (key, place, unit), digest in agreement.structure_of(inventory):
        # An optimizer's fields may differ only where each rank saves its own layout.
        is_state = isinstance(unit, tuple) and unit[:2] == (schema.OPTIM, "state")
        if unit is None or (is_state and unit not in known.reshaped):
            claims.append(((key, place), digest))
    return claims, [], step


def why_unsound(saved: Saved) -> str | None:
    """Returns the reason for which the ranks together would have refused to save this."""
    lost, first = set(saved.load.checkpoint.lost_ranks()), saved.first_rank
    if schema.of_rank(first, schema.CLAIMS) not in saved.entries:
        return None
    for key in sorted(saved.differing_keys or ()) if lost else ():
        # Each part has its buffers under a key of its own too.
        is_own = schema.of_rank(first, key) in saved.entries
        if (
            key.startswith((f"{schema.MODEL}.", f"{schema.OPTIM}.state.", schema.GRADIENTS))
            and not is_own
        ):
            return f"not every rank wrote its part, and those that did differ in {key!r}"
    ranks = (rank for rank in range(saved.value(schema.WORLD_SIZE)) if rank not in lost)
    keys = [schema.of_rank(rank, schema.CLAIMS) for rank in ranks]
    saved.prefetch(keys)
    claims, _, steps = zip(*map(saved.value, keys), strict=True)
    try:
        agreement.check_steps(steps)
        agreement.differing(
            [[((key, place, None), digest) for (key, place), digest in own] for own in claims]
        )
    except CheckpointError as error:
        return str(error)
    return None
