"""A folder for `from_pretrained`: a transformers model, or a PEFT adapter."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from unickpt.containers.output_file import OutputFile, copy_of
from unickpt.containers.safetensors import SafetensorsFile
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.errors import UsageError
from unickpt.formats.options import WriteOptions
from unickpt.formats.pytorch.write import safetensors, state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.frameworks.huggingface.config import CAUSAL_ENDINGS, CONFIG, DIFFUSERS_CLASS, get_architecture
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from unickpt.models.hub_config import drop_tied_head, render_config, set_dtype
from unickpt.transfer.plan import Plan


class HubFolder(NamedTuple):
    """A detail that a translation adds: what is beside the weights."""

    config: dict[str, Any]
    companions: dict[str, str]  # their paths, by their names
    notes: list[str]
    is_as_saved: bool = False  # its class has said which tied names the files hold


@dataclass(frozen=True)
class AdapterOptions(WriteOptions):
    """The flags of --to peft."""

    dtype: str | None = None
    needs_optimizer = False

    def __post_init__(self) -> None:
        ExportOptions(self.dtype)


def _get_folder(index: Index) -> HubFolder:
    folder = index.detail(HubFolder)
    assert folder, "the index has not been prepared for this format"
    return folder


def _other_files(folder: HubFolder, name: str, config: dict[str, Any]) -> dict[str, OutputFile]:
    copies: dict[str, OutputFile] = {name: copy_of(path) for name, path in folder.companions.items()}
    return copies | {name: render_config(config)}


def plan_model(index: Index, options: safetensors.Options, path: str) -> Plan:
    folder, dtype, report = _get_folder(index), options.weight_dtype or "float32", Report()
    if options.exclude_frozen and index.model.with_role("frozen"):
        raise UsageError(
            f"{index.path}: without its frozen weights, from_pretrained would make them up. Leave out "
            "--exclude-frozen, or use --to safetensors."
        )
    tensors, aliases = drop_tied_head(
        {} if folder.is_as_saved else folder.config, state_dicts.select_weights(index, False, report), report
    )
    if name := folder.config.get(DIFFUSERS_CLASS, ""):
        files = safetensors.plan_weight_files(index, tensors, aliases, options, safetensors.DIFFUSERS_STEM)
        files |= _other_files(folder, CONFIG, folder.config)
    else:
        typed = (
            folder.config if folder.config.keys() & {"dtype", "torch_dtype"} else folder.config | {"torch_dtype": dtype}
        )
        files = safetensors.plan_weight_files(index, tensors, aliases, options)
        files |= _other_files(folder, CONFIG, set_dtype(typed, dtype))
    name = str(name or get_architecture(folder.config) or "")
    loader = name if name.isidentifier() and not name.endswith(CAUSAL_ENDINGS) else "AutoModelForCausalLM"
    advice = [f"To load it: {loader}.from_pretrained({path!r})"]
    notes, holds = [*folder.notes, *report.notes], state_dicts.list_shown_items(index)
    return Plan(files, advice=advice, notes=notes, holds=holds, omissions=report.omissions)


def plan_adapter(index: Index, options: AdapterOptions, path: str) -> Plan:
    folder, dtype, report = _get_folder(index), ExportOptions(options.dtype).weight_dtype or "float32", Report()
    (tensors,) = safetensors.split_into_shards(index, state_dicts.select_weights(index, False, report), dtype, math.inf)
    files = _other_files(folder, ADAPTER_CONFIG, folder.config)
    files[ADAPTER_WEIGHTS] = SafetensorsFile(tensors, {"format": "pt"})
    advice = [f"To load it: PeftModel.from_pretrained(base_model, {path!r})"]
    return Plan(files, advice=advice, notes=[*folder.notes, *report.notes])


def is_adapter_output(path: str) -> bool:
    return safetensors.is_output(path, re.compile(re.escape(ADAPTER_WEIGHTS)), (ADAPTER_CONFIG,))
