"""Finds what differs between ranks. DCP would take it for a replica, and keep one rank's.

A rank states *claims*, each a digest of one thing, in buckets that other ranks have too. It sends a
few bytes for each bucket, and a bucket's claims only if the ranks differ on it.
"""

import collections
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dcpfast import _names
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.digest import digest_of, digests_of, exact_digest_of
from dcpfast.errors import CheckpointError
from dcpfast.training.save.listing import Differences, Unit, unit_of
from dcpfast.training.state import schema, trees
from dcpfast.training.state.contents import Item, Role
from dcpfast.training.state.inventory import Inventory, Leaf, Snapshot

Claim = tuple[str, Hashable, Unit | None]
"""A key; which of the things that ranks may have under it; and the unit that is kept by rank if the
ranks differ on it. With no unit, the save is refused."""
Claims = Sequence[tuple[Claim, Hashable]]
_STAGES: Claim = schema.OPTIM, None, (schema.OPTIM,)


class Bucket(NamedTuple):
    claims: list[Claim]
    parts: list[int]
    name: bytes
    """A digest of the claims, since two ranks may list them in different orders."""


def summary_of(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(errors="backslashreplace"), digest_size=16).digest()


def structure_of(inventory: Inventory) -> Claims:
    """Returns the claims on fields and shapes, which must be settled before the core can plan."""
    claims: list[tuple[Claim, Hashable]] = []
    for item, leaves in zip(inventory.items, inventory.leaves, strict=True):
        if item.role in (Role.VARYING, Role.ENTRY, Role.OPTIMIZER):
            unit = None if item.role is Role.ENTRY else item.path
            claims.append(
                ((trees.key_of(item.path), "keys", unit), summary_of(_form_of(item, leaves)))
            )
    groups = [item.params for item in inventory.items if item.role is Role.GROUP]
    return [*claims, (_STAGES, summary_of(groups))]


def _form_of(item: Item, leaves: list[Leaf]) -> Any:
    """An optimizer's fields are compared by name alone, since no rank's can stand for another's."""
    if item.role is Role.OPTIMIZER:
        return sorted(repr(leaf.path) for leaf in leaves)
    forms = sorted(
        repr((leaf.path, leaf.properties and leaf.properties.dtype, leaf.shape)) for leaf in leaves
    )
    # What a rank can keep for itself comes back in its own order, and in its own containers.
    is_own = item.role is Role.VARYING and not any(leaf.is_distributed for leaf in leaves)
    return forms, item.tree.layout if is_own else digest_of(trees.keys_in(item.tree.layout))


def senders_of(summaries: Sequence[Hashable]) -> list[int]:
    """Returns the lowest rank with each version, or none if the ranks agree."""
    firsts = {summary: rank for rank, summary in reversed([*enumerate(summaries)])}
    return [*firsts.values()] if len(firsts) > 1 else []


def compare_structures(own: Callable[[], Claims], ranks: Ranks, senders: list[int]) -> Differences:
    """A collective, unless there are no `senders`."""
    if not senders:
        return Differences()
    found = ranks.decide(lambda: own() if ranks.rank in senders else [], differing)
    reshaped = {unit: rank for unit, rank in found.items() if isinstance(unit, tuple)}
    return Differences(reshaped.pop((schema.OPTIM,), None) is not None, reshaped)


def claims_on_parts(inventory: Inventory) -> Iterator[tuple[int, Leaf, Claim]]:
    """Yields the number of each part that is compared if other ranks hold it too."""
    pairs = [*zip(inventory.items, inventory.leaves, strict=True)]
    sharded = {
        item.params for item, own in pairs if item.role is Role.WEIGHT and own[0].is_distributed
    }
    for item, leaves in pairs:
        members = summary_of(item.params) if item.role is Role.GROUP else None
        for leaf in leaves if item.role not in (Role.OWN, Role.FLAT_STATE) else ():
            must_match = item.role in (Role.GROUP, Role.ENTRY)
            if item.role is Role.OPTIMIZER and not leaf.is_distributed:
                # No rank's step count is its own, nor a plain tensor beside a shard.
                must_match = not leaf.shape or item.params in sharded
            unit = None if must_match else unit_of(item)
            for part, box in itertools.zip_longest(leaf.parts, leaf.boxes):
                place = members or (tuple(box.offsets) if box else None)
                yield part, leaf, (inventory.keys[part], place, unit)


