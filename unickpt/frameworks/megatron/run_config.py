"""The settings of a job that has no `args`: Megatron-Bridge's, verl's, or one that uses the library alone."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from unickpt.core.geometry import round_up
from unickpt.core.objects import fields
from unickpt.frameworks.megatron.dist_checkpoint import RUN_CONFIG

TRANSFORMER_CONFIG = "transformer_config.json"
SETTINGS_FILES = (RUN_CONFIG, TRANSFORMER_CONFIG)  # the client state has their text, under these keys
UNRECORDED = "unrecorded_settings"  # the argument that lists them
_RENAMED = {
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
    "wide_residual": "wide_residual_num_streams",
}
_ACTIVATIONS = {(True, "silu"): "swiglu", (True, "quick_gelu"): "quick_geglu", (False, "squared_relu"): "squared_relu"}
_OF_OTHER_SECTIONS = {
    "optimizer": "use_distributed_optimizer use_precision_aware_optimizer store_param_remainders decoupled_lr "
    "apply_wd_to_qk_layernorm rmsnorm_weight_decay_mult loss_scale_window hysteresis min_loss_scale",
    "ddp": "overlap_grad_reduce fp8_param_gather fp4_param_gather",
    "train": "global_batch_size",
}


@lru_cache(maxsize=4)
def _parse(name: str, text: str) -> dict[str, Any]:
    import yaml

    try:
        tree = (
            yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if name == RUN_CONFIG else json.loads(text)
        )
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    tree = tree if name == RUN_CONFIG else {"model": tree}
    if not fields(fields(tree).get("model")):
        raise ValueError("it has no settings of a model")
    return dict(tree)


@lru_cache(maxsize=4)
def parse_args(name: str, text: str) -> dict[str, Any]:
    """What one of the `SETTINGS_FILES` tells, as Megatron-LM's arguments. Raises ValueError if it is none."""
    tree = _parse(name, text)
    args = {key: fields(tree.get(part)).get(key) for part, keys in _OF_OTHER_SECTIONS.items() for key in keys.split()}
    args["main_params_dtype"] = fields(fields(tree.get("optimizer")).get("main_params_dtype")).get("_target_")
    args["ddp_bucket_size"] = fields(tree.get("ddp")).get("bucket_size")
    model = fields(tree["model"].get("transformer")) | tree["model"]
    function = str(fields(model.get("activation_func")).get("_target_", ""))
    return {key: value for key, value in args.items() if value is not None} | make_model_args(model, function)


def make_model_args(model: Mapping[str, Any], activation: str) -> dict[str, Any]:
    """From the fields of a `TransformerConfig` and of its model, and its activation's name if that is known."""
    args = {_RENAMED.get(key, key): value for key, value in model.items() if isinstance(key, str) and _is_plain(value)}
    args |= {"wide_residual_num_streams": bool(model.get("wide_residual")), "group_query_attention": True}
    args.setdefault("tensor_model_parallel_size", 1)
    if "seq_length" in args:
        args.setdefault("max_position_embeddings", args["seq_length"])
    if "yarn_mscale" in args and None in (args["yarn_mscale"], args.get("yarn_mscale_all_dim")):
        args |= {"yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0}  # what Megatron takes then
    is_gated, function = bool(model.get("gated_linear_unit")), activation.rpartition(".")[2]
    if flag := _ACTIVATIONS.get((is_gated, function)):
        args[flag] = True
    elif is_gated or function != "gelu":
        args["other_activation"] = f"gated {function}" if is_gated else function
    args["untie_embeddings_and_output_weights"] = not model.get("share_embeddings_and_output_weights")
    told = {"activation": function, "tied": "share_embeddings_and_output_weights" in model}
    told |= dict.fromkeys(("rope_scaling", "rotary_percent"), "rotary_base" in model)
    multiple = (args.get("make_vocab_size_divisible_by") or 1) * args["tensor_model_parallel_size"]
    rows = round_up(args.get("vocab_size") or 0, multiple if args.get("should_pad_vocab") else 1)
    return args | {"padded_vocab_size": rows, UNRECORDED: [key for key, is_told in told.items() if not is_told]}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or isinstance(item, (bool, int, float, str)) for item in items)


def update_run_config(text: str, changes: Mapping[str, Mapping[str, Any]]) -> str:
    """With these values in its sections."""
    import yaml

    tree = _parse(RUN_CONFIG, text)
    return str(yaml.safe_dump(tree | {part: fields(tree.get(part)) | dict(own) for part, own in changes.items()}))
