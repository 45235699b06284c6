"""The memory of plain strided tensors: checks it, and cuts it into pieces."""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch

from dcpfast import _native
from dcpfast.errors import CheckpointError, _SizeMismatch

Dims = Sequence[int]

DTYPES: dict[str, torch.dtype] = {
    name: vars(torch)[name] for name in _native.DTYPES if name in vars(torch)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
COMMON_DTYPES = frozenset(
    {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64}
)
"""Every kernel takes these. Others are safer viewed as integers."""
_SIZE, _IS_CPU = operator.attrgetter("nbytes"), operator.attrgetter("is_cpu")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(dtype: torch.dtype) -> torch.dtype:
    """Returns the integer type of the same size, if there is one."""
    return _INTEGERS.get(dtype.itemsize, dtype)


@functools.cache
def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def shows_its_values(array: torch.Tensor) -> bool:
    """Whether its values are bytes in host memory. A conjugate view's bytes are not its values."""
    return array.is_cpu and not array.is_conj() and not array.is_neg()


def is_plain(array: torch.Tensor) -> bool:
    """Whether its memory, on any device, is just its values in row-major order."""
    return array.is_contiguous() and not array.is_conj() and not array.is_neg()


def are_plain_on_host(arrays: Sequence[torch.Tensor]) -> bool:
    return (
        all(map(_IS_CPU, arrays))
        and all(map(torch.Tensor.is_contiguous, arrays))
        and not any(map(torch.Tensor.is_conj, arrays))
        and not any(map(torch.Tensor.is_neg, arrays))
    )


def bytes_of(array: torch.Tensor) -> torch.Tensor:
    """Returns a flat view of an array that `is_plain`."""
    return array.as_strided([array.numel()], [1]).view(torch.uint8)


def check_shape(tensor: torch.Tensor, sizes: Dims, key: str, verb: str) -> None:
    # An empty shard may have any empty shape.
    if tensor.shape != tuple(sizes) and (tensor.numel() or 0 not in sizes):
        raise _SizeMismatch(
            f"key {key!r} has mismatch sizes: the plan {verb} {list(sizes)}, but the tensor is "
            f"{list(tensor.shape)}. Check its placements, or the planner",
            key=key,
        )


def checked_storage(array: torch.Tensor, key: str) -> torch.UntypedStorage:
    """Returns a tensor's storage, which is what must be held for as long as its memory is used.

    A tensor that has less memory than its shape says is refused.
    """
    storage = array.untyped_storage()
    if array.is_meta:
        problem = "is on the meta device, and has no memory. Materialize it first"
    elif not array.numel():
        return storage
    elif storage.nbytes() >= (array.storage_offset() + span(array)) * array.itemsize:
        if not array.is_cpu or array.data_ptr() > array.storage_offset() * array.itemsize:
            return storage
        problem = "has no memory of its own. Clone it first"
    else:
        problem = "has had its memory freed. Under FSDP, take it from a fresh state_dict()"
    raise CheckpointError(f"key {key!r}: the tensor {problem}", key=key)


def checked_spans(
    arrays: Sequence[torch.Tensor], keys: Iterable[str] = (), are_contiguous: bool = False
) -> tuple[list[torch.UntypedStorage], list[int], list[int]]:
    """Returns each one's `checked_storage`, its address and its bytes.

    It makes no Python call for an array that is contiguous and sound.
    """
    storages = [*map(torch.Tensor.untyped_storage, arrays)]
    addresses, sizes = [*map(torch.Tensor.data_ptr, arrays)], [*map(_SIZE, arrays)]
    starts = [*map(torch.UntypedStorage.data_ptr, storages)]
    limits = map(operator.add, starts, map(torch.UntypedStorage.nbytes, storages))
    checks = [starts, [*map(operator.le, map(operator.add, addresses, sizes), limits)]]
    checks += [] if are_contiguous else [[*map(torch.Tensor.is_contiguous, arrays)]]
    if not all(map(all, checks)):
        named = zip(arrays, itertools.chain(keys, itertools.repeat("")), *checks, strict=False)
        for array, key, *passed in named:
            if not all(passed):
                checked_storage(array, key)
    return storages, addresses, sizes


def span(array: torch.Tensor) -> int:
    """Returns how many elements of its storage lie between its first and its last, with both."""
    if array.is_contiguous() or not array.numel():
        return array.numel()
    return 1 + sum((n - 1) * s for n, s in zip(array.shape, array.stride(), strict=True))


def row_major_bytes(array: torch.Tensor) -> memoryview:
    """Returns its bytes in host memory. They are a copy only if they have to be."""
    if not array.numel():
        return memoryview(b"")
    array = array.resolve_conj().resolve_neg().cpu().contiguous()
    memory = (ctypes.c_char * array.nbytes).from_address(array.data_ptr())
    vars(memory)["owner"] = array
    return memoryview(memory)


def has_dense_rows(array: torch.Tensor) -> bool:
    """Whether it is a contiguous tensor, or a box cut out of one."""
    if array.is_contiguous():
        return True
    inner = 1
    for size, stride in zip(reversed(array.shape), reversed(array.stride()), strict=True):
        if size > 1:
            if stride < inner:
                return False
            inner = stride * size
    return True


def row_major_strides(shape: Dims) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def memory_order(array: torch.Tensor) -> list[int]:
    """Returns the dimensions from the outermost in memory to the innermost."""
    dims = list(range(array.dim()))
    return dims if array.is_contiguous() else sorted(dims, key=array.stride, reverse=True)


def pieces(shape: Dims, limit: int) -> Iterator[tuple[Dims, Dims]]:
    """The offsets and sizes of boxes of at most `limit` elements, in row-major order."""
    if math.prod(shape) <= limit:
        yield (0,) * len(shape), shape
        return
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
    inner = tuple(shape[cut + 1 :])
    step = limit // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:cut])):
        for start in range(0, shape[cut], step):
            sizes = (1,) * cut + (min(step, shape[cut] - start), *inner)
            yield (*outer, start) + (0,) * len(inner), sizes


def narrow(tensor: torch.Tensor, offsets: Dims, sizes: Dims) -> torch.Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        if size != tensor.size(dim):
            tensor = tensor.narrow(dim, offset, size)
    return tensor
