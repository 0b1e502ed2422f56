"""What `--to peft` writes: all by which a LoRA run's model differs from its base."""

import re
from collections.abc import Mapping, Sequence

from unickpt.core.dtypes import FLOATS
from unickpt.core.edits import with_only
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import listed
from unickpt.export.base_model import Base, with_files
from unickpt.export.diffusers import is_of_diffusers
from unickpt.export.lora import LoraRun, read_lora_run
from unickpt.export.naming import find_names
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import is_vocabulary
from unickpt.models import hub_files
from unickpt.models.class_names import list_tensors
from unickpt.models.family import Family
from unickpt.transfer.compare import are_equal

_IN_A_LAYER = re.compile(r"\.[0-9]+\.")


def as_peft(index: Index, base: Base | None, families: Sequence[Family], strict: bool) -> Index:
    adapter = read_lora_run(index, base, report := Report(strict))
    if adapter.others:
        report.note(f"The frozen adapter {listed(adapter.others)} is left out.")
    weights = base.weights() if base else None
    theirs = None
    if base and weights:
        is_needed = adapter.frozen and base.has_config and not is_of_diffusers(base)
        theirs = (
            find_names(base.config.values, families, weights).to_memory(weights, Report()) if is_needed else weights
        )
    kept = [*_list_resized(adapter, base, report), *_list_new(adapter, list_tensors(theirs) if theirs else None)]
    adapter.learned |= {key: adapter.frozen[key] for key in kept}
    rest = [tensor for key, tensor in adapter.frozen.items() if key not in adapter.learned]
    report.omit_tensors(rest, "redundant", "they are the base's")
    companions = hub_files.find(index).paths
    companions = {name: path for name, path in companions.items() if not hub_files.is_of_the_model(name)}
    folder = HubFolder(adapter.config | {"inference_mode": True}, companions, report.notes)
    index = with_only(with_files(adapter.index, companions.values(), weights), adapter.learned)
    return index.with_omissions(report.omissions).with_detail(folder)


def _list_resized(adapter: LoraRun, base: Base | None, report: Report) -> list[str]:
    """PEFT saves frozen embeddings with an adapter once they are resized. Only the base shows that they were not."""
    embeddings = [key for key in adapter.frozen if is_vocabulary(peft.to_base_name(key))]
    has_rest = any(key not in embeddings and tensor.role != "buffer" for key, tensor in adapter.frozen.items())
    rows = base.config.values.get("vocab_size") if embeddings and base and base.has_config else None
    if embeddings and has_rest and rows is None:
        report.note("It has the embeddings, since the run may have resized them. --base leaves them out if it has not.")
    return [key for key in embeddings if not has_rest or rows != adapter.frozen[key].shape[0]]


def _list_new(adapter: LoraRun, theirs: Mapping[str, Tensor] | None) -> list[str]:
    """The frozen tensors that the base may not supply, such as a head that `from_pretrained` made up for the run.

    PEFT loads any key of the model from an adapter's file, so one too many does no harm.
    """
    frozen = {
        key: tensor
        for key, tensor in adapter.frozen.items()
        if tensor.weight.dtype in FLOATS and not state_dicts.is_quantised(tensor)
    }
    outside = [key for key in frozen if not _IN_A_LAYER.search(key) and not is_vocabulary(peft.to_base_name(key))]
    if theirs is None:
        backbones = {_get_top_module(key) for key in adapter.learned | adapter.frozen if _IN_A_LAYER.search(key)}
        heads = [key for key in outside if _get_top_module(key) not in backbones or ".pooler." in key]
        buffers = [key for key, tensor in frozen.items() if tensor.role == "buffer" or ".running_" in key]
        return [*heads, *(key for key in buffers if ".weight." not in key)]  # those are a quantiser's scales
    others = {key: theirs.get(peft.to_base_name(key)) for key in frozen}
    # Without an optimizer a state dict does not show what else was trained, and batch norms move even when frozen.
    doubtful = [key for key, tensor in frozen.items() if key in outside or tensor.role != "frozen"]
    return [
        key
        for key in doubtful
        if (_differs(frozen[key], other) if (other := others[key]) else key in outside and frozen[key].role != "buffer")
    ]


def _get_top_module(key: str) -> str:
    return peft.to_base_name(key).partition(".")[0]


def _differs(own: Tensor, other: Tensor) -> bool:
    """The run may have loaded the base in another type."""
    return not are_equal(own.weight, other.weight, own.dtype)
