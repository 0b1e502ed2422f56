"""Between the names that a transformers class has in memory and in its files. transformers itself tells them."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from unickpt.core.details import Dispensable, NeverRounded
from unickpt.core.edits import with_only, without
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.frameworks.huggingface.config import CONFIG, Config
from unickpt.models import class_probe
from unickpt.models.recipes import Recipe, apply_recipes, list_changed, list_sources
from unickpt.storage import source
from unickpt.transfer.compare import are_equal

_OF_SAVE_PRETRAINED = re.compile(r"(pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?")


class ModelClass(NamedTuple):
    """The state dict of a class, as a configuration builds it."""

    name: str
    shapes: dict[str, list[int]]
    ties: dict[str, str]  # the names that it does not save, with the one that has their tensor
    precise: list[str]  # those that it holds in fp32 even in a bf16 model
    unsaved: list[str]  # constants that it leaves out of its files


class Loading(NamedTuple):
    """What `from_pretrained` makes of some tensors."""

    recipes: dict[str, Recipe]  # by the names in memory
    ignored: list[str]  # the tensors that the class declares it can drop
    optional: list[str]  # its own that are not among them, and that it declares it can do without

    @property
    def used(self) -> set[str]:
        return {name for recipe in self.recipes.values() for name in list_sources(recipe)}


def is_saved_pretrained(index: Index) -> bool:
    """Whether its tensors are in the layout of the files. A trainer's own formats have that in memory."""
    folder, name = os.path.split(index.origin.files[0]) if index.origin.files else ("", "")
    return bool(_OF_SAVE_PRETRAINED.fullmatch(name)) and source.exists(f"{folder}/{CONFIG}")


def list_tensors(index: Index) -> dict[str, Tensor]:
    return {name: tensor for name in index.model.names if (tensor := index.model.find(name))}


def describe_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.weight.dtype, tensor.shape) for name, tensor in tensors.items()}


