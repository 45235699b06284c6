"""What can be known of a planner whose methods are torch's own, and the work that this spares."""

import functools
from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import ReadItem, SavePlan

from dcpfast import _compat
from dcpfast._compat import megatron
from dcpfast._compat.dcp import flattens_as_torch_2_3, state_being_loaded
from dcpfast._io.garbage import collector_paused
from dcpfast._tensors.kinds import PLAIN_TYPES, are_arrays, is_wrapper
from dcpfast._tensors.layouts import check_layout, is_interleaved
from dcpfast._tensors.shards import as_boxed
from dcpfast.errors import NotSupported

_DICTS = frozenset({dict, OrderedDict})
_TENSORS = frozenset({*PLAIN_TYPES, _compat.DTensor})
_HOLDERS = _TENSORS | {_compat.ShardedTensor, _compat.Boxed}
_SET_UPS = DefaultLoadPlanner.set_up_planner, DefaultSavePlanner.set_up_planner
_SAVE_HOOKS = ("resolve_data", "lookup_object", "transform_object")
_LOAD_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def inherits(planner: object, base: type, method: str) -> bool:
    """A wrapper that forwards the method to another planner does not inherit it."""
    bound: Any = getattr(planner, method, None)
    return getattr(bound, "__func__", None) is getattr(base, method) and bound.__self__ is planner


def is_standard(planner: object, *methods: str) -> bool:
    """Whether each of these methods is torch's or ours."""
    modules = (getattr(getattr(planner, method), "__module__", "") for method in methods)
    return all(module.startswith(("torch.", "dcpfast.")) for module in modules)


def box_interleaved(planner: Any) -> dict[str, _compat.DTensor]:
    """Has the planner see each interleaved DTensor as its boxes, and returns those DTensors.

    DCP would take such a shard for one box, and so put its rows in the wrong places.
    """
    state = getattr(planner, "state_dict", None)
    found = {
        key: value
        for key, value in (state.items() if isinstance(state, dict) else ())
        if type(value) is _compat.DTensor and is_interleaved(value)
    }
    if found:
        if "state_dict" not in vars(planner):
            raise NotSupported(
                f"key {(key := next(iter(found)))!r} is interleaved, which a planner that only "
                "forwards to another would get wrong. Pass the inner planner, or a subclass of it",
                key=key,
            )
        # The dict may be the caller's own.
        boxed = {key: as_boxed(key, value) for key, value in found.items()}
        planner.state_dict = planner.state_dict | boxed
    return found


def pause_collector_for_plan(planner: object) -> None:
    """The default planner's items would set off a full collection. DCP asks for them next."""
    if type(planner) is DefaultSavePlanner:
        vars(planner).setdefault("create_local_plan", functools.partial(_plan_once, planner))


@collector_paused()
def _plan_once(planner: DefaultSavePlanner) -> SavePlan:
    vars(planner).pop("create_local_plan", None)
    return planner.create_local_plan()


def hasten_set_up(planner: Any) -> None:
    """Keeps the tensors from the default planner's `set_up_planner`, which DCP calls next.

    Older versions leave what they flatten in reference cycles. A snapshot's memory could then be
    used again only after a full collection.
    """
    if inherits(planner, DefaultSavePlanner, "set_up_planner"):
        planner.set_up_planner = functools.partial(_set_up_once, planner)


@collector_paused()
def _set_up_once(
    planner: DefaultSavePlanner,
    state_dict: dict[str, Any],
    storage_meta: StorageMeta | None = None,
    is_coordinator: bool = False,
) -> None:
    vars(planner).pop("set_up_planner", None)
    set_up_quickly(planner, state_dict, planner.set_up_planner, storage_meta, is_coordinator)


def lent_tensors(planner: Any) -> dict[str, torch.Tensor]:
    """Returns the state's tensors whose own memory the planner is known to hand out, by key.

    For any other key it may hand out a temporary, or one buffer again and again. A DTensor that
    DCP cannot describe is refused, whether it is lent or not.
    """
    state = getattr(planner, "state_dict", None)
    if not isinstance(state, dict):
        return {}
    for key, value in state.items():
        if type(value) not in PLAIN_TYPES and isinstance(value, _compat.DTensor):
            check_layout(key, value)
    saving = isinstance(planner, DefaultSavePlanner)
    base, hooks = (DefaultSavePlanner, _SAVE_HOOKS) if saving else (DefaultLoadPlanner, _LOAD_HOOKS)
    if not all(inherits(planner, base, hook) for hook in hooks):
        return {}
    return {key: one for key, one in state.items() if type(one) in _HOLDERS or is_wrapper(one)}


