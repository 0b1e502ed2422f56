"""What a save's model files say about the run."""

from collections import Counter
from dataclasses import replace
from math import prod

from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.frameworks.megatron import preset as megatron


def describe(save: RankFiles, stored: ModuleValues, format_name: str) -> Index:
    """An index with everything but tensors and the optimizer."""
    first = save.models[0]
    version = save.engine_value("ds_version")
    version = version if isinstance(version, str) else None
    producer = f"DeepSpeed {version or '(unknown version)'}"
    stage = 3 if save.rank_models else first.zero_config.get("stage")
    if stage not in (0, 1, 2, 3):  # the configuration is a path, or says "auto"
        stage = 0 if first.flats is None else 1 if first.frozen_shapes is None else 2
    rank_models = [
        (mp, dp, model) for mp, models in enumerate(save.rank_models) for dp, model in enumerate(models) if dp
    ]
    return Index(
        save.folder.path,
        format_name,
        f"Megatron-DeepSpeed on {producer}" if megatron.saved_args(first.state.client) else producer,
        version,
        replace(save.layout, zero_stage=int(stage)),
        _precision(save, stored),
        frozen_excluded=stage >= 2 and first.flats is not None and first.frozen_shapes is None,
        ranks=[model.state for model in save.models],
        dp_clients={(mp, dp): model.read_client_state for mp, dp, model in rank_models},
        doubts=save.doubts + stored.doubts,
        warnings=list(save.warnings),
        left_out={str(key): error for model in save.models for key, error in model.left_out.items()},
        module_versions=first.module_versions,
        files=[
            *dict.fromkeys(model.path for model in save.models if model.path != save.folder.path),
            *save.folder.expert_optimizers.values(),
            *(model.path for _, _, model in rank_models),
            *(shard.path for shards in save.shards for shard in shards),
            *stored.files,
        ],
    )


def _precision(save: RankFiles, stored: ModuleValues) -> str:
    """The type of most of the weights."""
    buffers = {name for model in save.models for name in model.buffer_names}
    sizes: Counter[str] = Counter()
    for name, values in stored.values.items():
        if isinstance(value := values.get(0), StoredTensor) and value.dtype in FLOATS and name not in buffers:
            sizes[value.dtype] += prod(value.shape) + 1
    if sizes:
        return sizes.most_common(1)[0][0]
    config = save.models[0].config
    enabled = {
        key for key in ("bf16", "bfloat16", "fp16") if isinstance(config.get(key), dict) and config[key].get("enabled")
    }
    return "float16" if "fp16" in enabled else "bfloat16" if enabled else "float32"


def model_dtype(index: Index, stored: ModuleValues, name: str) -> str:
    value = next(iter(stored.values.get(name, {}).values()), None)
    return value.dtype if isinstance(value, StoredTensor) else index.precision
