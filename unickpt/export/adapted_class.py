"""Find the class that a LoRA run trained. Its base may name another: a multimodal one, or one without the new head."""

from collections.abc import Mapping
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.export import naming
from unickpt.export.lora import LoraRun, make_merge_error
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import Config, get_architecture, read_json
from unickpt.models import hub_files
from unickpt.models.class_names import ClassNames

_HEADS = {
    "SEQ_CLS": ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
    "TOKEN_CLS": ("TOKEN_CLASSIFICATION",),
    "QUESTION_ANS": ("QUESTION_ANSWERING",),
}
_OTHERS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "")
_WITH_A_HEAD = ("Classification", "QuestionAnswering")


class AdaptedClass(NamedTuple):
    """The class whose names the run has, and the configuration of the export."""

    names: naming.Names
    config: Config
    is_new: bool = False  # the export is of another class than the base


def find_adapted_class(
    adapter: LoraRun, plain: Mapping[str, Tensor], names: naming.Names, config: Config, base: Index | None
) -> AdaptedClass:
    """`plain` are the run's own weights, and `names` those of the class in `config`."""
    task, stated = str(adapter.config.get("task_type")), get_architecture(config) or ""
    modules = {factor.module for key in adapter.learned if (factor := peft.parse_factor(key))}
    needed = modules | {name.rpartition(".")[0] for name, tensor in plain.items() if tensor.role != "buffer"}
    lacks_head = task in _HEADS and not stated.endswith(_WITH_A_HEAD)
    if not lacks_head and _has_modules(names, needed, base):
        return AdaptedClass(names, config)
    kinds = _HEADS.get(task) or (*_OTHERS, *(kind for each in _HEADS.values() for kind in each))
    fitting = [each for each in naming.list_classes(config, kinds) if _is_filled(each, needed, plain, base)]
    recorded = fields(adapter.config.get("auto_mapping")).get("base_model_class")
    fitting = [each for each in fitting if each.model.name == recorded] or fitting
    if fitting and not fitting[0].model.name.endswith(_WITH_A_HEAD):
        return AdaptedClass(fitting[0], config)  # a part of the base, which keeps the rest
    if len(fitting) == 1:
        config = _with_pad_token(config | {"architectures": [fitting[0].model.name]}, adapter)
        return AdaptedClass(fitting[0], config, is_new=True)
    if fitting:
        raise make_merge_error(adapter, [f"its head, which fits {' and '.join(each.model.name for each in fitting)}"])
    if lacks_head:
        raise make_merge_error(adapter, [f"its task {task}, for which neither it nor the base has a whole head"])
    return AdaptedClass(names, config)


def _has_modules(names: naming.Names, modules: set[str], base: Index | None) -> bool:
    if isinstance(names, ClassNames):
        return modules <= {name.rpartition(".")[0] for name in names.model.shapes}
    own = names.with_ties(names.to_memory(base, Report())).model.names if base else None
    return own is None or modules <= {name.rpartition(".")[0] for name in own}


def _is_filled(names: ClassNames, needed: set[str], plain: Mapping[str, Tensor], base: Index | None) -> bool:
    """Whether it has all that the run adapts or holds, and nothing that neither that nor the base holds."""
    if not _has_modules(names, needed, base):
        return False
    loading = names.trace_load(base) if base else None
    found = {*plain, *names.model.ties, *((*loading.recipes, *loading.optional) if loading else ())}
    return names.model.shapes.keys() <= found


def _with_pad_token(config: Config, adapter: LoraRun) -> Config:
    """A classifier scores the last token before the padding. Trainers take that token from the run's tokenizer."""
    paths, pad = hub_files.find(adapter.index).paths, None
    if "tokenizer_config.json" in paths and "tokenizer.json" in paths:
        token = read_json(paths["tokenizer_config.json"]).get("pad_token")
        added = map(fields, read_json(paths["tokenizer.json"]).get("added_tokens") or ())
        pad = next(
            (each.get("id") for each in added if each.get("content") == fields(token).get("content", token)), None
        )
    if pad is not None:
        return config | {"pad_token_id": pad}
    if config.get("pad_token_id") is None:
        adapter.report.note("The run does not record its pad_token_id. If it had one, put it into config.json.")
    return config