def buckets_of(inventory: Inventory, holders: Mapping[int, int]) -> dict[Hashable, Bucket]:
    """`holders` has the number of the set of ranks that hold each replicated part."""
    found = collections.defaultdict(list)
    for part, _, claim in claims_on_parts(inventory):
        if part in holders:
            found[holders[part], inventory.roles[part].value].append((claim, part))
    return {
        key: Bucket(
            [claim for claim, _ in own], [part for _, part in own], summary_of([c for c, _ in own])
        )
        for key, own in found.items()
    }


def digests_of_parts(snapshot: Snapshot, numbers: Iterable[int]) -> dict[int, Hashable]:
    parts, is_array, roles = snapshot.parts, snapshot.inventory.is_array, snapshot.inventory.roles

    def of_value(n: int) -> bytes:
        return (exact_digest_of if roles[n] is Role.VARYING else digest_of)(parts[n])

    found: dict[int, Hashable] = {n: None if is_array[n] else of_value(n) for n in numbers}
    arrays = [n for n in found if is_array[n]]
    return found | dict(zip(arrays, digests_of([parts[n] for n in arrays]), strict=True))


class Comparison:
    """One rank's side of a comparison of replicas. It reads every byte of them."""

    def __init__(self, snapshot: Snapshot, buckets: dict[Hashable, Bucket]) -> None:
        self._buckets = buckets
        found = digests_of_parts(snapshot, (n for bucket in buckets.values() for n in bucket.parts))
        self._digests = {key: [found[n] for n in bucket.parts] for key, bucket in buckets.items()}

    def summaries(self) -> dict[Hashable, bytes]:
        own = self._digests.items()
        return {key: summary_of((self._buckets[key].name, digests)) for key, digests in own}

    def claims(self, wanted: list[Hashable]) -> Claims:
        pairs = (zip(self._buckets[key].claims, self._digests[key], strict=True) for key in wanted)
        return [*itertools.chain(*pairs)]


def buckets_wanted(summaries: list[dict[Hashable, bytes]]) -> list[list[Hashable] | None]:
    """Asks one rank for each version of a bucket that has several. None if the ranks agree."""
    versions: dict[Hashable, dict[bytes, int]] = collections.defaultdict(dict)
    for rank, own in enumerate(summaries):
        for key, summary in own.items():
            versions[key].setdefault(summary, rank)
    wanted: list[list[Hashable]] = [[] for _ in summaries]
    for key, senders in versions.items():
        for rank in senders.values() if len(senders) > 1 else ():
            wanted[rank].append(key)
    return [*wanted] if any(wanted) else [None] * len(wanted)


def differing(claims_by_rank: Sequence[Claims]) -> dict[Unit, int]:
    """Returns the units on which ranks differ, each with its lowest rank, or refuses the save."""
    firsts: dict[Claim, tuple[int, Hashable]] = {}
    units: dict[Unit, int] = {}
    refused: dict[str, tuple[int, int]] = {}
    for rank, claims in enumerate(claims_by_rank):
        for claim, digest in claims:
            first, theirs = firsts.setdefault(claim, (rank, digest))
            if theirs == digest:
                continue
            if (unit := claim[2]) is None:
                refused.setdefault(claim[0], (first, rank))
            else:
                units.setdefault(unit, first)
    if refused:
        raise _refusal(refused)
    return units


def _refusal(refused: dict[str, tuple[int, int]]) -> CheckpointError:
    key, (rank, other) = next(iter(refused.items()))
    advice = (
        "The ranks' optimizers are not at the same step, or not set up alike, or keep state "
        "for their own shards in plain tensors"
        if key.startswith(f"{schema.OPTIM}.")
        else "Make it equal, or move it from `state` to `per_rank`"
    )
    return CheckpointError(
        f"nothing was saved: {_names.listed(refused)} differs between ranks (for example "
        f"{rank} and {other}), and only one value could be kept. {advice}",
        key=key,
    )


def check_steps(steps: Iterable[int | None]) -> None:
    if len(found := set(steps)) > 1:
        raise CheckpointError(
            f"nothing was saved: the step count differs between ranks ({_names.listed(found)}). "
            "Call Checkpointer.step() on every rank"
        )
