"""Matches a model with the saved one, and loads it."""

import collections
import contextlib
from typing import Any

import torch

from dcpfast import _names
from dcpfast._tensors import kinds
from dcpfast._tensors.casts import LossyCasts
from dcpfast._tensors.deferred import resolved
from dcpfast._tensors.shards import ShardFinder
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.training.load.allocation import new_tensor
from dcpfast.training.load.buffers import are_untouched, looks_unfilled, warn_of_unfilled
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.hooks import Answer, Hooks, has_hooks, with_other_versions
from dcpfast.training.load.published import blanks
from dcpfast.training.load.published.conventions import Conventions
from dcpfast.training.load.skipped import SkippedWeights
from dcpfast.training.state import schema, trees
from dcpfast.training.state.description import Description, originals_of_masters
from dcpfast.training.state.digests import digest_of
from dcpfast.training.state.model.mapping import EXTRA_STATE, Model

_LIGHTNING = "state_dict"
_LIGHTNING_OWN = (
    "pytorch-lightning_version",
    "epoch",
    "global_step",
    "loops",
    "callbacks",
    "optimizer_states",
    "lr_schedulers",
    "hparams_name",
    "hyper_parameters",
)


class ModelLoad:
    """Attributes:

    keys: The key that each of the model's names is loaded from.
    spelled: The saved name of each of the model's names.
    skipped: The frozen weights that the save left out.
    spare: The saved keys that this rank has no use for.
    converted: For each weight that transformers would compute, the saved keys that it takes.
    """

    def __init__(
        self, context: LoadContext, model: Model, prefix: str, others: list[str], blank: set[int]
    ) -> None:
        """`blank` has the ids of the tensors that have only just been given memory."""
        self._context, self._model, self._blank = context, model, blank
        self._tensors = model.tensors()
        self._extras: dict[str, Any] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._untied: dict[str, str] = {}
        self._twins: list[tuple[str, str]] = []
        self._hooks, self._displaced = Answer(), set[str]()
        self.keys: dict[str, str] = {}
        self.prefix = self._find_prefix(prefix)
        # It has the names of the whole model, and not those below another prefix.
        self._description = context.description if self.prefix == schema.MODEL else Description()
        saved = self._saved_names(others)
        wanted = dict.fromkeys([*self._tensors, *model.extras, *model.unset_buffers])
        self._conventions = conventions = Conventions.of(model, wanted, context.saved, saved)
        context.report.renamed = _names.renames(wanted, saved) | conventions.spellings
        self.spelled = {name: context.report.renamed.get(name, name) for name in wanted}
        self.converted = {
            self._key(n): [*map(self._key, it)] for n, it in conventions.converted.items()
        }
        taken = self._ask_hooks(saved) | {
            it for keys in conventions.converted.values() for it in keys
        }
        by_key = {self._key(name): tensor for name, tensor in self._tensors.items()}
        self.skipped = SkippedWeights.of(context, by_key)
        self._checked = {id(by_key[key]) for key in self.skipped.partials}
        self._plan_tensors()
        self._plan_extras()
        self._plan_unset_buffers()
        taken |= {*self.spelled.values(), *self._untied.values()}
        self.spare = self._spare(saved.keys() - taken, prefix, others)
        context.report.weights = len(self.keys) + len(self._hooks.computed)
        self._plan_masters()
        self._warn_of_changes()

    def _key(self, name: str) -> str:
        return schema.joined(self.prefix, name)

    def shapes(self) -> dict[str, torch.Size]:
        return {self._key(name): tensor.shape for name, tensor in self._tensors.items()}

    def _find_prefix(self, given: str) -> str:
        """A checkpoint of a model's state dict alone has none, and Lightning has its own."""
        saved = self._context.saved
        if given != schema.MODEL or all(
            f"{given}.{name}" in saved.entries for name in self._tensors
        ):
            return given
        bare = {_names.bare(key) for key in saved.entries}
        names = [_names.bare(name) for name in self._tensors]
        counts = {
            it: sum(schema.joined(it, n) in bare for n in names) for it in (given, "", _LIGHTNING)
        }
        if saved.format == "dcp" and counts[given]:
            return given
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
        if saved.format != "dcp":
            return next((it for it in (given, _LIGHTNING) if saved.has_dict(it)), "")
        # Load hooks may rename every key.
        return "" if not saved.under(given) and has_hooks(self._model) else given

    def _spare(self, names: set[str], given_prefix: str, others: list[str]) -> list[str]:
        saved, conventions = self._context.saved, self._conventions
        if ignored := sorted(names & conventions.ignored):
            self._context.report.notes.append(
                f"the model's class ignores {_names.listed(ignored, 3)}, so they were not loaded"
            )
        spare = [self._key(name) for name in names - conventions.ignored]
        if (
            saved.is_published
            and self.prefix == given_prefix == schema.MODEL
            and not saved.under(schema.OWN)
            and not saved.has_dict(self.prefix)
        ):
            # All of such a file is the model, even if most of its names start with `model.`.
            inside = {key for it in (self.prefix, *others) for key in saved.leaves(it)}
            spare += (key for key, it in saved.entries.items() if it and key not in inside)
        return spare

    def _saved_names(self, others: list[str]) -> dict[str, None]:
        """Extra state is one name, however many keys it has."""
        saved, start = self._context.saved, len(self._key(""))
        if _LIGHTNING_OWN[0] in saved.entries:
            others = [*others, *_LIGHTNING_OWN]
        outside = {key for other in others if not self.prefix for key in saved.leaves(other)}
        inside_extras = {
            key: name for name in self._model.extras for key in saved.under(self._key(name))
        }
        names = []
        for key in saved.under(self.prefix):
            if key not in outside:
                head, extra, _ = key[start:].partition(f"{EXTRA_STATE}.")
                names.append(inside_extras.get(key) or head + extra[:-1])
        return dict.fromkeys(names)

    def _ask_hooks(self, saved: dict[str, None]) -> set[str]:
        """Lets the model's load hooks mend what does not fit. Returns the names that they take."""
        if not has_hooks(self._model):
            return set()
        context, checkpoint = self._context, self._context.saved
        own = {spelling: name for name, spelling in self.spelled.items()}
        entries = {name: checkpoint.tensor_entry(self._key(name)) for name in saved}
        shapes = {self.spelled[name]: tensor.shape for name, tensor in self._tensors.items()}
        unfit = {name for name in saved if name not in own}
        unfit |= {n for n, shape in shapes.items() if (it := entries.get(n)) and it.shape != shape}
        fits = not unfit and shapes.keys() <= saved.keys()
        versions = self._description.module_versions() | checkpoint.module_versions(self.prefix)
        converting = with_other_versions(self._model, versions)
        if fits and not converting:
            return set()
        names = {own.get(name) or _names.bare(name): name for name in saved}
        offered: dict[str, Any] = {}
        for key, name in names.items():
            if (entry := entries[name]) is not None and isinstance(entry.dtype, torch.dtype):
                offered[key] = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            elif name in unfit and not name.endswith(EXTRA_STATE):
                with contextlib.suppress(NotSupported):
                    offered[key] = context.tree_now(self._key(name))
        unfit = {key for key in offered if names[key] in unfit}
        is_sharded = any(map(kinds.is_distributed, self._tensors.values()))
        self._hooks = answer = Hooks(self._model, self._tensors, versions).ask(
            offered,
            unfit,
            lambda key: context.tree_now(context.source_of(self._key(names[key]), is_sharded)),
        )
        # What only the state dict has goes through the hooks in `finish`.
        derived = self._model.derived
        answer.computed = {n: it for n, it in answer.computed.items() if n not in derived}
        answer.excused -= offered.keys()
        moved = {name: key for name, key in answer.renames.items() if name != key}
        renames = {name: names[key] for name, key in moved.items()}
        self.spelled |= renames
        # A key that went to another name is not also for the name that it spells.
        answered = answer.renames.keys() | answer.computed.keys()
        self._displaced = (self._tensors.keys() & moved.values()) - answered
        self._displaced |= answer.unanswered - derived.keys()
        for prefix, message in answer.refusals.items():
            context.report.mismatched[self._key(prefix).rstrip(".")] = f"refused: {message}"
        if failed := [it for it in converting if schema.joined(it, "") in answer.failed]:
            context.warn(
                f"the modules {_names.listed(failed, 3)} were saved at another version, and their "
                "load hooks could not be run on that, so their keys were loaded as they are"
            )
        context.report.renamed |= renames
        placed = {it for name, it in self.spelled.items() if name not in answer.computed}
        taken = {names[key] for key in answer.taken} - placed
        dropped = taken - {names[key] for key in answer.used} if answer.computed else taken
        if not taken:
            answer.attributes = []
        elif dropped and not answer.attributes:
            context.warn(f"the model's load hooks dropped {_names.listed(sorted(dropped), 3)}")
        return taken

    def _plan_tensors(self) -> None:
        context, report, spelled = self._context, self._context.report, self.spelled
        ties = collections.defaultdict(list)
        for name, tensor in self._tensors.items():
            if name not in self._hooks.computed:
                ties[id(tensor)].append(name)
        computed = {id(self._tensors[name]) for name in self._hooks.computed} | self._checked
        for names in ties.values():
            tensor, first = self._tensors[names[0]], None
            present = [name for name in names if context.saved.has(self._key(spelled[name]))]
            present = [name for name in present if name not in self._displaced]
            # A quantizer's keys continue that of a weight that was skipped.
            present = [name for name in present if self._key(name) not in self.skipped.recorded]
            if keys := next(filter(None, map(self.converted.get, map(self._key, names))), None):
                report.mismatched[self._key(names[0])] = (
                    f"saved as {_names.listed(keys, 2)}, from which transformers computes it"
                )
                continue
            if not present and id(tensor) not in computed and not self._plan_untied(names):
                excused = (self._hooks.excused, self._conventions.not_adapters)
                report.missing += (
                    self._key(n) for n in names if not any(n in it for it in excused)
                )
            for name in present:
                key = self._key(spelled[name])
                source = context.source_of(key, kinds.is_distributed(tensor))
                if not self._fits(key, source, tensor):
                    continue
                self.keys[name] = source
                if first is None:
                    first, context.targets[source] = source, tensor
                else:
                    context.targets[source] = _room_like(tensor)
                    self._twins.append((first, source))

    def _plan_untied(self, names: list[str]) -> bool:
        """Fills a weight that the file leaves out as a tie, and that is not tied here."""
        context, tied = self._context, self._conventions.tied
        if (name := next((it for it in names if it in tied), None)) is None:
            return False
        source, tensor = self._key(self.spelled.get(tied[name], tied[name])), self._tensors[name]
        if self._fits(self._key(name), source, tensor):
            self.keys |= dict.fromkeys(names, source)
            context.further_targets.append((source, tensor))
            self._untied[name] = tied[name]
        return True

    def _fits(self, key: str, source: str, tensor: torch.Tensor) -> bool:
        entry = self._context.saved.tensor_entry(source)
        if entry is None or entry.shape != tensor.shape:
            found = "no tensor" if entry is None else list(entry.shape)
            self._context.report.mismatched[key] = (
                f"saved as {found}, but {list(tensor.shape)} here"
            )
            return False
        return True

    def _plan_extras(self) -> None:
        context = self._context
        keys = {name: context.own_key(self._key(self.spelled[name])) for name in self._model.extras}
        context.saved.prefetch(keys.values())
        for name, live in self._model.extras.items():
            if context.saved.has(keys[name]):
                self.keys[name], self._extras[name] = keys[name], context.tree(keys[name], live)
            elif trees.split(live).leaves and name not in self._model.optional_extras:
                context.report.missing.append(keys[name])

    def _plan_unset_buffers(self) -> None:
        """A buffer that is None until the first batch goes where the model's tensors are."""
        context = self._context
        for name in self._model.unset_buffers:
            key = context.own_key(self._key(self.spelled[name]))
            if context.saved.tensor_entry(key) and name not in self._description.unset_buffers:
                beside = [n for n in self._tensors if n.startswith(name.rpartition(".")[0])]
                neighbours = (self._tensors[n] for n in beside or self._tensors)
                live = next((it for n in neighbours for it in kinds.local_tensors(n)), None)
                self.keys[name], self._buffers[name] = key, context.tree(key, live, new_tensor)

    def _plan_masters(self) -> None:
        context, saved = self._context, self._context.description.masters
        originals = resolved(originals_of_masters(self._model)) if saved else {}
        for name, master in self._model.master_tensors().items():
            source = context.source_of(name, kinds.is_distributed(master))
            context.used.add(name)
            if not context.saved.has(source):
                context.report.missing.append(name)
            elif name in saved and originals.get(name, saved[name]) != saved[name]:
                context.report.mismatched[name] = (
                    f"the master copy of {saved[name]!r}, but is that of {originals[name]!r} here. "
                    "Give the optimizer its master weights in the saved order"
                )
            elif self._fits(name, source, master):
                self.keys[name], context.targets[source] = source, master

    def _warn_of_changes(self) -> None:
        context, weights = self._context, self._model.weights
        untied = [
            f"{first!r} and {second!r}"
            for second, first in (self._description.ties | self._untied).items()
            if first in weights
            and second in weights
            and weights[first] is not weights[second]
            and second not in self._conventions.copies
        ]
        if untied:
            context.warn(
                f"{', '.join(untied[:3])} were tied when they were saved and are not now, so they "
                "will train apart. to_empty unties weights: tie them again after it, before the "
                "optimizer is built"
            )
        if stale := self._conventions.magnitudes - self.keys.keys():
            context.warn(
                f"{_names.listed(sorted(stale), 3)} was computed from the weights that this load "
                "replaces. Load the base model first, and then add the DoRA adapter"
            )
        if self._model.regroups_buckets():
            context.report.notes.append(
                "DDP regroups its gradient buckets after its first backward, and from three ranks "
                "on the grouping changes how sums are rounded, so the run may not go on bit for "
                "bit. With find_unused_parameters=True and no static_graph in both runs, it does"
            )
        if context.report.weights and (stale := self._model.masters.keys() - self.keys.keys()):
            context.warn(
                f"the weights were loaded, but {len(stale)} of the optimizer's master copies were "
                "not, and its next step would undo the load. Copy the weights into them first"
            )

    def initialize_blanks(self) -> None:
        """Before the reads. What is not loaded must not stay raw memory with no word of it."""
        context, tensors = self._context, self._tensors
        loaded = {
            id(tensors[name]) for name in (*self.keys, *self._hooks.computed) if name in tensors
        } | self._checked
        left = {name: it for name, it in tensors.items() if id(it) not in loaded}
        holders = (it.holder for it in self._model.parameters if self.keys.keys() & it.names)
        is_empty = bool(self.keys) and are_untouched(holders)
        self._fill_buffers(is_empty)
        blank = {name: it for name, it in left.items() if id(it) in self._blank}
        raw = blanks.initialize(self._model, blank)
        if done := sorted(blank.keys() - raw):
            context.report.notes.append(f"transformers initialized {_names.listed(done, 3)}")
        raw += (
            name for name, it in left.items() if name not in blank and looks_unfilled(it, is_empty)
        )
        if raw:
            context.warn(
                f"{_names.listed(raw, 3)} was not loaded, and has not been initialized since it "
                "was on the meta device. Initialize it before training"
            )

    def _fill_buffers(self, is_empty: bool) -> None:
        context, model, names = self._context, self._model, list[str]()
        if context.saved.format != "dcp":
            names, replaced = blanks.compute_buffers(model, self._blank, is_empty)
            if replaced:
                context.warn(
                    f"the model seemed to come from to_empty, so transformers computed the buffers "
                    f"{_names.listed(replaced, 3)} anew. If you had set them, do so after the load"
                )
        if names:
            context.report.notes.append(
                f"transformers computed the buffers {_names.listed(names, 3)}"
            )
        buffers = model.unsaved_buffers()
        blank = self._blank - {id(buffers[name]) for name in names}
        warn_of_unfilled(context, self._description, buffers, blank, is_empty)

    def check_ties(self, strict: bool) -> None:
        """After the reads. A tensor that has two names cannot take two values."""
        for first, second in self._twins:
            if not kinds.have_equal_bits(*(self._context.targets[key] for key in (first, second))):
                problem = f"{first!r} and {second!r} are tied in the model, but were saved unequal"
                advice = "Untie them, or pass strict=False to take the first"
                self._object(strict, second, problem, advice, "the first was taken")

    def _object(self, strict: bool, key: str, problem: str, advice: str, outcome: str) -> None:
        path = self._context.saved.path
        if strict:
            raise CheckpointError(f"{path}: {problem}. {advice}", str(path), key)
        self._context.warn(f"{problem}; {outcome}")

    def finish(self, strict: bool) -> None:
        model = self._model
        self._write_computed().warn(self._context.saved.path)
        for table, attribute, value in self._hooks.attributes:
            table[attribute] = value
        for name, buffer in self._buffers.items():
            table, key = model.unset_buffers[name]
            table[key] = buffer
        if self._buffers:
            model = model.remapped()
            model.derived = self._model.derived
        self._check_taken(model, strict)
        # A hook that converts whatever it is given has just converted them a second time.
        self._write_computed()

    def _write_computed(self) -> LossyCasts:
        casts, finder = LossyCasts(), ShardFinder()
        for name, value in self._hooks.computed.items():
            for box, shard in finder.shards(name, self._tensors[name])[1]:
                casts.copy(name, kinds.unwrapped(shard), value, box.offsets)
        return casts

    def _check_taken(self, model: Model, strict: bool) -> None:
        """Runs `load_state_dict`. What only the state dict has must then show in a new one."""
        loaded = {n: it for n, it in (model.derived | self._extras).items() if n in self.keys}
        untaken = set(model.finish_load(loaded))
        doubtful = [name for name in loaded if name in untaken or name in model.derived]
        if not doubtful:
            return
        after = model.remapped()
        now = after.tensors() | after.extras
        lost = [name for name in doubtful if not _are_equal(now.get(name), loaded[name])]
        if dropped := [self.keys[name] for name in lost if name in untaken]:
            problem = (
                f"the model's state_dict() makes {_names.listed(dropped, 3)}, but its "
                "load_state_dict() does not take it, and the saved value is not the model's"
            )
            advice = "Build the model as the saved one was built, or pass strict=False"
            self._object(strict, dropped[0], problem, advice, "it was left as it was")
        if altered := [self.keys[name] for name in lost if name not in untaken]:
            self._context.warn(
                f"after load_state_dict(), the model's {_names.listed(altered, 3)} is not what was "
                "saved"
            )


def _room_like(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = all(map(kinds.is_array, kinds.local_tensors(tensor)))
    return kinds.empty_like(tensor, tensor.dtype) if is_plain else kinds.copy_of(tensor)


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return kinds.have_equal_bits(first, second)
    return digest_of(first) == digest_of(second)
