"""Everything that touches a private name of torch, or depends on its version."""

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor

from dcpfast._compat.boxed import Boxed

__all__ = ["AsyncCollectiveTensor", "Boxed", "DTensor", "ShardedTensor"]


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the result of the collective that it stands for."""
    return tensor.wait() if type(tensor) is AsyncCollectiveTensor else tensor


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each change in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [*map(version_of, tensors)]


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike a comparison of addresses, this also works on the meta device."""
    return storage_identity(first) == storage_identity(second)


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_own_operators(tensor: torch.Tensor) -> bool:
    """Whether its class implements torch's operators itself, with `__torch_dispatch__`."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def tensor_reduction(
    storage: object, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> tuple[Any, ...]:
    """Returns what `__reduce__` would for a plain tensor that starts an untyped storage."""
    hooks: dict[int, object] = collections.OrderedDict()
    arguments = storage, 0, tuple(shape), tuple(strides), False, hooks, dtype
    return torch._utils._rebuild_tensor_v3, arguments


def accelerator() -> torch.device | None:
    """Returns this thread's current device, unless this process has left its accelerator alone."""
    # Asking torch for its accelerator would start the driver, which a later fork cannot use.
    for kind in (torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mtia"):
        backend: Any = vars(torch).get(kind)
        if getattr(backend, "is_initialized", bool)():
            return torch.device(kind, backend.current_device())
    return None


def has_context(device: torch.device) -> bool:
    """False for a device on which any call would first make a context, at a cost of its memory."""
    return device.type != "cuda" or bool(torch._C._cuda_hasPrimaryContext(device.index))


def local_tensors(tensor: DTensor | ShardedTensor | Boxed) -> list[torch.Tensor]:
    """In the order in which `with_local_tensors` replaces them."""
    if isinstance(tensor, DTensor):
        return [tensor._local_tensor]
    if isinstance(tensor, Boxed):
        return [*tensor.boxes.values()]
    return [shard.tensor for shard in tensor.local_shards()]


def ranks_sharing(tensor: ShardedTensor) -> int:
    """Returns how many ranks its shards are dealt to."""
    return torch.distributed.get_world_size(tensor._process_group)


def with_local_tensors(
    tensor: DTensor | ShardedTensor | Boxed, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The same distributed tensor over other local tensors, made with no collective."""
    if isinstance(tensor, DTensor):
        return DTensor(replace(tensor._local_tensor), tensor._spec, requires_grad=False)
    if isinstance(tensor, Boxed):
        boxes = {offsets: replace(box) for offsets, box in tensor.boxes.items()}
        return Boxed(tensor.shape, tensor.dtype, boxes)
    metadata = tensor.metadata()
    twin: Any = torch.Tensor._make_wrapper_subclass(
        type(tensor), metadata.size, dtype=metadata.tensor_properties.dtype
    )
    twin.__dict__.update(tensor.__dict__)
    twin._local_shards = [copy.copy(shard) for shard in tensor.local_shards()]
    for shard in twin._local_shards:
        shard.tensor = replace(shard.tensor)
    return twin  # type: ignore[no-any-return]


def is_nvidia(device: torch.device) -> bool:
    """torch calls ROCm's devices "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


def elementwise_kernel(source: str, **scalars: int) -> Any:
    """torch compiles the source's last function when the result is first called."""
    return torch.cuda.jiterator._create_jit_fn(source, **scalars)
