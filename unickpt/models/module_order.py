"""The order of `named_parameters()` in Megatron-Core's GPT, told from the keys under which it saves them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from unickpt.core.geometry import Shape
from unickpt.models.modules import MODULES
from unickpt.models.schemes import EMBEDDING, HEAD, POSITIONS

LAYERS = "decoder.layers."
EXPERTS = "mlp.experts.experts."
# The local layers save their norms under the names of Transformer Engine's, which are part of the next linear layer.
FUSED_NORMS = {f"{each.core}.": each.fused for each in MODULES if each.fused}
_MODULES = [each.core for each in MODULES]
_KINDS = ["layer_norm_weight", "layer_norm_bias", "weight", "bias", "softmax_offset", "gate_weight"]
_FIRST, _LAST = (EMBEDDING, POSITIONS), ("decoder.final_layernorm.weight", "decoder.final_layernorm.bias", HEAD)
_BUFFERS = (".expert_bias", ".inv_freq", ".local_tokens_per_expert")
_IN_LAYER = re.compile(rf"{re.escape(LAYERS)}(?:([0-9]{{1,6}})\.)?(.+)")


class Spec(NamedTuple):
    """Which layers a job was built of."""

    is_local: bool  # or Transformer Engine's
    has_grouped_experts: bool


class Parameter(NamedTuple):
    """One of the model's, before TP shards it."""

    key: str
    at: tuple[int, ...]  # its layer and its expert, as far as the saved tensor stacks them

    @property
    def expert(self) -> int | None:
        return self.at[-1] if is_expert(self.key) else None


class Modules(NamedTuple):
    """A model's parameters, in order."""

    first: list[Parameter]
    layers: list[list[Parameter]]
    last: list[Parameter]


def is_expert(key: str) -> bool:
    return f".{EXPERTS}" in key


def is_linear_weight(key: str) -> bool:
    return ".linear_" in key and key.endswith(".weight")


def is_buffer(key: str) -> bool:
    return key.endswith(_BUFFERS)


def count_stacked_dims(key: str) -> int:
    """How many of a saved tensor's dimensions count layers and experts."""
    match = _IN_LAYER.fullmatch(key)
    return bool(match and match[1] is None) + is_expert(key)


def list_likely_specs(args: Mapping[str, object]) -> list[Spec]:
    """The one that the arguments tell comes first. A job can be given a spec of its own."""
    is_local, is_grouped = args.get("transformer_impl") == "local", bool(args.get("moe_grouped_gemm"))
    return [Spec(local, grouped) for local in (is_local, not is_local) for grouped in (is_grouped, not is_grouped)]


def list_unknown_keys(keys: Iterable[str]) -> list[str]:
    def is_known(key: str) -> bool:
        module, _, kind = match[2].rpartition(".") if (match := _IN_LAYER.fullmatch(key)) else ("", "", "")
        return (module in _MODULES and kind in _KINDS) or key in (*_FIRST, *_LAST) or is_buffer(key)

    return [key for key in keys if not is_known(key)]


def list_modules(shapes: Mapping[str, Shape], spec: Spec) -> Modules:
    """None of the keys may be unknown."""
    layers: dict[int, list[tuple[tuple[int, ...], Parameter]]] = defaultdict(list)
    for key, shape in shapes.items():
        if not (match := _IN_LAYER.fullmatch(key)) or is_buffer(key):
            continue
        is_stacked = match[1] is None
        for layer in range(shape[0]) if is_stacked else [int(match[1])]:
            for expert in [(n,) for n in range(shape[is_stacked])] if is_expert(key) else [()]:
                parameter = Parameter(key, ((layer,) if is_stacked else ()) + expert)
                layers[layer].append((_position(match[2], parameter.expert, spec), parameter))
    first, last = ([Parameter(key, ()) for key in keys if key in shapes] for keys in (_FIRST, _LAST))
    return Modules(first, [[parameter for _, parameter in sorted(layers[at])] for at in sorted(layers)], last)


def _position(name: str, expert: int | None, spec: Spec) -> tuple[int, ...]:
    for own, fused in FUSED_NORMS.items() if spec.is_local else ():
        name = name.replace(fused, own)
    module, _, kind = name.rpartition(".")
    place = _MODULES.index(module), _KINDS.index(kind)
    if expert is None or spec.has_grouped_experts:
        return *place, expert or 0
    return _MODULES.index(f"{EXPERTS}linear_fc1"), expert, *place
