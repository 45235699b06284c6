"""Restores what accelerate, and so the transformers Trainer, would silently lose in a resume.

Under FSDP1 it asks the live optimizer what to load, and a fresh optimizer has no state. It hands a
peft adapter to a load that is not strict, and ignores the result. The Trainer skips files that
are missing.
"""

import collections
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan
from torch.distributed.device_mesh import DeviceMesh
from torch.futures import Future

from dcpfast import _names
from dcpfast._compat import accelerator, fsdp
from dcpfast._compat import patching as points
from dcpfast._compat.dcp import dcp_caller
from dcpfast._compat.interpreter import calls_of
from dcpfast._io.options import locate
from dcpfast._io.ranks import rank_and_size
from dcpfast.errors import CheckpointError, IncompleteCheckpoint, NotSupported
from dcpfast.integrations._routed import RoutedReader, RoutedWriter

_MODULE, _FUNCTION = "accelerate.utils.fsdp_utils", "load_fsdp_optimizer"
_LOAD_MODEL = "load_fsdp_model"
_RESUME = "transformers.trainer", "_load_from_checkpoint"
_CLOSING_FILES = {
    ("transformers.trainer", "_save_checkpoint"): "trainer_state.json",
    ("accelerate.accelerator", "save_state"): "random_states_0.pkl",
}
"""For each function that saves a step in parts, the file that shows the step to be finished."""
_PEFT_PREFIX = "base_model.model."


def check() -> None:
    if "accelerate" in sys.modules:
        points.patch_point(_MODULE, _FUNCTION, "fsdp_plugin")
        points.patch_point(_MODULE, _LOAD_MODEL, "model", "adapter_only")


def writer_for(caller: FrameType) -> tuple[type[RoutedWriter], dict[str, Any]] | None:
    return (StepWriter, {}) if caller.f_globals.get("__name__") == _MODULE else None


class StepWriter(RoutedWriter):
    """Marks a step as unfinished before it is saved again, as one that was passed over is.

    Otherwise a kill could leave a finished step with new weights and an old optimizer.
    """

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        for function, name in _CLOSING_FILES.items():
            if any(calls_of(*function)):
                locate(Path(self.path).parent).delete([name])
        return super().prepare_local_plan(plan)


def reader_for(caller: FrameType) -> type[RoutedReader] | None:
    if not caller.f_globals.get("__name__", "").startswith("accelerate."):
        return None
    # accelerate may have been imported after the patch.
    check()
    if caller.f_code.co_name == _LOAD_MODEL:
        given, is_peft = caller.f_locals, points.patch_point(_MODULE, "is_peft_model")
        return AdapterReader if given["adapter_only"] and is_peft(given["model"]) else ModelReader
    if caller.f_code.co_name != _FUNCTION:
        return None
    version = getattr(caller.f_locals["fsdp_plugin"], "fsdp_version", 1)
    return Fsdp1OptimizerReader if version == 1 else None


class ModelReader(RoutedReader):
    """Refuses the Trainer a resume from a step that lacks a file which it would silently skip."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if any(calls_of(*_RESUME)):
            step, rank = os.path.dirname(self.path), rank_and_size(None)[0]
            present = self._location.with_path(step).names()
            needed = ["optimizer_0", "scheduler.pt"]
            # Each rank that saved writes its generators last, and no other waits for that.
            if self._has_saved(rank) and "rng_state.pth" not in present:
                needed.append(f"rng_state_{rank}.pth")
            if lacking := [name for name in needed if name not in present]:
                raise IncompleteCheckpoint(
                    f"{step}: it has no {_names.listed(lacking)}, so the run would not go on as "
                    "it was saved. Move it away, and resume from an older step",
                    step,
                )
        return super().prepare_local_plan(plan)

    def _has_saved(self, rank: int) -> bool:
        """Stock records no world size, but each of its ranks makes a file, if an empty one."""
        if (size := self._plan_reader().load.checkpoint.saved_world_size) is not None:
            return rank < size
        return any(name.startswith(f"__{rank}_") for name in self._location.names())


class AdapterReader(ModelReader):
    """Checks that what it has read arrives in the model, and that it is all that is trained."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        done = super().read_data(plan, planner)
        if (loading := next(calls_of(_MODULE, _LOAD_MODEL), None)) is None:
            raise points.gone(f"{_LOAD_MODEL} does not read on its own thread")
        model, path = loading.f_locals["model"], str(self.path)

        def load_once(state: Any, *args: Any, **kwargs: Any) -> Any:
            del vars(model)["load_state_dict"]
            # If another rank's read failed, this is a later call that is not accelerate's.
            if next(calls_of(_MODULE, _LOAD_MODEL), None) is not loading:
                return model.load_state_dict(state, *args, **kwargs)
            return _load_adapter(model, path, state, *args, **kwargs)

        vars(model)["load_state_dict"] = load_once
        return done


