"""The weights, in Hugging Face's layout."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from unickpt.containers import safetensors
from unickpt.containers.output_file import OutputFile, PlainFile, copy_of
from unickpt.core.edits import without_wrappers
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.names import is_parameter_name
from unickpt.core.payload import Payload
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import UnickptError, UnsupportedCheckpointError, UsageError, listed
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.frameworks.huggingface.config import CONFIG, Config, list_contradictions, read_json
from unickpt.models import hub_files
from unickpt.models.hub_config import correct_config, drop_tied_head, render_config, set_dtype
from unickpt.models.hub_files import Companions
from unickpt.models.schemes import is_from_megatron
from unickpt.storage import source
from unickpt.transfer.plan import Plan

DIFFUSERS_STEM = "diffusion_pytorch_model"
_LISTINGS = tuple(f"{stem}.safetensors.index.json" for stem in ("model", DIFFUSERS_STEM))
_Shard = dict[str, tuple[Payload, Shape]]
_SHARD = re.compile(r"(diffusion_pytorch_)?model(-[0-9]+-of-[0-9]+)?\.safetensors")
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size))
    power = "KMGT".index(match[2].upper()) + 1 if match and match[2] else 0
    if not match or (amount := int(float(match[1]) * (1024 if match[3] else 1000) ** power)) < 1:
        raise UsageError(f"{size!r} is not a size for a shard. Give one such as 5GB, 500MiB or 1000000.")
    return amount


@dataclass(frozen=True)
class Options(ExportOptions):
    """The flags of --to safetensors."""

    max_shard_size: int | str = "5GB"
    needs_optimizer = False

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_size(self.max_shard_size)


def plan(index: Index, options: Options, path: str) -> Plan:
    index, report = without_wrappers(index), Report()
    companions, tensors = hub_files.find(index), state_dicts.select_weights(index, options.exclude_frozen, report)
    saved = _read_fitting_config(index, companions, tensors, report)
    config = saved and without_quantiser(saved, tensors.values(), report)
    config = config and set_dtype(correct_config(config, tensors, report), options.weight_dtype or "float32")
    files = plan_weight_files(index, *drop_tied_head(config, tensors, report), options)
    files |= {name: copy_of(file) for name, file in companions.paths.items() if config or name != CONFIG}
    if config != saved:
        files[CONFIG] = render_config(config)
    way = f"model.load_state_dict(safetensors.torch.load_file(file), strict=False), for each file in {path!r}"
    advice = [f"To load it: AutoModel.from_pretrained({path!r})" if config else f"To load it: {way}"]
    holds = state_dicts.list_shown_items(index)
    return Plan(files, advice=advice, notes=report.notes, holds=holds, omissions=report.omissions)


def without_quantiser(config: Config, tensors: Iterable[Tensor], report: Report) -> Config:
    if "quantization_config" not in config or any(map(state_dicts.is_quantised, tensors)):
        return config
    report.note(f"{CONFIG} no longer has a quantization_config, since no tensor is quantised.")
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _read_fitting_config(index: Index, found: Companions, tensors: dict[str, Tensor], report: Report) -> Config:
    """Empty unless it may describe these tensors: with any other, `from_pretrained` would make weights up."""
    config = read_json(path) if (path := found.paths.get(CONFIG)) else {}
    shapes = {name: tensor.shape for name, tensor in tensors.items() if config and not found.are_own}
    causes = list(list_contradictions(config, shapes))
    if config and is_from_megatron(index):
        causes.append("the tensors have Megatron's names")
    if index.model.frozen_excluded or any(map(is_parameter_name, index.model.absent)):
        causes.append("the frozen weights were not saved")
    if config and not causes:
        return config
    lack = f"{path} is not copied, since {listed(causes, 2)}" if path else "There is no config.json beside the source"
    report.note(f"{lack}. --to hf writes a folder for from_pretrained.")
    return {}


def split_into_shards(index: Index, tensors: dict[str, Tensor], dtype: str, largest: float) -> list[_Shard]:
    shards: list[_Shard] = [{}]
    dtypes, used = state_dicts.choose_weight_dtypes(index, dtype), 0
    for name, tensor in tensors.items():
        payload = Payload.of(tensor.unpadded(tensor.weight_state), dtypes[tensor.name])
        if payload.dtype not in safetensors.CODES:
            raise UnsupportedCheckpointError(f"{index.path}: safetensors has no type for {name}. Use --to torch.")
        if shards[-1] and used + payload.size > largest:
            shards.append({})
            used = 0
        shards[-1][name] = payload, tensor.shape
        used += payload.size
    return shards


def plan_weight_files(
    index: Index, tensors: dict[str, Tensor], aliases: dict[str, str], options: Options, stem: str = "model"
) -> dict[str, OutputFile]:
    shards = split_into_shards(index, tensors, options.weight_dtype or "float32", parse_size(options.max_shard_size))
    numbered = [f"{stem}-{at:05}-of-{len(shards):05}.safetensors" for at in range(1, len(shards) + 1)]
    by_file = dict(zip(numbered if len(shards) > 1 else [f"{stem}.safetensors"], shards, strict=True))
    metadata = {"format": "pt", safetensors.ALIASES: json.dumps(aliases)}
    files = {name: safetensors.SafetensorsFile(shard, metadata) for name, shard in by_file.items()}
    owners = {name: file for file, shard in by_file.items() for name in shard}
    total = sum(payload.size for shard in shards for payload, _ in shard.values())
    listing = {"metadata": {"total_size": total}, "weight_map": owners}
    index_file = PlainFile(json.dumps(listing, indent=2).encode() + b"\n")
    return {**files, f"{stem}.safetensors.index.json": index_file}


def is_output(path: str, weights: re.Pattern[str] = _SHARD, others: tuple[str, ...] = (*_LISTINGS, CONFIG)) -> bool:
    if not source.is_folder(path):
        return False
    files, folders = source.list_contents(path)
    shards, companions = [name for name in files if weights.fullmatch(name)], hub_files.find_in_folder(path)
    companions |= hub_files.find_sentence_modules(path)
    is_ours = (name in (*shards, *others, *companions) or name[0] == "." for name in files)
    if not set(folders) <= {hub_files.TEMPLATES, *map(os.path.dirname, companions)} or not all(is_ours):
        return False
    with suppress(UnickptError):
        return bool(shards) and all(
            safetensors.CHECKSUMS in safetensors.load(os.path.join(path, name)).metadata for name in shards
        )
    return False
