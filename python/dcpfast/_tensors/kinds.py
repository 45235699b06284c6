"""The kinds of tensor. The rest of the package asks here, and tests no tensor's class itself.

- An *array* is a plain strided tensor, whose memory the core can use.
- A *wrapper* is a subclass that has no memory of its own. `__tensor_flatten__` names its inner
  tensors. Its own operators may quantize again or drop attributes, so none is used to copy it.
- A *distributed* tensor has local tensors, of any other kind.
- Any other tensor (sparse, quantized, or of another subclass) is left to torch.
"""

import functools
import io
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeGuard

import torch

from dcpfast import _compat
from dcpfast._compat import Boxed, DTensor, ShardedTensor
from dcpfast._compat.dtensor import local_tensor, sharded_like
from dcpfast._tensors.arrays import DTYPE_NAMES

PLAIN_TYPES: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter)
SCALARS = frozenset({type(None), bool, int, float, str})
_DTYPE, _LAYOUT, _IS_NESTED = map(operator.attrgetter, ("dtype", "layout", "is_nested"))
Replace = Callable[[torch.Tensor], torch.Tensor]


def are_scalars(values: Iterable[object]) -> bool:
    return SCALARS.issuperset(map(type, values))


def is_array(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def are_arrays(tensors: Sequence[object]) -> bool:
    """As `is_array` of each, with no Python call for any. A parameter counts too."""
    return (
        {*map(type, tensors)}.issubset(PLAIN_TYPES)
        and {*map(_DTYPE, tensors)} <= DTYPE_NAMES.keys()
        and {*map(_LAYOUT, tensors)} <= {torch.strided}
        and not any(map(_IS_NESTED, tensors))
    )


def is_distributed(value: object) -> TypeGuard[DTensor | ShardedTensor | Boxed]:
    return isinstance(value, DTensor | ShardedTensor | Boxed)


def is_wrapper(value: object) -> bool:
    return type(value) is not torch.Tensor and _is_wrapper_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_wrapper_class(kind: type) -> bool:
    # A class that tells DCP of its shards, as DTensor does, is saved as those.
    return (
        issubclass(kind, torch.Tensor)
        and hasattr(kind, "__tensor_flatten__")
        and not hasattr(kind, "__create_write_items__")
        and kind is not _compat.AsyncCollectiveTensor
    )


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor to read or to fill in place of `tensor`.

    For an array it is a tensor of our own on the same memory, free of autograd, which stays where
    it is if the original is pointed elsewhere. A wrapper, a sparse or a quantized tensor is more
    than memory, and a write to an alias would miss the rest, so it is returned as it is.
    """
    if type(tensor) not in PLAIN_TYPES:
        tensor = _compat.settled(tensor)
        return tensor if is_wrapper(tensor) else tensor.detach()
    return tensor.detach() if tensor.layout is torch.strided and not tensor.is_quantized else tensor


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns what this rank has of a tensor, each part `unwrapped`."""
    if is_distributed(tensor):
        return [*map(unwrapped, _compat.local_tensors(tensor))]
    return [unwrapped(tensor)]


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors that hold a wrapper's bits, by their paths through nested wrappers."""
    found: dict[str, torch.Tensor] = {}
    for name in wrapper.__tensor_flatten__()[0]:
        if is_wrapper(inner := getattr(wrapper, name)):
            found |= {f"{name}.{path}": leaf for path, leaf in inner_tensors(inner).items()}
        elif inner is not None:
            found[name] = unwrapped(inner)
    return found


def leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that hold this rank's bits of any kind of tensor."""
    return [
        leaf
        for local in local_tensors(tensor)
        for leaf in (inner_tensors(local).values() if is_wrapper(local) else [local])
    ]


def addresses(tensor: torch.Tensor) -> list[int]:
    """Returns where the storages of a tensor's arrays start."""
    return [leaf.untyped_storage().data_ptr() for leaf in leaves(tensor) if is_array(leaf)]


def place_of(tensor: torch.Tensor) -> Hashable:
    """Equal only for tensors that are the same view of the same memory, or of none."""
    return tensor.shape, *(
        (leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride())
        if is_array(leaf)
        else id(tensor)
        for leaf in leaves(tensor)
    )


def are_aliases(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or place_of(first) == place_of(second)


def with_leaves(tensor: Any, replace: Replace) -> torch.Tensor:
    """Returns a tensor of the same kind and attributes over other `leaves`."""
    if is_distributed(tensor):
        return _compat.with_local_tensors(tensor, lambda local: with_leaves(local, replace))
    if not is_wrapper(tensor):
        return replace(unwrapped(tensor))
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    inner = {
        name: part if part is None else with_leaves(part, replace) for name, part in inner.items()
    }
    return new_wrapper(type(tensor), inner, context, tensor.shape, tensor.stride())


def new_wrapper(
    kind: Any, inner: dict[str, Any], context: Any, shape: torch.Size, strides: tuple[int, ...]
) -> torch.Tensor:
    wrapper: torch.Tensor = kind.__tensor_unflatten__(dict(inner), context, shape, strides)
    # Some classes leave an optional inner tensor out, as torchao's float8 weight does its scale.
    for name, tensor in inner.items():
        if getattr(wrapper, name, None) is None:
            setattr(wrapper, name, tensor)
    return wrapper


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that has the same class and the same bits, on the same device."""
    return with_leaves(tensor, _copy_of_leaf)


def _copy_of_leaf(leaf: torch.Tensor) -> torch.Tensor:
    if type(leaf) in PLAIN_TYPES or not _compat.has_own_operators(leaf):
        return leaf.detach().clone()
    # Only its pickle says what such a tensor is made of, and that is what a save would write.
    torch.save(leaf, stream := io.BytesIO())
    stream.seek(0)
    return torch.load(stream, weights_only=False)  # type: ignore[no-any-return]


def empty_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns new plain memory of the same shape, cut up between the ranks in the same way."""
    if isinstance(tensor, DTensor):
        return sharded_like(tensor, empty_like(local_tensor(tensor), dtype))
    if isinstance(tensor, Boxed):
        boxes = {at: empty_like(box, dtype) for at, box in tensor.boxes.items()}
        return Boxed(tensor.shape, dtype, boxes)
    if isinstance(tensor, ShardedTensor):
        return _compat.with_local_tensors(tensor, torch.empty_like)
    if type(tensor) in PLAIN_TYPES:
        return torch.empty_like(tensor, dtype=dtype)
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def have_equal_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares this rank's parts of two tensors. A NaN equals itself."""
    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(_are_equal_leaves, ours, theirs))


def _are_equal_leaves(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_bytes_of(first), _bytes_of(second).to(first.device))


def _bytes_of(leaf: torch.Tensor) -> torch.Tensor:
    return values_of(leaf).resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def values_of(leaf: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's values as an array, by whatever arithmetic its kind has for that."""
    if is_array(leaf):
        return leaf
    if type(leaf) not in PLAIN_TYPES:
        values = torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
        try:
            return values.copy_(leaf)
        except Exception:
            # torchao's weights for inference can be copied only into their own class.
            if type(leaf).dequantize is torch.Tensor.dequantize:
                raise
            return values.copy_(leaf.dequantize())
    return leaf.detach().dequantize() if leaf.is_quantized else leaf.detach().to_dense()
