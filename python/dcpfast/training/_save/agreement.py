"""Finds what differs between ranks. DCP would take it for a replica, and keep one rank's."""

import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from dcpfast import _names
from dcpfast._compat import Boxed, DTensor
from dcpfast._compat import training as compat
from dcpfast._tensors import arrays
from dcpfast.errors import CheckpointError
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._state import schema, trees
from dcpfast.training._state.digests import digest_of
from dcpfast.training._state.trees import Path, Tree

_SAMPLE_SIZE = 16
# Replicas can drift apart a little, where kernels are not deterministic.
_UNRELATED = 0.5

_Place = tuple[str, Hashable]
"""A key, and which of the things that ranks may have under it."""


class RankDigests(NamedTuple):
    """What one rank is about to save."""

    digests: dict[_Place, bytes]
    samples: dict[_Place, list[float]]
    varying: dict[Path, bytes]
    groups: bytes
    step: int | None


class Agreement(NamedTuple):
    owners: dict[Path, int]
    """Of each thing that varies between ranks, the one that saves it under the usual key."""
    has_stages: bool
    """Whether the ranks' optimizers have different groups."""


def claims_of(snapshot: Snapshot) -> RankDigests:
    digests: dict[_Place, bytes] = {}
    for name, tree in snapshot.state.items():
        for path, leaf in tree.leaves.items():
            digests[trees.key_of((name, *path)), None] = digest_of(leaf)
        digests[name, "keys"] = digest_of(sorted(map(trees.key_of, tree.leaves)))
    for name, tree in snapshot.optimizer_state.items():
        # The tensors of a replica are too large to compare. Those of a shard may be its own.
        is_sharded = compat.is_distributed(snapshot.weights.get(name))
        for path, leaf in tree.leaves.items():
            is_array = isinstance(leaf, torch.Tensor) and leaf.dim()
            if not compat.is_distributed(leaf) and (is_sharded or not is_array):
                key = f"{schema.OPTIM}.state.{name}.{trees.key_of(path)}"
                digests[key, None] = digest_of(leaf)
    for n, group in enumerate(snapshot.groups):
        members = digest_of(group["params"])
        for setting, value in group.items():
            digests[f"{schema.OPTIM}.param_groups.{n}.{setting}", members] = digest_of(value)
    groups = digest_of([group["params"] for group in snapshot.groups])
    varying = {path: _digest_of(tree) for path, tree in snapshot.varying.items()}
    return RankDigests(digests, _samples(snapshot.weights), varying, groups, snapshot.step)


def _digest_of(tree: Tree) -> bytes:
    return digest_of({trees.key_of(path): leaf for path, leaf in tree.leaves.items()})


def _samples(weights: dict[str, torch.Tensor]) -> dict[_Place, list[float]]:
    """A few elements of each matrix: enough to tell two stages' weights from replicas."""
    samples: dict[_Place, list[float]] = {}
    for name, weight in weights.items():
        place: Hashable = None
        if isinstance(weight, DTensor):
            place = tuple(weight.device_mesh.get_coordinate() or ())
        elif isinstance(weight, Boxed):
            place = next(iter(weight.boxes), None)
        elif compat.is_distributed(weight):
            continue
        for local in compat.local_tensors(weight)[:1]:
            if local.dim() > 1 and local.is_floating_point() and arrays.is_array(local):
                arrays.checked_storage(local, name)
                count = min(_SAMPLE_SIZE, local.numel()) if local.is_contiguous() else 0
                samples[f"{schema.MODEL}.{name}", place] = local.as_strided([count], [1]).tolist()
    return samples


def find_agreement(all_claims: list[RankDigests]) -> Agreement:
    if len(steps := {claims.step for claims in all_claims}) > 1:
        raise CheckpointError(
            f"nothing was saved: the step count differs between ranks ({_names.listed(steps)}). "
            "Call Checkpointer.step() on every rank"
        )
    differing: dict[str, tuple[int, int]] = {}
    first: dict[_Place, tuple[int, Any]] = {}
    for rank, claims in enumerate(all_claims):
        for place, digest in claims.digests.items():
            other, theirs = first.setdefault(place, (rank, digest))
            if theirs != digest:
                differing.setdefault(place[0], (other, rank))
        for place, sample in claims.samples.items():
            other, theirs = first.setdefault(place, (rank, sample))
            if theirs != sample and _are_unrelated(theirs, sample):
                raise CheckpointError(
                    f"ranks {other} and {rank} have different weights under one name, "
                    f"{place[0]!r}, and only one could be saved. Give each pipeline stage's or "
                    "expert's parameters names of their own; start replicas from the same weights",
                    key=place[0],
                )
    if differing:
        key, (rank, other) = next(iter(differing.items()))
        advice = (
            "The ranks' optimizers are not at the same step, or not set up alike, or keep state "
            "for their own shards in plain tensors"
            if key.startswith(f"{schema.OPTIM}.")
            else "Make it equal, or move it from `state` to `per_rank`"
        )
        raise CheckpointError(
            f"nothing was saved: {_names.listed(differing)} differs between ranks (for example "
            f"{rank} and {other}), and only one value could be kept. {advice}",
            key=key,
        )

    versions: dict[Path, dict[bytes, int]] = collections.defaultdict(dict)
    for rank, claims in enumerate(all_claims):
        for path, digest in claims.varying.items():
            versions[path].setdefault(digest, rank)
    owners = {path: min(ranks.values()) for path, ranks in versions.items() if len(ranks) > 1}
    return Agreement(owners, len({claims.groups for claims in all_claims}) > 1)


def _are_unrelated(first: list[float], second: list[float]) -> bool:
    if len(first) != len(second):
        return False
    return math.dist(first, second) > _UNRELATED * max(math.hypot(*first), math.hypot(*second))
