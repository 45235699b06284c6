"""The private parts of torch that resuming needs, other than FSDP's."""

import itertools
import operator
from collections.abc import Set
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import _traverse
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

_OPTIMIZER_HOOKS = ("state_dict_pre_hooks", "state_dict_post_hooks")
_STATE_DICT_HOOKS = operator.attrgetter("_state_dict_pre_hooks", "_state_dict_hooks")
_NAMES = operator.attrgetter("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def reflatten(planner: DefaultLoadPlanner, saved: Set[str]) -> None:
    """Settle the planner's flat view of the state, so that making the plan does not replace it.

    The planner leaves out a ShardedTensor of which this rank has no shard, and starts again in the
    manner of torch 2.3 if it then finds a saved key that it has left out.
    """
    flat, paths, state = planner.state_dict, planner.mappings, planner.original_state_dict
    if not saved <= flat.keys():
        for key, path, value in _leaves(_traverse.traverse_state_dict, state):
            if key not in flat:
                flat[key], paths[key] = value, path
    if not flat.keys() <= saved:
        old = _leaves(_traverse.traverse_state_dict_v_2_3, state)
        if any(key in saved and key not in flat for key, _, _ in old):
            planner.state_dict = {key: value for key, _, value in old}
            planner.mappings = {key: path for key, path, _ in old}


def _leaves(traverse: Any, state: Any) -> list[tuple[str, tuple[Any, ...], Any]]:
    found = []
    traverse(state, lambda path, value: found.append((".".join(map(str, path)), path, value)))
    return found


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one call. It broadcasts and casts, as `copy_` does."""
    with torch._C._InferenceMode(True):
        torch._foreach_copy_(targets, sources)


def stored_arrays(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the indices and values of a tensor that is not strided, as it keeps them."""
    if tensor.is_nested:
        return [*tensor.unbind()]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.to_dense()]


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Joins the row-major elements of tensors of one dtype, in one call. One alone is viewed."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The live table: `named_buffers` is too slow to call at every step.

    A scripted module's has `items`, but cannot be iterated over.
    """
    return module._buffers


def unsaved_buffer_names(module: nn.Module) -> Set[str]:
    return vars(module).get("_non_persistent_buffers_set", frozenset())  # type: ignore[no-any-return]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Returns what makes up its state dict, but for the buffers."""
    return module._parameters, module._modules, *_STATE_DICT_HOOKS(module)


def scaler_parts(entry: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """For a GradScaler that is in use, returns its state dict and the tensors of two of its values.

    Those values are not current in the dict: `state_dict` would make the host wait for them.
    """
    is_stock = getattr(type(entry), "state_dict", None) is torch.amp.GradScaler.state_dict
    if not is_stock or not entry.is_enabled() or entry._scale is None:
        return None
    unused = object.__new__(type(entry))
    vars(unused).update(vars(entry), _scale=None, _growth_tracker=None)
    return unused.state_dict(), {"scale": entry._scale, "_growth_tracker": entry._growth_tracker}


def naming_of(modules: list[nn.Module]) -> list[Any] | None:
    """Returns all that decides the keys of their state dict, if only torch's own code makes it."""
    kinds, tables = set(map(type, modules)), [*map(vars, modules)]
    if any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds):
        # Its tables are not dicts.
        return None
    for name in ("state_dict", "_save_to_state_dict"):
        if any(not _is_torchs(getattr(kind, name)) for kind in kinds):
            return None
        if any(map(operator.contains, tables, itertools.repeat(name))):
            return None
    hooks = filter(None, itertools.chain.from_iterable(map(_STATE_DICT_HOOKS, modules)))
    if not all(_is_torchs(hook) for table in hooks for hook in table.values()):
        return None
    return [*itertools.chain.from_iterable(itertools.chain.from_iterable(map(_NAMES, modules)))]


def _is_torchs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("torch.nn.", "torch.distributed."))


def has_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(hooks for name, hooks in vars(optimizer).items() if name.endswith(_OPTIMIZER_HOOKS))


def takes_load_hooks(optimizer: object) -> bool:
    """False for a subclass that has not called `Optimizer.__init__`."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def has_torchs_state_dict(optimizer: Any) -> bool:
    """Whether its state dict is its `state` and its groups, as they are."""
    method = getattr(getattr(optimizer, "state_dict", None), "__func__", None)
    return method is torch.optim.Optimizer.state_dict and not has_state_dict_hooks(optimizer)
