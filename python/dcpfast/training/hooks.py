"""Has torch report every optimizer's step, from the moment that dcpfast is imported.

Only that tells a gradient that an update has used from one that is still being accumulated, and a
program's first save comes after its first update. This module imports nothing until torch is
about to make an optimizer. That can be half way through an import of `torch.distributed`, which
`_compat` needs whole, so the private names are here.
"""

import functools
import importlib
import inspect
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COMPILER = "torch._dynamo"
"""Every optimizer's constructor imports it."""

listeners: list[Any] = []
"""Weak references to the Checkpointers' `Updates`."""
later_than: set[type] = {object}
"""The classes of the optimizers that may have stepped before there were hooks."""
in_graphs: set[type] = set()
"""The classes of those that step within a compiled graph, where no hook runs."""


def install() -> None:
    if _COMPILER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != _COMPILER or (spec := PathFinder.find_spec(name, *arguments)) is None:
            return None
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            sys.meta_path.remove(self)
            _register()

        loader.exec_module = exec_module
        return spec


def _register() -> None:
    import torch
    from torch._dynamo.eval_frame import skip_code
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    begin, finish = map(torch.compiler.disable, (_begin, _finish))
    has_broken_the_graph = torch.compiler.assume_constant_result(_note_trace)

    def before_step(optimizer: Any, *_: Any) -> None:
        if listeners:
            begin(optimizer)

    def after_step(optimizer: Any, *_: Any) -> None:
        is_traced = torch.compiler.is_dynamo_compiling()
        if listeners or not is_traced or has_broken_the_graph(type(optimizer)):
            finish(optimizer)

    # A hook can be part of its caller's graph, but is never compiled for itself.
    skip_code(before_step.__code__)
    skip_code(after_step.__code__)
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    later_than.clear()
    later_than.update(filter(reports_steps, _subclasses(torch.optim.Optimizer)))


def _note_trace(kind: Any) -> bool:
    """Returns whether the step ends the compiler's graph, as most of torch's do by a decorator.

    A hook that runs would end it too, and only a Checkpointer may change how training is compiled.
    """
    from torch.optim import Adafactor
    from torch.optim.optimizer import _use_grad_for_differentiable

    decorated = _use_grad_for_differentiable(kind.step).__code__
    # It ends the graph by reading its step count on the host.
    adafactors = inspect.unwrap(Adafactor.step)

    def is_breaking(step: Any) -> bool:
        return getattr(step, "__code__", None) is decorated or step is adafactors

    if not (breaks := is_breaking(inspect.unwrap(kind.step, stop=is_breaking))):
        in_graphs.add(kind)
    return breaks


def reports_steps(kind: Any) -> bool:
    """Torch adds its hooks to a class when `Optimizer.__init__` first runs for it."""
    return hasattr(getattr(kind, "step", None), "hooked")


def _subclasses(kind: Any) -> list[type]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def _begin(optimizer: Any) -> None:
    for updates in _listening():
        updates.note_begin(optimizer)


def _finish(optimizer: Any) -> None:
    used = _usage().note_step(optimizer)
    for updates in _listening():
        updates.note_finish(optimizer, used)


def _listening() -> list[Any]:
    return [*filter(None, (reference() for reference in listeners.copy()))]


@functools.cache
def _usage() -> Any:
    return importlib.import_module("dcpfast.training.state.usage")
