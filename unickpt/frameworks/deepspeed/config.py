"""The DeepSpeed configuration that a checkpoint records, and how its Muon marks a group."""

from math import prod
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.errors import counted
from unickpt.frameworks.deepspeed.info import get_deepspeed_info

PRECISIONS = {"fp16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}  # by the key that switches each on
MOMENTUM = "momentum_buffer"


def get_saved_config(index: Index) -> dict[str, Any]:
    """The configuration; empty if the job gave it as a path."""
    return fields(index.training.value("ds_config"))


def get_zero_options(index: Index) -> dict[str, Any]:
    return (
        fields(config.get("zero_optimization"))
        if (config := get_saved_config(index))
        else get_deepspeed_info(index).inferred_options
    )


def get_precision(config: dict[str, Any]) -> str:
    return next((name for key, name in PRECISIONS.items() if fields(config.get(key)).get("enabled")), "float32")


def is_offloaded(config: dict[str, Any]) -> bool:
    """Whether the optimizer runs on the CPU."""
    zero = fields(config.get("zero_optimization"))
    return bool(fields(zero.get("offload_optimizer")).get("device") == "cpu" or zero.get("cpu_offload"))


def compute_global_batch_size(index: Index) -> int | None:
    """The global batch size, if the configuration was saved and gives it."""
    config = get_saved_config(index)
    factors = [config.get("train_batch_size")]
    if factors == [None]:
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        factors = [config.get(keys[0]), config.get(keys[1], 1), index.layout.dp]
    sizes = [factor for factor in factors if type(factor) is int and 0 < factor < 2**40]
    return prod(sizes) if sizes == factors else None


def describe_batch_change(before: int, micro: int, dp: int) -> str:
    """How a job on `dp` ranks keeps its global batch size."""
    steps, rest = divmod(before, micro * dp)
    if not rest:
        return (
            f"To keep the global batch size {before} at micro-batch {micro}, accumulate over {counted(steps, 'step')}."
        )
    remedy = (
        "choose another DP, or let it change"
        if before % dp
        else f"choose a micro-batch size that divides {before // dp}"
    )
    return f"The global batch size {before} no longer divides into DP{dp} x micro-batch {micro}: {remedy}."


def is_whole_matrix_group(options: dict[str, Any]) -> bool:
    """Whether it is Muon's, which under ZeRO-1 and 2 without offload keeps each matrix that a partition touches."""
    return options.get("use_muon") is True
