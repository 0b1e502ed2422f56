"""A folder for `from_pretrained`: a transformers model, or a PEFT adapter."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from unickpt.containers.output_file import OutputFile, PlainFile, copy_of
from unickpt.containers.safetensors import SafetensorsFile
from unickpt.core.index import Index
from unickpt.errors import listed
from unickpt.formats.options import WriteOptions
from unickpt.formats.pytorch.write import hub_files, safetensors, state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.frameworks.huggingface.config import CONFIG, HEAD
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from unickpt.transfer.plan import Plan


class HubFolder(NamedTuple):
    """A detail that a translation adds: what lies beside the weights."""

    config: dict[str, Any]
    companions: dict[str, str]  # their paths, by their names
    notes: list[str]


@dataclass(frozen=True)
class AdapterOptions(WriteOptions):
    """The flags of --to peft."""

    dtype: str | None = None
    needs_optimizer = False

    def __post_init__(self) -> None:
        ExportOptions(self.dtype)


def _beside(index: Index) -> HubFolder:
    folder = index.detail(HubFolder)
    assert folder, "the index has not been prepared for this format"
    return folder


def _other_files(folder: HubFolder, name: str, config: dict[str, Any]) -> dict[str, OutputFile]:
    copies: dict[str, OutputFile] = {name: copy_of(path) for name, path in folder.companions.items()}
    return copies | {name: PlainFile(json.dumps(config, indent=2).encode() + b"\n")}


def plan_model(index: Index, options: safetensors.Options, path: str) -> Plan:
    folder, dtype = _beside(index), options.weight_dtype or "float32"
    tensors = state_dicts.weights(index, options.exclude_frozen)
    aliases = {name: tensor.name for name, tensor in tensors.items() if name != tensor.name}
    if folder.config.get("tie_word_embeddings") is not False:  # transformers ties the head; other names get a copy
        tensors = {name: tensor for name, tensor in tensors.items() if not (name in aliases and HEAD.fullmatch(name))}
    typed = folder.config if folder.config.keys() & {"dtype", "torch_dtype"} else folder.config | {"torch_dtype": dtype}
    files = safetensors.weight_files(index, tensors, aliases, options)
    files |= _other_files(folder, CONFIG, hub_files.with_dtype(typed, dtype))
    notes = [*folder.notes, *state_dicts.omissions(index)]
    if index.model.extra_state:
        notes.append(f"safetensors has no place for extra state ({listed(list(index.model.extra_state), 3)}).")
    return Plan(files, advice=[f"To load it: AutoModelForCausalLM.from_pretrained({path!r})"], notes=notes)


def plan_adapter(index: Index, options: AdapterOptions, path: str) -> Plan:
    folder, dtype = _beside(index), ExportOptions(options.dtype).weight_dtype or "float32"
    (tensors,) = safetensors.in_shards(index, state_dicts.weights(index, exclude_frozen=False), dtype, math.inf)
    files = _other_files(folder, ADAPTER_CONFIG, folder.config)
    files[ADAPTER_WEIGHTS] = SafetensorsFile(tensors, {"format": "pt"})
    advice = [f"To load it: PeftModel.from_pretrained(base_model, {path!r})"]
    return Plan(files, advice=advice, notes=[*folder.notes, *state_dicts.omissions(index)])


def is_adapter_output(path: str) -> bool:
    return safetensors.is_output(path, re.compile(re.escape(ADAPTER_WEIGHTS)), ADAPTER_CONFIG)
