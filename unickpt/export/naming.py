"""Who tells a model's names in memory and in its files: its family's table, transformers, or no one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.frameworks.huggingface.config import CAUSAL_ENDINGS, EMBEDDING, HEAD, Config, get_architecture
from unickpt.models import class_probe, expert_stacks, huggingface
from unickpt.models.canonical import without_constants
from unickpt.models.class_names import ClassNames, list_tensors
from unickpt.models.family import Family

# As the Auto classes call them. The empty one is AutoModel.
_USUAL_KINDS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SEQUENCE_CLASSIFICATION", "")


@dataclass
class OwnNames:
    """Nothing is known of the class, so the names stay. Its base's weights then have to show that they are right."""

    is_language_model: bool
    cause: str = ""  # why transformers did not tell

    def to_memory(self, index: Index, report: Report) -> Index:
        return index

    def with_ties(self, index: Index) -> Index:
        """A tied head has no tensor of its own in the files, but an adapter can give it one."""
        embeddings = list(filter(EMBEDDING.fullmatch, index.tensors))
        if len(embeddings) != 1 or not self.is_language_model or any(map(HEAD.fullmatch, index.model.names)):
            return index
        return index.with_model(aliases={**index.model.aliases, self._get_head(): embeddings[0]})

    def _get_head(self) -> str:
        return "lm_head.weight"

    def to_files(self, index: Index, layout: Index | None, report: Report) -> Index:
        return index


class FamilyNames(OwnNames):
    """A family's language model, which needs no transformers."""

    def __init__(self, family: Family) -> None:
        super().__init__(is_language_model=True)
        self._family = family

    def to_memory(self, index: Index, report: Report) -> Index:
        index = without_constants(huggingface.with_prefix(index, self._family), self._family.ignored, report)
        return expert_stacks.stack_experts(index, self._family)

    def _get_head(self) -> str:
        return self._family.head

    def to_files(self, index: Index, layout: Index | None, report: Report) -> Index:
        is_stacked = layout and expert_stacks.has_stacks(layout.model.names, self._family)
        return index if is_stacked else expert_stacks.unstack_experts(index, self._family)


Names = OwnNames | ClassNames


def find_names(config: Config, families: Sequence[Family], run: Index) -> Names:
    """For the class in a configuration. If it names none, for the model type's class that the run fits best."""
    architecture, family = get_architecture(config), huggingface.find_family(families, config)
    family = family if family and architecture in (None, family.architecture) else None
    if family and not family.mtp:  # only transformers knows all that it drops from the files of the others
        return FamilyNames(family)
    try:
        classes = [architecture] if architecture else class_probe.ask("list_classes", config, _USUAL_KINDS)
        best = min((ClassNames.of(config, name) for name in classes), key=lambda each: _count_misfits(each, run))
        return best
    except (class_probe.Unanswered, ValueError) as error:
        if family:
            return FamilyNames(family)
        return OwnNames((architecture or "CausalLM").endswith(CAUSAL_ENDINGS), str(error))


def _count_misfits(names: ClassNames, run: Index) -> int:
    loading = names.trace_load(run)
    lacking = names.model.shapes.keys() - loading.recipes.keys() - names.model.ties.keys() - set(loading.optional)
    return len(lacking) + len(list_tensors(run).keys() - loading.used - set(loading.ignored))


def list_classes(config: Config, kinds: Sequence[str]) -> list[ClassNames]:
    """Those of the model type that transformers can build."""
    found = []
    with suppress(class_probe.Unanswered):
        for name in dict.fromkeys(class_probe.ask("list_classes", config, kinds)):
            with suppress(class_probe.Unanswered):
                found += [names] if (names := ClassNames.of(config, name)).model else []
    return found