def resolved_early(
    planner: Any, keys: Iterable[tuple[int, str]], resolve: Callable[[int], Any]
) -> dict[int, torch.Tensor]:
    """Asks Megatron's planner for its plain tensors at once. Each has a number, as its key does.

    Its hooks are still called, and an answer counts only if it is the state's own memory.
    """
    hooks = _SAVE_HOOKS if isinstance(planner, DefaultSavePlanner) else _LOAD_HOOKS
    if not megatron.has_its_hooks(planner, hooks):
        return {}
    storages = {
        key: {*map(_compat.storage_identity, shards)}
        for key, holder in planner.state_dict.items()
        if (shards := megatron.shards_of(holder)) and are_arrays(shards)
    }
    answers = ((n, storages[key], resolve(n)) for n, key in keys if key in storages)
    return {
        n: one
        for n, own, one in answers
        if are_arrays([one]) and _compat.storage_identity(one) in own
    }


def asked_for_as_tensors(planner: object, items: list[ReadItem]) -> set[str]:
    """Returns the keys of those items for which the caller has a tensor.

    A planner may have names of its own, so an item is also looked up by its stored name. One that
    is found by neither counts if the caller has nothing but tensors.
    """
    state = getattr(planner, "state_dict", None)
    state = state if isinstance(state, Mapping) else {}
    given = {} if all(item.dest_index.fqn in state for item in items) else state_being_loaded()
    has_only_tensors = bool(given) and all(map(_is_tensor, given.values()))
    known = ChainMap(dict(state), given)

    def is_tensor(item: ReadItem) -> bool:
        names = item.dest_index.fqn, item.storage_index.fqn
        return next((_is_tensor(known[name]) for name in names if name in known), has_only_tensors)

    return {item.dest_index.fqn for item in items if is_tensor(item)}


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) or hasattr(leaf, "__create_chunk_list__")


def hand_back_value(planner: object, key: str) -> None:
    """Copies a loaded value into the caller's state dict.

    With `flatten_state_dict=False`, a default planner puts the value only into its own copy.
    """
    if isinstance(planner, DefaultLoadPlanner) and not planner.flatten_state_dict:
        given = getattr(planner, "original_state_dict", ())
        if is_standard(planner, "load_bytes") and key in given:
            planner.original_state_dict[key] = planner.state_dict[key]


def set_up_quickly(planner: Any, state: Any, set_up: Any, *arguments: Any) -> None:
    """Does what `set_up(state, *arguments)` would.

    torch takes long over each leaf, and only names a tensor that lies in dicts and has memory. So
    it is shown the other leaves alone.
    """
    can_be_spared = getattr(set_up, "__func__", None) in _SET_UPS and not flattens_as_torch_2_3()
    leaves = _Leaves()
    if can_be_spared and planner.flatten_state_dict and type(state) in _DICTS:
        leaves.add(state, (), "")
        if len(leaves.flat) == leaves.count:
            set_up(others := {name: leaves.flat[name] for name in leaves.others}, *arguments)
            if leaves.merge(others, planner.state_dict, planner.mappings):
                planner.state_dict, planner.mappings = leaves.flat, leaves.paths
                if isinstance(planner, DefaultLoadPlanner):
                    planner.original_state_dict = state
                return
    set_up(state, *arguments)


class _Leaves:
    """What nested dicts hold, by the flat keys. If keys collide, it has fewer than its `count`."""

    def __init__(self) -> None:
        self.flat: dict[str, Any] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        self.others: dict[str, tuple[dict[Any, Any], Any]] = {}
        """The holder and the key there of each leaf that torch must see."""
        self.count = 0

    def add(self, holder: dict[Any, Any], path: tuple[str, ...], prefix: str) -> None:
        for key, value in holder.items():
            name, own = prefix + str(key), (*path, str(key))
            if type(value) in _DICTS:
                self.add(value, own, name + ".")
                continue
            self.flat[name], self.paths[name] = value, own
            self.count += 1
            if type(value) not in _TENSORS or value.is_meta:
                self.others[name] = holder, key

    def merge(self, others: dict[str, Any], flat: dict[str, Any], paths: dict[str, Any]) -> bool:
        """Takes what torch has made of the others. Returns False if keys collide."""
        if not others:
            return True
        for name, (holder, key) in self.others.items():
            # A load gives memory to a tensor on the meta device.
            if others[name] is not self.flat[name]:
                holder[key] = others[name]
        inner = defaultdict(list)
        for key, path in paths.items():
            inner[path[0]].append(key)
        merged = [key for name in self.flat for key in (inner[name] if name in others else [name])]
        flat = {k: v for k, v in self.flat.items() if k not in others} | flat
        paths = self.paths | {key: self.paths[at[0]] + at[1:] for key, at in paths.items()}
        self.flat = {key: flat[key] for key in merged if key in flat}
        self.paths = {key: paths[key] for key in merged}
        return len(self.paths) == len(merged)
