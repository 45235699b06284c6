"""Tells the ranks that are replicas of each other, so that a rescue can do without some of them."""

from dcpfast.training.load import rings
from dcpfast.training.save import replicas
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import schema, wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.optimizers import NamedOptimizer


def digest_of_holding(
    model: Model, optimizers: list[NamedOptimizer], world_size: int
) -> bytes | None:
    """Equal on ranks that have the same weights, and keep optimizer state for the same ones.

    None if no wrapper keeps the ranks' weights equal.
    """
    weights, places = model.weight_views() | model.master_tensors(), replicas.Places()
    if not model.is_kept_equal():
        return None
    alone = Snapshot(weights, {}, {}, {}, {}, [], {}, {}, shard_counts=model.shard_counts())
    trained = (holder for it in optimizers for holder in wrapping.holders_of(it.keeper))
    return rings.long_digest(
        [
            [places.of(name, False, weight) for name, weight in weights.items()],
            replicas.samples_of(alone, world_size, has_digests=True).digests,
            [parameter.names for holder in trained for parameter in model.held_by(holder)],
            [*model.buffers, *model.extras],
        ]
    )


def holding_keys(digests: list[bytes | None]) -> list[str | None]:
    """Returns the key by which each rank's part says what it holds. None if no rank is spare."""
    numbers = {digest: number for number, digest in enumerate(dict.fromkeys(digests))}
    has_spares = len(numbers) < len(digests) and None not in numbers
    return [schema.holding(numbers[it], len(numbers)) if has_spares else None for it in digests]
