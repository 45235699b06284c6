"""A reader that warns of saved tensors which no rank reads."""

import functools
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from dcpfast import _names
from dcpfast._compat.dcp import dcp_caller
from dcpfast.errors import ResumeWarning
from dcpfast.plugin.read_items import columns_of
from dcpfast.plugin.reader import FastReader

Paths = Mapping[str, tuple[Any, ...]]
"""Where each saved tensor was in the nested state, by key. It is empty if that was not recorded."""

_NOTE = "dcpfast_unread"


class ReportingReader(FastReader):
    """A pipeline stage reads only its own layers, so the coordinator compares all ranks' plans."""

    # The patch gives an object this class without calling `__init__`.
    _subject: tuple[Metadata, Any] | None = None
    _unread: Collection[str] = ()

    def expected(self, left: list[str], paths: Paths) -> Iterable[str]:
        """Those of `left` that this load was meant to restore.

        Frameworks load a model and its optimizer in separate calls, and may want only one. So a
        tensor counts if another is read from the dict that it was saved in.
        """
        loaded = {paths[key][:-1] for key in paths.keys() - left if paths[key]}
        return (key for key in left if paths[key] and paths[key][:-1] in loaded)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        caller = self._caller or dcp_caller()
        self._subject, self._unread = None, ()
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        # Ranks outside the load's group may read the rest.
        if caller and caller.world_size == (dist.get_world_size() if dist.is_initialized() else 1):
            self._subject = metadata, caller.planner

    def _signed(self, plan: LoadPlan) -> LoadPlan:
        plan = super()._signed(plan)
        if self._subject is None:
            return plan
        metadata, planner = self._subject
        saved, recorded = metadata.state_dict_metadata, metadata.planner_data
        # An empty shard has no item, and a planner may read a key under another name.
        taken = set(columns_of(plan.items)[0].stored_keys)
        taken.update(getattr(planner, "state_dict", None) or (), self._reported_by_repairs())
        tensors = [key for key, entry in saved.items() if isinstance(entry, TensorStorageMetadata)]
        left, expected = [key for key in tensors if key not in taken], set[str]()
        if left:
            recorded = recorded if isinstance(recorded, Mapping) else {}
            paths = {k: at if isinstance(at := recorded.get(k), tuple) else () for k in tensors}
            expected.update(self.expected(left, paths))
        vars(plan)[_NOTE] = (_bits(saved, set(left)), _bits(saved, expected)) if left else (0, 0)
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        notes = [vars(plan).get(_NOTE, (0, 0)) for plan in plans]
        plans = super().prepare_global_plan(plans)
        lefts, expected = zip(*notes, strict=True)
        unread = functools.reduce(operator.and_, lefts) & functools.reduce(operator.or_, expected)
        if unread and self._subject is not None:
            keys = sorted(self._subject[0].state_dict_metadata)
            self._unread = [key for n, key in enumerate(keys) if unread >> n & 1]
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        unread, self._subject, self._unread = self._unread, None, ()
        done = super().read_data(plan, planner)
        if unread:
            warnings.warn(
                f"{self.path}: saved tensors were left unread ({_names.listed(unread, 3)}), "
                "because no rank has a place for them. The model or the optimizer is not the one "
                "that was saved",
                ResumeWarning,
                stacklevel=1,
            )
        return done

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_subject": None}


def _bits(saved: Iterable[str], chosen: set[str]) -> int:
    """A bit for each key, so that a large job's plans stay small."""
    return int("".join("01"[key in chosen] for key in sorted(saved, reverse=True)), 2)
