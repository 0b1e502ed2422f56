"""The three ways in which Megatron-Core holds a GPT's layers, and the arguments that go with each."""

import re
from collections.abc import Collection
from typing import Any, Literal

from unickpt.models.catalog import Catalog, Settings, expand_by_layer

# `stacked`: one key for all layers. `separate`: a key has its layer's number. `hybrid`: `HybridModel`, in which
# attention and the MLP are a layer each.
Layers = Literal["stacked", "separate", "hybrid"]
PATTERN, HYBRID_NORM = "hybrid_layer_pattern", "decoder.final_norm."
_EXPERTS, _LINEAR = "moe_layer_freq", "linear_attention_freq"
_NUMBERED = re.compile(r"decoder\.layers\.[0-9]")


def detect_layers(keys: Collection[str]) -> Layers:
    if any(key.startswith(HYBRID_NORM) for key in keys):
        return "hybrid"
    return "separate" if any(map(_NUMBERED.match, keys)) else "stacked"


def can_stack(settings: Settings) -> bool:
    return all(settings[_EXPERTS]) and not any(settings[_LINEAR])


def choose_layers(settings: Settings, earlier: dict[str, Any]) -> Layers:
    """Those of the Megatron run that a model came from, by its arguments. Or else what the plain flags build."""
    if earlier.get(PATTERN):
        return "hybrid"
    return "stacked" if can_stack(settings) and not isinstance(earlier.get(_EXPERTS), list) else "separate"


def as_gpt_args(args: dict[str, Any], catalog: Catalog) -> dict[str, Any]:
    """A hybrid model's, for the GPT that computes the same. If there is none, they keep their pattern."""
    if not (pattern := args.get(PATTERN) or args.get("hybrid_override_pattern")):
        return args
    main, *predictions = str(pattern).replace("|", "").split("/")
    if not re.fullmatch(r"([*G][-E])+|(\+[-E])+", main) or set(predictions) - {main[-2:]}:
        return args | {PATTERN: pattern}
    found = {key: value for key, value in args.items() if key != PATTERN}
    for name, argument in catalog.arguments.items():
        if argument.layers and (value := args.get(name)) and value != argument.plain:
            found[name] = (expand_by_layer(argument, value, len(main)) if isinstance(value, int) else value)[::2]
    found |= {"num_layers": len(main) // 2, "mtp_num_layers": len(predictions), "multi_latent_attention": "+" in main}
    found |= {_EXPERTS: [int(kind == "E") for kind in main[1::2]], _LINEAR: [int(kind == "G") for kind in main[::2]]}
    found["experimental_attention_variant"] = "gdn" if "G" in main else False
    return found if "E" in main else found | {"num_experts": 1}


def make_layer_args(settings: Settings, layers: Layers, catalog: Catalog) -> dict[str, Any]:
    """With a None for each that the job must not have."""
    lists = {
        name: None if catalog.is_plain(name, settings[name]) else settings[name]
        for name, argument in catalog.arguments.items()
        if argument.layers
    }
    if layers != "hybrid":
        is_told = layers == "stacked" or lists[_LINEAR]  # any list keeps the layers apart
        experts = lists[_EXPERTS] or (1 if is_told else settings[_EXPERTS])
        return lists | {"num_layers": settings["num_layers"], PATTERN: None, _EXPERTS: experts}
    attention = "+" if settings["multi_latent_attention"] else "*"
    blocks = [
        ("G" if is_linear else attention) + ("E" if has_experts and settings["num_experts"] else "-")
        for is_linear, has_experts in zip(settings[_LINEAR], settings[_EXPERTS], strict=True)
    ]
    doubled = {name: values and [each for each in values for _ in range(2)] for name, values in lists.items()}
    own = {_EXPERTS: 1, _LINEAR: None, "experimental_attention_variant": None, "num_layers": 2 * len(blocks)}
    return doubled | own | {PATTERN: "".join(blocks) + f"/{blocks[-1]}" * (settings["mtp_num_layers"] or 0)}
