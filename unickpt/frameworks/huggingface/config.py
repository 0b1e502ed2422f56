"""A model's config.json."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.core.objects import walk
from unickpt.errors import UsageError
from unickpt.storage import source

Config = dict[str, Any]
CONFIG = "config.json"
DIFFUSERS_CLASS = "_class_name"  # in place of a model_type
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel")
_COUNT = re.compile(r"(n|num)_\w*(layer|expert|block)s?|\w+_(layers|experts)|depths?")
_LAYER = re.compile(r"(?:\w+\.)?(?:layers|h)\.([0-9]{1,6})\.")
_EXPERT = re.compile(r"\.experts\.([0-9]{1,6})\.")
_OTHER_WIDTHS = ("embedding_size", "word_embed_proj_dim")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def is_vocabulary(name: str) -> bool:
    return bool(EMBEDDING.fullmatch(name) or HEAD.fullmatch(name))


def read_json(path: str) -> Config:
    try:
        parsed = source.read_json(path)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: is not valid JSON: {error}. Fix it, or copy it again.") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{path}: is not a configuration, which is one JSON object.")
    return parsed


def check_counts(config: Config, origin: str) -> None:
    """Raises for an absurd number of layers or experts, before anything loops over them."""
    for part, _ in walk(config):
        for key, value in part.items() if isinstance(part, dict) else ():
            counts = value if isinstance(value, list) else [value]
            if _COUNT.fullmatch(key) and any(type(count) is int and count > limits.LAYERS for count in counts):
                raise UsageError(
                    f"{origin}: {key} is {str(value)[:40]}, past unickpt's limit of {limits.LAYERS:,}. Fix the file."
                )


def get_architecture(config: Config) -> str | None:
    """The class that it names. Some releases saved a class that FSDP2 had wrapped under the wrapper's name."""
    classes = config.get("architectures")
    return str(classes[0]).removeprefix("FSDP") if isinstance(classes, list) and classes else None


def flatten_config(config: Config) -> Config:
    """With the rotary settings as keys of their own, as before transformers 5, and `rope_scaling` in one form."""
    if not (rope := config.get("rope_scaling") or config.get("rope_parameters")):
        return config
    scaling = {"rope_type" if key == "type" else key: value for key, value in rope.items() if key not in _ROPE_KEYS}
    own = {key: value for key, value in ((config.get("rope_parameters") or {}) | rope).items() if key in _ROPE_KEYS}
    return config | own | {"rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


def list_contradictions(config: Config, shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Where tensors contradict the keys that nearly all language models share. `shapes` are by the hub's names."""
    if "text_config" in config or config.get("is_encoder_decoder"):
        return
    widths = {shape[-1] for name, shape in shapes.items() if EMBEDDING.fullmatch(name) and shape}
    counts = {
        ("hidden_size", "n_embd"): max(widths, default=0) * config.keys().isdisjoint(_OTHER_WIDTHS),
        ("num_hidden_layers", "n_layer"): _count(_LAYER.match, shapes),
        ("num_local_experts", "num_experts"): _count(_EXPERT.search, shapes),
    }
    for keys, found in counts.items():
        yield from (f"{key} is {config[key]}, not {found}" for key in keys if found and config.get(key, found) != found)
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    rows = {shape[0] for name, shape in shapes.items() if name.endswith("self_attn.k_proj.weight")}
    if heads and kv_heads and len(rows) == 1:
        head = config.get("head_dim") or config.get("hidden_size", 0) // heads
        if head and rows != {kv_heads * head}:
            yield f"{kv_heads} KV heads of size {head} do not give the {rows.pop()} rows of k_proj"


def _count(find: Callable[[str], re.Match[str] | None], names: Mapping[str, Shape]) -> int:
    return max((int(match[1]) + 1 for match in map(find, names) if match), default=0)
