"""How a published file names a model's weights, where that is not as its `state_dict()` does."""

import collections
import dataclasses
from collections.abc import Collection

from dcpfast._compat import hugging_face
from dcpfast._native import PEFT, without_adapter
from dcpfast.training.load.saved.contents import Saved
from dcpfast.training.state import schema
from dcpfast.training.state.model.mapping import Model

_UNDER_PEFT = PEFT["base"]
_PEFT_WRAPPERS = (PEFT["adapted"], PEFT["original"])


@dataclasses.dataclass
class Conventions:
    """Names are the model's, and keys the file's. Neither has the checkpoint's prefix."""

    spellings: dict[str, str] = dataclasses.field(default_factory=dict)
    """The key of each name that the file spells in another way."""
    tied: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each name that the file leaves out as a tie, the name or key that it has instead."""
    converted: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The keys from which transformers computes each name."""
    ignored: set[str] = dataclasses.field(default_factory=set)
    """The keys that the model's class declares it has no use for."""
    not_adapters: set[str] = dataclasses.field(default_factory=set)
    """If the file is an adapter, the names that are no part of it."""
    copies: set[str] = dataclasses.field(default_factory=set)
    """The names in `tied` that are peft's trainable copies of a weight."""
    magnitudes: set[str] = dataclasses.field(default_factory=set)
    """The names of DoRA's vectors, if the file has the weights that they were computed from."""

    @classmethod
    def of(
        cls, model: Model, names: Collection[str], saved: Saved, keys: Collection[str]
    ) -> "Conventions":
        found = cls()
        if saved.format == "dcp":
            return found
        # safetensors' own `save_model` notes each name that it drops, and the one that it keeps.
        notes = saved.safetensors_metadata().items()
        found.tied = {name: key for name, key in notes if name in names and key in keys}
        for root in model.modules[""]:
            found._add_adapter(hugging_face.active_adapters(root), names, keys)
        # What `torch.save` wrote of a live model has its tensors as they were in it.
        if saved.is_published or not all(name in keys for name in names):
            for at, module in hugging_face.pretrained_models(model.modules).items():
                found._add_pretrained(
                    at, hugging_face.Rules(module), names, keys, saved.is_published
                )
        found._add_what_peft_derives(names, keys)
        return found

    def _add_what_peft_derives(self, names: Collection[str], keys: Collection[str]) -> None:
        def is_saved(name: str) -> bool:
            return self.spellings.get(name, name) in keys

        for name in names:
            layer, is_copy, rest = name.partition(f".{PEFT['copies']}.")
            if is_copy and not is_saved(name):
                original = f"{layer}.{PEFT['original']}.{rest.partition('.')[2]}"
                if is_saved(source := self.tied.get(original, original)):
                    self.tied[name] = source
                    self.copies.add(name)
            layer, is_magnitude, _ = name.partition(f".{PEFT['magnitudes']}.")
            if is_magnitude and is_saved(f"{layer}.{PEFT['adapted']}.weight"):
                self.magnitudes.add(name)

    def _add_adapter(
        self, adapters: list[str], names: Collection[str], keys: Collection[str]
    ) -> None:
        """peft leaves an adapter's name out of its keys."""
        if len(adapters) != 1:
            return
        own = {name: key for name in names if (key := without_adapter(name, adapters[0]))}
        spellings = {}
        for name, key in own.items():
            # transformers' own `add_adapter` puts no peft model around the base.
            found = [spelling for spelling in (key, f"{_UNDER_PEFT}.{key}") if spelling in keys]
            if name not in keys and found:
                spellings[name] = found[0]
        if spellings:
            self.spellings |= spellings
            self.not_adapters = {name for name in names if name not in own}

    def _add_pretrained(
        self,
        at: str,
        rules: hugging_face.Rules,
        names: Collection[str],
        keys: Collection[str],
        is_published: bool,
    ) -> None:
        start, taken = schema.joined(at, ""), set(self.spellings.values())
        own = {
            _under_no_adapter(name[len(start) :]): name for name in names if name.startswith(start)
        }
        # The base model's file is loaded into a model that peft has wrapped.
        inner = {
            key.removeprefix(start): key
            for key in keys
            if (key.startswith(start) or at == _UNDER_PEFT) and key not in taken
        }
        converted = collections.defaultdict(list)
        for key, (target, is_converted) in rules.targets(inner, own).items():
            key, name = inner[key], own.get(target)
            if name is not None and is_converted and (is_published or key not in names):
                converted[name].append(key)
            elif name is not None and key not in names and name not in keys:
                self.spellings.setdefault(name, key)
        self.converted |= converted
        self.ignored |= {inner[key] for key in rules.ignored(inner)}
        for group in rules.ties():
            members = [own.get(member, start + member) for member in group]
            if kept := next(
                (member for member in members if self.spellings.get(member, member) in keys), None
            ):
                self.tied |= {name: kept for name in members if name != kept}


def _under_no_adapter(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _PEFT_WRAPPERS)
