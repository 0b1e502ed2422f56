"""Bring a checkpoint to the names and the types that a live transformers model has."""

import sys
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from unickpt.core.account import check_transform
from unickpt.core.dtypes import FLOATS
from unickpt.core.edits import apply_transforms, without_wrappers
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.formats.pytorch.write.state_dicts import is_quantised
from unickpt.live.adapters.base import Adapter
from unickpt.live.request import Request
from unickpt.models import expert_stacks, huggingface
from unickpt.models.autoep import from_autoep, to_autoep
from unickpt.models.canonical import HF, StatedConfig, Target, Translated, without_constants
from unickpt.models.class_names import ClassNames, is_saved_pretrained
from unickpt.models.family import Family
from unickpt.models.family_loading import load_families
from unickpt.models.quantised import decode
from unickpt.models.schemes import Naming
from unickpt.models.translate import detect_saved_naming, translate_index


def decode_for_job(index: Index, adapter: Adapter) -> Index:
    """A job that is quantised itself gets the codes as they are."""
    parameters = [each.tensor for each in adapter.live.tensors.values() if each.role != "buffer"]
    is_plain = all(str(each.dtype)[6:] in FLOATS and not hasattr(each, "quant_state") for each in parameters)
    if not is_plain or not any(map(is_quantised, index.tensors.values())):
        return index
    check_transform(index, result := decode(index))
    modules = [name.rpartition(".")[0] for name in result.tensors if not name.endswith(("weight", "bias"))]
    scaled = [name for name in (f"{module}.weight" for module in dict.fromkeys(modules)) if name in result.tensors]
    if codes := [name for name in scaled if is_quantised(result.tensors[name])]:
        raise UnsupportedCheckpointError(
            f"{index.path}: has {listed(codes, 3)} as quantised codes, in a scheme that unickpt does not decode. "
            "Nothing was loaded. Give the model's full weights, or load it with from_pretrained."
        )
    return result


def for_transformers(index: Index, model: Any, names: set[str], request: Request) -> Index:
    """`names` are those of the model's tensors."""
    has_all = detect_saved_naming(index).scheme == HF and names <= set(without_wrappers(index).model.names)
    if has_all and not is_saved_pretrained(index):
        return index
    families, report = load_families(request.family), Report()
    config = StatedConfig(model.config.to_dict(), "the job's configuration", is_file=False)
    result = translate_index(index, Target(Naming(HF), config=config, is_live=True, strict=request.strict), families)
    family = huggingface.find_family(families, config.values)
    moved = apply_transforms(result, [partial(_to_memory, model=model, names=names, family=family, report=report)])
    if has_all and not names <= set(without_wrappers(moved).model.names):  # the script has changed the model
        return index
    moved = moved.with_omissions(report.omissions) if report.omissions else moved
    if result is not index or moved.tensors is index.tensors:
        return moved
    return moved.with_detail(Translated("the hub's", "this model's", index.layout, [], keeps_model=True))


def _to_memory(index: Index, model: Any, names: Collection[str], family: Family | None, report: Report) -> Index:
    result = from_autoep(index)
    if family and family.embedding in names and family.embedding.removeprefix(family.prefix) in index.tensors:
        result = without_constants(huggingface.with_prefix(result, family), family.ignored, report)
    if own := _ask_live(model):
        result = own.to_memory(result, report, keep=names)
    elif family:
        is_stacked = expert_stacks.has_stacks(names, family) or any(name.endswith(".experts.w1") for name in names)
        result = (expert_stacks.stack_experts if is_stacked else expert_stacks.unstack_experts)(result, family)
    return to_autoep(result, names)


def _ask_live(model: Any) -> ClassNames | None:
    """None for a model that is not transformers', and before transformers 5, whose files have the names in memory."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return None
    with suppress(ImportError):
        from unickpt.models import tracing

        if twin := tracing.build_twin(model):
            return ClassNames(lambda question, *arguments: getattr(tracing, question)(twin, *arguments))
    return None