@dataclass
class ClassNames:
    """One class. `ask` calls a function of `tracing` on it, here or in another process."""

    ask: Callable[..., Any]

    @classmethod
    def of(cls, config: Config, architecture: str) -> "ClassNames":
        """Its methods raise `Unanswered` where transformers is absent, or lacks the class."""
        return cls(partial(_ask_about, config, architecture))

    @cached_property
    def model(self) -> ModelClass:
        return ModelClass(**self.ask("describe_class"))

    def trace_load(self, index: Index) -> Loading:
        """In a trainer's own format, only the names and shapes that the class lacks are older ones."""
        tensors, own = list_tensors(index), dict[str, Tensor]()
        if not is_saved_pretrained(index):
            own = {name: each for name, each in tensors.items() if self.model.shapes.get(name) == list(each.shape)}
        rest = {name: tensor for name, tensor in tensors.items() if name not in own}
        found = Loading(**self.ask("trace_load", describe_tensors(rest))) if rest else Loading({}, [], [])
        recipes = found.recipes | {name: name for name in own}
        return Loading(recipes, found.ignored, [] if own else found.optional)

    def to_memory(self, index: Index, report: Report, keep: Collection[str] = ()) -> Index:
        """Without what the class ignores, unless that has an optimizer state or is among the names to `keep`."""
        loading = self.trace_load(index)
        ignored = [name for name in loading.ignored if name not in keep and _is_bare(index.model.find(name))]
        tensors = [index.tensors[name] for name in ignored if name in index.tensors]
        report.omit_tensors(tensors, "no place", f"{self.model.name} declares that it ignores them")
        moved = [
            name for recipe in loading.recipes.values() if not isinstance(recipe, str) for name in list_sources(recipe)
        ]
        if is_saved_pretrained(index) and (stepped := [n for n in moved if not _is_bare(index.model.find(n))]):
            raise UnsupportedCheckpointError(
                f"{index.path}: has {listed(stepped, 3)} in the layout of the files, and an optimizer for that in "
                "memory. Resume it with the Trainer under unickpt.run, or give --weights-only."
            )
        index = apply_recipes(without(index, ignored) if ignored else index, loading.recipes)
        return index.with_detail(Dispensable(loading.optional)) if loading.optional else index

    def list_other_sizes(self, index: Index) -> set[tuple[int, int]]:
        """Each size in the class's tensors that is another in the index's, with that one."""
        shapes = ((self.model.shapes.get(name, ()), tensor.shape) for name, tensor in list_tensors(index).items())
        return {pair for own, found in shapes for pair in zip(own, found, strict=False) if pair[0] != pair[1]}

    def with_ties(self, index: Index) -> Index:
        """With the further names of tied tensors, which files leave out."""
        aliases = dict(index.model.aliases)
        for kept in dict.fromkeys(self.model.ties.values()):
            names = [kept, *(name for name, owner in self.model.ties.items() if owner == kept)]
            if tensor := next(filter(None, map(index.model.find, names)), None):
                aliases |= {name: tensor.name for name in names if not index.model.find(name)}
        return index.with_model(aliases=aliases)

    def to_files(self, index: Index, layout: Index | None, report: Report) -> Index:
        """As `save_pretrained` would write it after loading `layout`. Raises unless that loads as the same model."""
        index = self._without_repeats(index, report)
        own = {name: tensor for name, tensor in list_tensors(index).items() if name in self.model.shapes}
        shapes, described = {name: tensor.shape for name, tensor in own.items()}, describe_tensors(own)
        changed: Sequence[str] = ()
        for recipes in self._list_layouts(described, layout):
            result = apply_recipes(index, recipes)
            saved = describe_tensors({name: each for name, each in list_tensors(result).items() if name in recipes})
            if not (changed := list_changed(shapes, recipes, self.ask("trace_load", saved)["recipes"])):
                precise = set(self.model.precise)
                return result.with_detail(
                    NeverRounded(n for n, each in recipes.items() if precise & {*list_sources(each)})
                )
        raise UnsupportedCheckpointError(
            f"{index.path}: {self.model.name}.from_pretrained would not give back {listed(changed, 3)} as they are, "
            "in any layout that transformers writes. --to safetensors writes the tensors under the run's own names."
        )

    def _list_layouts(self, tensors: dict[str, Any], layout: Index | None) -> list[dict[str, Recipe]]:
        """Some rules of transformers cannot be reversed, but it also loads the names in memory."""
        given = layout and describe_tensors(list_tensors(layout))
        recipes = self.ask("trace_save", tensors, given)
        if layout and given:  # its files may lack a prefix, which no rule says
            names = {name: own for name, own in self.trace_load(layout).recipes.items() if isinstance(own, str)}
            own = {names.get(each, name) if isinstance(each, str) else name: each for name, each in recipes.items()}
            return [own, recipes, {name: name for name in tensors}]
        return [recipes, {name: name for name in tensors}]

    def _without_repeats(self, index: Index, report: Report) -> Index:
        """Without the names that the class ties to another, and the constants that it makes."""
        tensors, ties = list_tensors(index), self.model.ties
        pairs = [
            (name, tensors[name], tensors[ties[name]]) for name in ties if name in tensors and ties[name] in tensors
        ]
        gone = [name for name, one, other in pairs if one is other or are_equal(one.weight, other.weight)]
        gone += [name for name in self.model.unsaved if name in tensors]
        kept = {name: tensor for name, tensor in tensors.items() if name not in gone}
        remaining = set(map(id, kept.values()))
        lost = [tensors[name] for name in gone if id(tensors[name]) not in remaining]
        report.omit_tensors(lost, "redundant", "the class ties them to others, or makes them itself")
        return with_only(index, kept)


def _is_bare(tensor: Tensor | None) -> bool:
    return tensor is None or len(tensor.states) == 1


def _ask_about(config: Config, architecture: str, question: str, *arguments: Any) -> Any:
    return class_probe.ask(question, config, architecture, *arguments)
