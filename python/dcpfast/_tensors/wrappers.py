"""Copies wrappers, and boxes of them, through their inner tensors."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dcpfast import _compat
from dcpfast._tensors import kinds
from dcpfast._tensors.arrays import Dims
from dcpfast.errors import NotSupported

_MOST_INNER_TENSORS = 8
"""Of a wrapper that `joined` works out, since it tries every subset of them."""

Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""By path, an inner tensor to fill and its source."""


class Part(NamedTuple):
    """A box of a stored chunk, and its place in the tensor that is filled."""

    chunk: torch.Tensor
    start: Dims
    place: Dims
    sizes: Dims


def are_alike(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether copying the inner tensors makes `target` equal to `source`."""
    if not kinds.is_wrapper(target) or _make(target) != _make(source):
        return False
    own, theirs = kinds.inner_tensors(target), kinds.inner_tensors(source)
    both = ((own[path], theirs[path]) for path in own.keys() & theirs.keys())
    return all(a.shape == b.shape and a.dtype == b.dtype for a, b in both) and all(
        _attribute(source if path in own else target, path) is None
        for path in own.keys() ^ theirs.keys()
    )


def _make(wrapper: Any) -> Any:
    """All of a wrapper but its inner tensors, in a form that can be compared."""
    if not kinds.is_wrapper(wrapper):
        return None
    names, context = wrapper.__tensor_flatten__()
    nested = {name: make for name in names if (make := _make(getattr(wrapper, name)))}
    return type(wrapper), wrapper.shape, _Context(context), nested


class _Context(NamedTuple):
    value: Any

    def __eq__(self, other: Any) -> bool:
        try:
            return bool(self.value == other.value)
        except (RuntimeError, ValueError):
            # It holds a tensor or an array.
            return False


def _attribute(wrapper: torch.Tensor, path: str) -> Any:
    try:
        return operator.attrgetter(path)(wrapper)
    except AttributeError:
        return NotImplemented


def _set(wrapper: torch.Tensor, path: str, inner: torch.Tensor | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(_attribute(wrapper, parent) if parent else wrapper, name, inner)


def paired(target: torch.Tensor, source: torch.Tensor) -> Pairs:
    """Pairs the inner tensors of wrappers that `are_alike`.

    An inner tensor that can be None, such as a cached scale, is added to `target` or dropped.
    """
    own, theirs = kinds.inner_tensors(target), kinds.inner_tensors(source)
    for path in own.keys() - theirs.keys():
        _set(target, path, None)
    for path in theirs.keys() - own.keys():
        own[path] = torch.empty_like(theirs[path], device=target.device)
        _set(target, path, own[path])
    torch.autograd.graph.increment_version(target)
    return {path: (own[path], inner) for path, inner in theirs.items()}


def assign(key: str, target: torch.Tensor, source: torch.Tensor) -> bool:
    """Gives a wrapper the values of any tensor of its shape. Returns whether every bit arrived."""
    if are_alike(target, source):
        for own, inner in paired(target, source).values():
            own.copy_(inner)
        return True
    with converting(key, source, target):
        target.copy_(source)
    if kinds.is_wrapper(source):
        return kinds.have_equal_bits(target, source)
    held = (leaf for leaf in kinds.leaves(target) if leaf.shape == source.shape)
    return any(kinds.have_equal_bits(leaf.to(source.dtype), source) for leaf in held)


@contextlib.contextmanager
def converting(key: str, source: torch.Tensor, target: torch.Tensor) -> Iterator[None]:
    """Names the key and both classes, if a subclass's own code refuses to convert."""
    try:
        yield
    except Exception as error:
        if {type(source), type(target)}.issubset(kinds.PLAIN_TYPES):
            raise
        raise NotSupported(
            f"key {key!r} was saved as a {type(source).__name__}, which cannot be copied into this "
            f"{type(target).__name__} ({error!r}). Quantize or convert it as the saved run did",
            key=key,
        ) from error


class Resharder:
    """Fills one wrapper from boxes of others of its class.

    Only the class knows which of its inner elements belong to a box, so its `narrow` cuts both
    sides. An inner tensor that is not cut, such as a lookup table, must be equal in every chunk.
    """

    def __init__(self, key: str, target: torch.Tensor) -> None:
        self._key, self._target = key, target
        self._uncut: dict[str, torch.Tensor] = {}

    def check(self, part: Part) -> None:
        """Raises if `copy` would. The chunk's inner tensors may be on the meta device."""
        self._pairs(part)

    def copy(self, part: Part) -> None:
        pairs = self._pairs(part)
        for own, inner in pairs.values():
            own.copy_(inner)
        # What the class leaves out of a view is a cache, and it is stale now.
        for path in kinds.inner_tensors(self._target).keys() - pairs.keys():
            _set(self._target, path, None)

    def _pairs(self, part: Part) -> Pairs:
        target, dims = self._target, _cut_dims(self._target.shape, [part])
        view = self._narrowed(target, dims, part.place, part.sizes)
        piece = self._narrowed(part.chunk, dims, part.start, part.sizes)
        whole, own, theirs = map(kinds.inner_tensors, (target, view, piece))
        if not are_alike(view, piece) or own.keys() != theirs.keys():
            raise self._refusal("its shards are not laid out as the saved ones are")
        for path, inner in theirs.items():
            if own[path].shape == whole[path].shape:
                own[path], first = whole[path], self._uncut.setdefault(path, inner)
                if not (first.is_meta or inner.is_meta or kinds.have_equal_bits(first, inner)):
                    raise self._refusal(f"each saved shard has its own {path!r}")
        return {path: (own[path], inner) for path, inner in theirs.items()}

    def _narrowed(self, wrapper: torch.Tensor, dims: Dims, start: Dims, sizes: Dims) -> Any:
        try:
            view = _narrow(wrapper, dims, start, sizes)
        except Exception as error:
            raise self._refusal(f"its class cannot cut it there ({error!r})") from error
        if type(view) is not type(self._target):
            raise self._refusal(f"a slice of it is a {type(view).__name__}")
        whole = kinds.inner_tensors(wrapper)
        for path, inner in kinds.inner_tensors(view).items():
            if path not in whole or (
                inner.shape != whole[path].shape and not _compat.share_storage(inner, whole[path])
            ):
                raise self._refusal("its class computes a slice, and does not view it")
        return view

    def _refusal(self, reason: str) -> NotSupported:
        return NotSupported(
            f"key {self._key!r} is a {type(self._target).__name__}, and cannot be resharded: "
            f"{reason}. Load it with the world size and the placements that saved it",
            key=self._key,
        )


def _cut_dims(shape: Dims, parts: Sequence[Part]) -> list[int]:
    return [
        dim
        for dim, size in enumerate(shape)
        if any(not size == part.sizes[dim] == part.chunk.size(dim) for part in parts)
    ]


def _narrow(wrapper: torch.Tensor, dims: Dims, start: Dims, sizes: Dims) -> torch.Tensor:
    # Also where the box is all of it, since a slice may differ from the whole in its attributes.
    with torch.no_grad():
        for dim in dims:
            wrapper = wrapper.narrow(dim, start[dim], sizes[dim])
    return wrapper


def joined(key: str, shape: torch.Size, parts: Sequence[Part]) -> torch.Tensor | None:
    """Returns the wrapper that boxes of wrappers make up, with inner tensors on the meta device.

    No protocol says which inner tensors grow with a wrapper. So each choice is tried, until the
    class can cut the result into the boxes again. None if that never happens.
    """
    first: Any = parts[0].chunk
    dims = _cut_dims(shape, parts)
    if not dims:
        return first  # type: ignore[no-any-return]
    pieces = []
    with contextlib.suppress(Exception):
        pieces = [kinds.inner_tensors(_narrow(p.chunk, dims, p.start, p.sizes)) for p in parts]
    if not pieces or len(pieces[0]) > _MOST_INNER_TENSORS:
        return None
    context = _resized(first.__tensor_flatten__()[1], first.shape, shape)
    strides = torch.empty(shape, device="meta").stride()
    for grows in itertools.product((True, False), repeat=len(pieces[0])):
        # A class may fail in any way on inner tensors of the wrong sizes.
        with contextlib.suppress(Exception):
            inner = {
                name: _grown([piece[name] for piece in pieces], dims[0], len(shape))
                if grow
                else first
                for (name, first), grow in zip(pieces[0].items(), grows, strict=True)
            }
            candidate = kinds.new_wrapper(type(first), inner, context, shape, strides)
            resharder = Resharder(key, candidate)
            for part in parts:
                resharder.check(part)
            if candidate.shape == shape:
                return candidate
    return None


def _grown(pieces: list[torch.Tensor], dim: int, wrapper_dims: int) -> torch.Tensor:
    shape, dim = list(pieces[0].shape), dim if pieces[0].dim() == wrapper_dims else 0
    shape[dim] = sum(piece.size(dim) for piece in pieces)
    return torch.empty(shape, dtype=pieces[0].dtype, device="meta")


def _resized(context: Any, old: torch.Size, new: torch.Size) -> Any:
    """A class that packs its elements keeps its own shape in its context."""
    if type(context) in (torch.Size, tuple, list) and tuple(context) == old:
        return type(context)(new)
    if type(context) in (tuple, list):
        return type(context)(_resized(inner, old, new) for inner in context)
    if type(context) is dict:
        return {name: _resized(inner, old, new) for name, inner in context.items()}
    return context
