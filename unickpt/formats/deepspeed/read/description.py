"""What a save says about the run: in its model files, or through its shards if it records no configuration."""

import os
from collections import Counter
from dataclasses import replace
from math import prod
from typing import Any

from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Framework, Index
from unickpt.core.objects import StoredTensor
from unickpt.formats.deepspeed.read.flats import FlatBuffer
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.swap_files import list_swap_files
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.config import get_precision
from unickpt.frameworks.megatron.args import parse_megatron
from unickpt.frameworks.neox.settings import CONFIGS, parse_neox, read_configs


def describe(save: RankFiles, stored: ModuleValues, format_name: str, options: ReadOptions) -> IndexBuilder:
    """An index with everything but tensors and the optimizer."""
    first, stage = save.models[0], _zero_stage(save)
    producer = f"DeepSpeed {read_version(save) or '(unknown version)'}"
    others = {(mp, dp): model for mp, models in enumerate(save.rank_models) for dp, model in enumerate(models) if dp}
    left_out = {key: error for model in save.models for key, error in model.left_out.items()}
    warnings = save.warnings + options.check_unsafe(left_out)
    configs = read_configs(first.state.client, save.folder.path, warnings)
    texts = {CONFIGS: {os.path.basename(path): text for path, text in configs.items()}} if configs else {}
    trainers = {"Megatron-DeepSpeed": parse_megatron, "GPT-NeoX": parse_neox}
    return IndexBuilder(
        save.folder.path,
        format_name,
        Framework.DEEPSPEED,
        next((f"{name} on {producer}" for name, parse in trainers.items() if parse(first.state.client)), producer),
        replace(save.layout, zero_stage=stage),
        _precision(save, stored),
        frozen_excluded=stage >= 2 and first.flats is not None and first.frozen_shapes is None,
        ranks=[replace(each.state, client=each.state.client | texts) if texts else each.state for each in save.models],
        dp_clients={place: model.read_client_state for place, model in others.items()},
        dp_modules={place: model.read_rank_values for place, model in others.items()},
        suspects=save.suspects + stored.suspects,
        warnings=warnings,
        module_versions=first.module_versions,
        files=[
            *dict.fromkeys(model.path for model in save.models if model.path != save.folder.path),
            *save.folder.expert_optimizers.values(),
            *(model.path for model in others.values()),
            *(shard.path for shards in save.shards for shard in shards),
            *stored.files,
            *list_swap_files(save),
            *configs,
        ],
    )


def read_version(save: RankFiles) -> str | None:
    return version if isinstance(version := save.engine_value("ds_version"), str) else None


def _zero_stage(save: RankFiles) -> int:
    first = save.models[0]
    if (stage := 3 if save.rank_models else first.zero_config.get("stage")) in (0, 1, 2, 3):
        return int(stage or 0)
    return 0 if first.flats is None else 1 if first.frozen_shapes is None else 2  # it is a path, or says "auto"


def _precision(save: RankFiles, stored: ModuleValues) -> str:
    """The type of most of the weights."""
    buffers = {name for model in save.models for name in model.buffer_names}
    sizes: Counter[str] = Counter()
    for name, values in stored.values.items():
        if isinstance(value := values.get(0), StoredTensor) and value.dtype in FLOATS and name not in buffers:
            sizes[value.dtype] += prod(value.shape) + 1
    return sizes.most_common(1)[0][0] if sizes else get_precision(save.models[0].config)


def find_model_dtype(index: IndexBuilder, stored: ModuleValues, name: str) -> str:
    value = next(iter(stored.values.get(name, {}).values()), None)
    return value.dtype if isinstance(value, StoredTensor) else index.precision


def infer_options(index: Index, buffers: list[FlatBuffer]) -> dict[str, Any]:
    """ZeRO's options that the shards show to be on. One that matters, and that they leave open, is None."""
    if index.layout.zero_stage == 3:
        is_split = len(buffers) > index.layout.tp * sum(map(len, index.training.stage_groups))
        return {"sub_group_size": None} if is_split else {}
    options = {
        "parameter_alignment": any(buffer.flat.offsets[-1] != sum(buffer.flat.numels) for buffer in buffers),
        "round_robin_gradients": _is_shuffled(buffers),
        "elastic_checkpoint": not any("lr" in group.options for group in index.training.groups),
    }
    return {key: is_on for key, is_on in options.items() if is_on is not False}


def _is_shuffled(buffers: list[FlatBuffer]) -> bool | None:
    """The slice mappings describe the order before the shuffle, which moves the second parameter and not the first."""
    for buffer in buffers:
        flat = buffer.flat
        if 1 < flat.ranks < len(flat.numels) and flat.numels[1] and "deepspeed_experts" not in buffer.parameters[1][0]:
            if mappings := buffer.shards[flat.offsets[1] // flat.width].mapped_sizes():
                others = [name for name in mappings[buffer.number] if name != buffer.parameters[0][0]]
                return others[:1] != [buffer.parameters[1][0]]
    return None
