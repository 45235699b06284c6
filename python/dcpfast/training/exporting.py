"""`dcpfast.export`."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from dcpfast import _names, _native
from dcpfast._compat import peft
from dcpfast._io import conversion
from dcpfast._io.options import PathLike, StorageOptions, native_context
from dcpfast._io.team import Team
from dcpfast._published.base import shapes_in
from dcpfast._published.conversions import Shapes
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.training.export.source import LiveSource
from dcpfast.training.state.model.mapping import Model, check_between_steps

__all__ = ["export"]


def export(
    path: PathLike,
    model: nn.Module | Sequence[nn.Module],
    like: PathLike | None = None,
    dtype: torch.dtype | str | None = None,
    merge_adapters: bool = False,
    *,
    overwrite: bool = False,
    process_group: dist.ProcessGroup | None = None,
    storage_options: StorageOptions = None,
) -> conversion.Report:
    """Write a folder for `from_pretrained` from a live model. Every rank calls it, between steps.

    Each rank writes files of its own, and gets from the others only the parts that go there. The
    folder is whole or absent. The result is a report, as that of `convert`.

    Replicas of a parameter must be equal, while a buffer is taken from the lowest rank. An adapter
    and a whole model cannot share a folder. A module that is not of transformers or peft gives its
    state dict under its own names, with no config.

    Args:
        path: A local or mounted directory, or an s3://, gs:// or az:// URL.
        model: A module under any of torch's wrappers, or a list of this rank's pipeline stages. A
            peft model gives its active adapter.
        like: A Hugging Face folder whose keys, dtypes, config and tokenizer the result gets. By
            default it gets what `save_pretrained` writes.
        dtype: What floating weights are cast to, except those that transformers keeps in float32.
        merge_adapters: Write a peft model as a whole model, with its adapters merged. The live
            model is not changed.
        overwrite: Replace the weights that are at `path`.
        process_group: The ranks that hold the model. By default, all.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Raises:
        CheckpointError: On every rank.
    """
    check_between_steps(model, "dcpfast.export")
    team = _Team(process_group)

    def prepare() -> tuple[Model, _native.Location, _native.Location | None, Shapes]:
        base = None if like is None else conversion.located(like, storage_options)
        shapes = shapes_in(_native.Source.of_base(base, native_context(None))) if base else {}
        mapped = Model(model)
        is_adapter = not merge_adapters and peft.active_adapters(mapped.modules[""][0])
        if (quantizers := sorted(mapped.quantizer_names())) and not is_adapter:
            raise NotSupported(
                f"the model is quantized by bitsandbytes ({quantizers[0]!r}). Export its adapter, "
                "or use its save_pretrained"
            )
        return mapped, conversion.located(path, storage_options), base, shapes

    mapped, destination, base, shapes = team.run_on_each(prepare)
    source = LiveSource(mapped.parts(), mapped.buffers, bool(merge_adapters), shapes, team.ranks)
    team.source = source
    rewrite = team.run_on_each(
        lambda: conversion.rewrite(
            dtype=conversion.text(dtype),
            like=base,
            published=source.record.encode(),
            overwrite=bool(overwrite),
        )
    )
    context = native_context(None)
    report = _native.export(source.rows, source.read, destination, context, rewrite, team)
    extras = [name for name, extra in mapped.extras.items() if extra is not None]
    if extras and not source.record.is_adapter:
        warnings.warn(f"the extra state {_names.listed(extras, 3)} was left out", stacklevel=2)
    return conversion.warned(report, is_silent=team.rank > 0)


class _Team(Team):
    """A rank that has written its share serves the others before it waits for them."""

    source: LiveSource

    def gather(self, own: bytes | Exception) -> list[bytes]:
        has_failed = isinstance(own, Exception)
        failure = self.source.exchange.serve(str(own) if has_failed else None)
        return super().gather(own if has_failed or failure is None else CheckpointError(failure))
