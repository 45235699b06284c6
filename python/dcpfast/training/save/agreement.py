"""Finds what differs between ranks. DCP would take it for a replica, and keep one rank's."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from dcpfast import _names
from dcpfast._io.ranks import Ranks
from dcpfast.errors import CheckpointError
from dcpfast.training.load.rings import long_digest
from dcpfast.training.save import replicas
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import schema, trees
from dcpfast.training.state.digests import digest_of
from dcpfast.training.state.trees import Path, Tree

_Place = tuple[str, Hashable]
"""A key, and which of the things that ranks may have under it."""


class RankDigests(NamedTuple):
    """What one rank is about to save."""

    digests: dict[_Place, bytes]
    samples: replicas.Samples
    varying: dict[Path, bytes]
    groups: bytes
    step: int | None

    def packed(self) -> tuple[Any, ...]:
        """Returns what can refuse a save, in types that load with `weights_only=True`."""
        heads = [(*place, head) for place, head in self.samples.heads.items()]
        return [*self.digests.items()], heads, self.step

    @classmethod
    def unpacked(cls, packed: tuple[Any, ...]) -> "RankDigests":
        digests, heads, step = packed
        samples = replicas.Samples({}, {replicas.Place(*place): head for *place, head in heads})
        return cls(dict(digests), samples, {}, b"", step)


class Agreement(NamedTuple):
    owners: dict[Path, int]
    """Of each thing that varies between ranks, the one that saves it under the usual key."""
    has_stages: bool
    """Whether the ranks' optimizers have different groups."""
    diverged: replicas.Owners


_NOTHING = RankDigests({}, replicas.Samples({}, {}), {}, b"", None)
_SECTIONS = ("digests", "samples", "varying")


class _Summary(NamedTuple):
    """A few bytes that stand for a rank's `RankDigests`."""

    sections: tuple[bytes, ...]
    outline: replicas.Outline | None
    groups: bytes
    step: int | None


def agree(snapshot: Snapshot, ranks: Ranks) -> Agreement:
    """A collective. It raises on every rank if the ranks cannot be saved as one checkpoint."""
    if ranks.size == 1:
        return Agreement({}, has_stages=False, diverged={})
    agreement = _compared(lambda: claims_of(snapshot, ranks.size), ranks)
    return agreement._replace(diverged=snapshot.diverged or agreement.diverged)


def find_diverged(snapshot: Snapshot, ranks: Ranks) -> replicas.Owners:
    """A collective: the part of `agree` that compares replicas."""

    def take() -> RankDigests:
        return _NOTHING._replace(samples=replicas.samples_of(snapshot, ranks.size, True))

    return _compared(take, ranks).diverged


def _compared(take: Callable[[], RankDigests], ranks: Ranks) -> Agreement:
    """Only a section on which the ranks differ is sent, and only once for each version of it."""
    own, summaries = _NOTHING, list[_Summary]()

    def summarize() -> tuple[Any, ...]:
        nonlocal own
        own = take()
        sections = tuple(long_digest(getattr(own, name)) for name in _SECTIONS)
        return sections, own.samples.outline, own.groups, own.step

    def ask(said: list[tuple[Any, ...]]) -> list[Agreement | list[str]]:
        summaries.extend(_Summary(*it) for it in said)
        wanted = _sections_wanted(summaries)
        return [*wanted] if any(wanted) else [judge([{}] * ranks.size)] * ranks.size

    def judge(sent: list[dict[str, Any]]) -> Agreement:
        pairs = zip(summaries, sent, strict=True)
        return find_agreement(
            [_NOTHING._replace(groups=s.groups, step=s.step, **it) for s, it in pairs]
        )

    reply = ranks.decide_for_each(summarize, ask)
    if isinstance(reply, Agreement):
        return reply
    return ranks.decide(lambda: {name: getattr(own, name) for name in reply}, judge)


def _sections_wanted(summaries: list[_Summary]) -> list[list[str]]:
    wanted: list[list[str]] = [[] for _ in summaries]
    for number, name in enumerate(_SECTIONS):
        if name == "samples" and replicas.are_all_equal([it.outline for it in summaries]):
            continue
        firsts = {it.sections[number]: rank for rank, it in reversed([*enumerate(summaries)])}
        for rank in firsts.values() if len(firsts) > 1 else ():
            wanted[rank].append(name)
    return wanted


def claims_of(snapshot: Snapshot, world_size: int, is_alone: bool = False) -> RankDigests:
    """A rank that saves alone keeps its own replicas, and so takes no digests of them."""
    digests: dict[_Place, bytes] = {}
    for name, tree in snapshot.state.items():
        for path, leaf in tree.leaves.items():
            digests[trees.key_of((name, *path)), None] = digest_of(leaf)
        digests[name, "keys"] = digest_of(sorted(map(trees.key_of, tree.leaves)))
    for name, tree in snapshot.optimizer_state.items():
        for path, leaf in tree.leaves.items():
            if not replicas.is_sampled(snapshot, name, leaf):
                key = f"{schema.OPTIM}.state.{name}.{trees.key_of(path)}"
                digests[key, None] = digest_of(leaf)
    for n, group in enumerate(snapshot.groups):
        members = digest_of(group["params"])
        for setting, value in group.items():
            digests[f"{schema.OPTIM}.param_groups.{n}.{setting}", members] = digest_of(value)
    groups = digest_of([group["params"] for group in snapshot.groups])
    varying = {path: _digest_of(tree) for path, tree in snapshot.varying.items()}
    samples = _NOTHING.samples
    if snapshot.diverged is None:
        samples = replicas.samples_of(snapshot, world_size, has_digests=not is_alone)
    return RankDigests(digests, samples, varying, groups, snapshot.step)


def _digest_of(tree: Tree) -> bytes:
    return digest_of({trees.key_of(path): leaf for path, leaf in tree.leaves.items()})


def find_agreement(all_claims: list[RankDigests]) -> Agreement:
    if len(steps := {claims.step for claims in all_claims}) > 1:
        raise CheckpointError(
            f"nothing was saved: the step count differs between ranks ({_names.listed(steps)}). "
            "Call Checkpointer.step() on every rank"
        )
    diverged = replicas.find_owners([claims.samples for claims in all_claims])
    differing: dict[str, tuple[int, int]] = {}
    first: dict[_Place, tuple[int, Any]] = {}
    for rank, claims in enumerate(all_claims):
        for place, digest in claims.digests.items():
            other, theirs = first.setdefault(place, (rank, digest))
            if theirs != digest:
                differing.setdefault(place[0], (other, rank))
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
    return Agreement(owners, len({claims.groups for claims in all_claims}) > 1, diverged)