def _load_adapter(model: nn.Module, path: str, state: Any, *args: Any, **kwargs: Any) -> Any:
    # peft gathers FSDP2's tensors, and shards again only those with no wrapper in their names.
    params = {_names.bare(name): param for name, param in model.named_parameters()}
    state = {key: _placed(value, params.get(_names.bare(key))) for key, value in state.items()}
    result = model.load_state_dict(state, *args, **kwargs)
    # peft drops its prefix unless a parameter's name starts with it, which FSDP1's wrapper hides.
    missing = set(result.missing_keys)
    if shortened := {key for key in result.unexpected_keys if _PEFT_PREFIX + key in missing}:
        state = {_PEFT_PREFIX * (key in shortened) + key: value for key, value in state.items()}
        result = model.load_state_dict(state, *args, **kwargs)
    if result.unexpected_keys:
        raise CheckpointError(
            f"{path}: {_names.listed(result.unexpected_keys, 3)} was read, but peft found no "
            "place for it in the sharded model",
            path,
        )
    missing = {*map(_names.bare, result.missing_keys)}
    if unsaved := [min(names) for names in _trained(model) if names <= missing]:
        raise CheckpointError(
            f"{path}: {_names.listed(unsaved, 3)} is trained, but accelerate saves only the active "
            "adapter. Name its module in the adapter's modules_to_save, and train again",
            path,
        )
    return result


def _placed(value: Any, param: Any) -> Any:
    if isinstance(param, dtensor.DTensor) and type(value) is torch.Tensor:
        return dtensor.distribute_tensor(value, param.device_mesh, param.placements)
    return value


def _trained(model: nn.Module) -> list[set[str]]:
    """The names of each parameter that is trained. A tied one has several."""
    names = collections.defaultdict[object, set[str]](set)
    for name, param in model.named_parameters(remove_duplicate=False):
        if param.requires_grad and not name.endswith(fsdp.FLAT_PARAMETER):
            names[id(param)].add(_names.bare(name))
    for prefix, module in model.named_modules():
        if (unit := fsdp.unit_of(module)) and unit.parameter.requires_grad:
            for n, member in enumerate(unit.members()):
                if member.original is None:
                    whole = (f"{prefix}.{name}".lstrip(".") for name in member.names)
                    names[prefix, n].update(map(_names.bare, whole))
    return list(names.values())


class Fsdp1OptimizerReader(RoutedReader):
    """Loads the optimizer state that the checkpoint has, whatever the live optimizer holds."""

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        caller = self._caller or dcp_caller()
        planner: Any = caller and caller.planner
        wanted = getattr(planner, "original_state_dict", {})
        if "state" not in wanted.get("optimizer", ()):
            raise points.gone(f"{_FUNCTION} loads no optimizer.state through a default planner")
        wanted["optimizer"]["state"] = self._room_for_state(metadata)
        planner.set_up_planner(wanted, metadata, is_coordinator)
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)

    def _room_for_state(self, metadata: Metadata) -> dict[str, dict[str, Any]]:
        device = accelerator() or torch.device("cpu")
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        state: dict[str, dict[str, Any]] = {}
        for key, entry in metadata.state_dict_metadata.items():
            if not key.startswith("optimizer.state."):
                continue
            match (metadata.planner_data or {}).get(key):
                case ("optimizer", "state", name, field):
                    state.setdefault(name, {})[field] = _room_for(entry, mesh)
                case _:
                    problem = f"{self.path}: key {key!r} is not a field of one parameter's state"
                    raise NotSupported(problem, str(self.path), key)
        # FSDP gathers the fields in this order, which must be the same on every rank.
        return {name: dict(sorted(fields.items())) for name, fields in state.items()}


def _room_for(entry: object, mesh: DeviceMesh) -> torch.Tensor | None:
    if not isinstance(entry, TensorStorageMetadata):
        return None
    dtype = entry.properties.dtype
    # A tensor that was saved in one chunk is a scalar, is small, or belongs to a parameter that
    # FSDP does not manage.
    if len(entry.chunks) == 1:
        return torch.empty(entry.size, dtype=dtype, device="cpu")
    # FSDP gathers each tensor in turn and cuts its own share, so any sharding will do.
    return dtensor.empty(entry.size, dtype=dtype, device_mesh=mesh, placements=[dtensor.Shard(0)])
