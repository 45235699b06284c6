"""Reads FSDP's private state: where the local shards are, and whether a step is under way."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from dcpfast.errors import NotSupported

FLAT_PARAMETER = "_flat_param"
_HOOK_TABLES = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Member(NamedTuple):
    """One of the parameters that FSDP1 has flattened into a unit."""

    names: list[str]
    """The parameter's names, relative to the unit's module. A tied parameter has several."""
    shape: torch.Size
    order: tuple[int, ...]
    """The parameter's dimensions in memory order, outermost first."""
    elements: range
    """The range of the flattened parameter's elements that this rank holds."""
    position: int
    """The offset of those elements in the unit's shard."""
    original: nn.Parameter | None
    """The parameter that an optimizer is given under `use_orig_params=True`."""


class Unit:
    """A flat parameter of FSDP1."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.parameter: nn.Parameter = handle.flat_param

    def shard(self) -> torch.Tensor:
        """This rank's shard, even while the parameter itself is gathered."""
        return getattr(self.parameter, "_local_shard", self.parameter).data

    def has_unreduced_gradient(self) -> bool:
        """Under `no_sync`, each rank has a gradient for all of the unit."""
        return self.parameter.grad is not None and self.parameter.grad.shape != self.shard().shape

    def members(self) -> list[Member]:
        flat = self._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise NotSupported(
                "FullyShardedDataParallel over tensor parallelism is not supported. Use "
                "fully_shard, or torch's get_state_dict with FastWriter and FastReader"
            )
        aliases = {name: [name] for name in flat._fqns}
        for tie in flat._shared_param_infos:
            primary = _joined(tie.prim_module_name, tie.prim_param_name)
            aliases[primary].append(_joined(tie.module_name, tie.param_name))
        members = []
        for n, (name, place) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
            order = list(range(len(flat._shapes[n])))
            if not flat._contiguities[n]:
                order.sort(key=flat._strides[n].__getitem__, reverse=True)
            start = place.intra_param_start_idx or 0
            members.append(
                Member(
                    aliases[name],
                    flat._shapes[n],
                    tuple(order),
                    range(start, start + (place.numel_in_shard or 0)),
                    place.offset_in_shard or 0,
                    flat._params[n] if flat._params else None,
                )
            )
        return members

    def drop_gathered_copy(self) -> None:
        """Frees the gathered parameter that a forward with no backward leaves behind.

        The next forward would otherwise use that stale copy.
        """
        gathered = getattr(self.parameter, "_full_param_padded", None)
        if gathered is not None and gathered.untyped_storage().nbytes():
            self._handle.reshard(free_unsharded_flat_param=True)
            self._handle.post_reshard()
            self._handle._prefetched = False


def unit_of(module: nn.Module) -> Unit | None:
    handle = module._handle if isinstance(module, FullyShardedDataParallel) else None
    return None if handle is None else Unit(handle)


@contextlib.contextmanager
def without_gathering(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Take FSDP1's own hooks out of `state_dict` and `load_state_dict`. The user's still run."""
    tables = [
        (vars(module), table, vars(module)[table])
        for module in modules
        if isinstance(module, FullyShardedDataParallel)
        for table in _HOOK_TABLES
    ]
    for attributes, table, hooks in tables:
        attributes[table] = {key: hook for key, hook in hooks.items() if not _is_fsdps(hook)}
    try:
        yield
    finally:
        for attributes, table, hooks in tables:
            attributes[table] = hooks


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def is_mid_step(modules: Iterable[nn.Module]) -> bool:
    """Whether a forward or a backward is running, or was cut short by an exception."""
    states: list[Any] = []
    for module in modules:
        if isinstance(module, FullyShardedDataParallel):
            states.append(module.training_state)
            if module._handle is not None:
                states.append(module._handle._training_state)
        # One of several modules that were sharded as a group can stay in its forward for good.
        elif isinstance(module, FSDPModule) and (state := module._get_fsdp_state())._is_root:
            states.append(state._training_state)
    return torch._C._current_graph_task_id() != -1 or any(s.name != "IDLE" for s in states)


def parameter_groups(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns FSDP2's groups of parameters that are gathered and reduced together."""
    states = (vars(m._get_fsdp_state()) for m in modules if isinstance(m, FSDPModule))
    groups = (one.get("_fsdp_param_groups", [one.get("_fsdp_param_group")]) for one in states)
    return [*filter(None, itertools.chain(*groups))]


def has_unreduced_gradients(groups: list[Any]) -> bool:
    """Whether FSDP2 keeps any out of `.grad`, as it does while it accumulates with no sync."""
    params = [*itertools.chain(*(group.fsdp_params for group in groups))]
    gathered = map(getattr, params, itertools.repeat("_unsharded_param"), itertools.repeat(None))
    gradients = itertools.chain(
        (group._partial_reduce_output for group in groups),
        map(operator.attrgetter("unsharded_accumulated_grad"), params),
        map(getattr, gathered, itertools.repeat("grad"), itertools.repeat(None)),
    )
    return any(map(operator.is_not, gradients, itertools.repeat(None)))


def _joined(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name
