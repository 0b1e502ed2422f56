"""How PEFT names a LoRA model's tensors, and what its adapter_config.json means."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from unickpt.sharding.patterns import Pattern
from unickpt.storage import source

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VERL_META = "lora_train_meta.json"
PREFIX = "base_model.model."
_ADAPTER = re.compile(
    r"(?P<kept>\.lora_magnitude_vector)\.(?P<name>[^.]+)\.weight$"
    r"|(?P<also_kept>\.(?:lora_\w+|trainable_tokens_delta))\.(?!weight$|bias$)(?P<other_name>[^.]+)"
    r"|\.modules_to_save(?:(?=\.(?:weight|bias)$)|\.(?P<copy_name>[^.]+))"
)
_OWN = re.compile(r"\.(lora_\w+|trainable_tokens_delta)(\.|$)")
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(?:embedding_([AB])|([AB])\.weight|magnitude_vector)")
_BASE_LAYER = re.compile(r"\.base_layer(?=\.)")
LENGTHS = "magnitude"
_REPLACED = re.compile(r"\.(original_module|trainable_tokens_original)\.")
# Every other key changes how the adapter acts on its base, once it is set.
_UNDERSTOOD = frozenset(
    """task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode r target_modules
    exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights
    layers_to_transform layers_pattern rank_pattern alpha_pattern megatron_core loftq_config eva_config corda_config
    qalora_group_size runtime_config ensure_weight_tying use_dora target_parameters""".split()
)
WITH_OTHER_RANKS = ("target_parameters", "use_bdlora")  # their factors are stacked
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class Key(NamedTuple):
    """A tensor's key in an adapter's file, which leaves the adapter's name out."""

    saved: str
    adapter: str | None


def parse_key(name: str) -> Key:
    if not (match := _ADAPTER.search(name)):
        return Key(name, None)
    saved = name[: match.start()] + (match["kept"] or match["also_kept"] or "") + name[match.end() :]
    return Key(saved, match["name"] or match["other_name"] or match["copy_name"])


def to_parameter_name(key: str, adapter: str, config: dict[str, Any]) -> str:
    """The reverse of `parse_key`."""
    if match := _OWN.search(key):
        ending = ".weight" if match[1] == "lora_magnitude_vector" else key[match.end(1) :]
        return f"{key[: match.end(1)]}.{adapter}{ending}"
    for module in config.get("modules_to_save") or ():
        if f"{module}." in key:
            return key.replace(f"{module}.", f"{module}.modules_to_save.{adapter}.", 1)
    return key


def list_named_adapters(folder: str) -> list[str]:
    names = source.list_folder(folder).folders
    return [name for name in names if not name.startswith(".") and source.exists(f"{folder}/{name}/{ADAPTER_CONFIG}")]


def is_adapters_own(name: str) -> bool:
    return bool(_OWN.search(name))


def is_replaced(name: str) -> bool:
    """Whether it is the unused original of one of the `modules_to_save`."""
    return bool(_REPLACED.search(name))


def is_module_to_save(config: dict[str, Any], key: str) -> bool:
    return any(f"{module}." in key for module in config.get("modules_to_save") or ())


def to_base_name(key: str) -> str:
    """The name in the model without its adapter."""
    return _BASE_LAYER.sub("", key.removeprefix(PREFIX))


class Factor(NamedTuple):
    """One of the two matrices whose product is added to a module's weight."""

    module: str
    side: str  # A, B, or DoRA's LENGTHS
    is_of_embedding: bool
    depth: int  # a module with several adapted parameters is wrapped once for each


def parse_factor(key: str) -> Factor | None:
    match = _FACTOR.fullmatch(key.removeprefix(PREFIX))
    return match and Factor(match[1], match[3] or match[4] or LENGTHS, bool(match[3]), match[2].count("."))


def get_rank(config: dict[str, Any], module: str) -> Any:
    return _for_module(config.get("rank_pattern"), module, config["r"])


def compute_scaling(config: dict[str, Any], module: str) -> float:
    alpha, rank = _for_module(config.get("alpha_pattern"), module, config["lora_alpha"]), get_rank(config, module)
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    found = (
        value
        for key, value in (patterns or {}).items()
        if Pattern(rf"(.*\.)?({key})", ADAPTER_CONFIG).matches(module, whole=True)
    )
    return next(found, default)


def list_unmergeable(config: dict[str, Any], has_own_base: bool) -> Iterator[str]:
    """The settings under which the model is not its base plus the scaled products."""
    yield from (f"{key}={value!r}" for key, value in config.items() if value and key not in _UNDERSTOOD)
    if (init := config.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE and not has_own_base:
        yield f"init_lora_weights={init!r}, which changes the frozen weights, and the run did not save them"
