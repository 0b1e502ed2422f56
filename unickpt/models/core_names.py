"""Between the keys of Megatron-Core's files and the canonical names, which have each layer and expert apart."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from unickpt.core.edits import replace_tensors
from unickpt.core.index import Index
from unickpt.core.placement import Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import stack, unstack
from unickpt.models import tables
from unickpt.models.canonical import make_translation_error
from unickpt.models.catalog import EXPERT, IN_LAYER, MTP, Catalog, Member
from unickpt.models.core_keys import FINAL_NORM, LAYERS, parse_key
from unickpt.models.core_layers import HYBRID_NORM, Layers

_CANONICAL = re.compile(r"layers\.([0-9]+)\.(?:mlp\.experts\.([0-9]+)\.)?(.+)")
_MLP_NORM = "pre_mlp_layernorm"


def count_layers(index: Index, layers: Layers) -> tuple[int, int]:
    """The model's, and its MTP layers."""
    keys = [(parse_key(name), tensor) for name, tensor in index.tensors.items()]
    counts = [
        max(
            (sum(t.shape[:1]) if key.layer is None else key.layer + 1 for key, t in keys if key.block == block),
            default=0,
        )
        for block in ("decoder", "mtp")
    ]
    return counts[0] // (2 if layers == "hybrid" else 1), counts[1]


def list_unknown_keys(index: Index, catalog: Catalog) -> list[str]:
    return [name for name in index.tensors if not parse_key(name).find(catalog)]


def from_core(index: Index, catalog: Catalog, layers: Layers) -> Index:
    """None of its keys may be unknown."""
    depth, parts = count_layers(index, layers)[0], dict[str, list[Tensor]]()
    for name, tensor in index.tensors.items():
        key = parse_key(name)
        member = key.find(catalog)
        assert member
        if key.block == "decoder" and key.layer is None:
            held = dict(enumerate(_unstack(tensor)))
        else:
            layer = key.layer or 0
            held = {depth + layer if key.block == "mtp" else layer // (2 if layers == "hybrid" else 1): tensor}
        parts[name] = [
            replace(each, name=member.name.format(layer=layer, expert=expert))
            for layer, whole in held.items()
            for expert, each in enumerate(_unstack(whole) if EXPERT in member.name else [whole])
        ]
    if len({each.name for own in parts.values() for each in own}) < sum(map(len, parts.values())):
        raise make_translation_error(index, "it holds a tensor twice, under the names of two specs or in two layers")
    return replace_tensors(index, parts)


def _unstack(tensor: Tensor) -> Iterator[Tensor]:
    for views in zip(*map(unstack, tensor.states.values()), strict=True):
        yield replace(tensor, states=dict(zip(tensor.states, views, strict=True)), placement=Placement())


def find_member(name: str, catalog: Catalog) -> tuple[Member | None, int | None, int | None]:
    """What a canonical name stands for, with its layer and its expert."""
    if not (match := _CANONICAL.fullmatch(name)):
        return catalog.members.get(name), None, None
    template = IN_LAYER + (f"mlp.experts.{EXPERT}." if match[2] else "") + match[3]
    return catalog.members.get(template), int(match[1]), int(match[2]) if match[2] else None


def to_core(index: Index, catalog: Catalog, layers: Layers, depth: int) -> Index:
    """A norm gets the key that Transformer Engine's layers have in a dense GPT. All names have to be known."""
    places = {name: find_member(name, catalog) for name in index.tensors}
    present = {(member.module.core, layer) for member, layer, _ in places.values() if member}
    grids: dict[str, dict[tuple[int, ...], Tensor]] = defaultdict(dict)
    for name, (member, layer, expert) in places.items():
        assert member
        hosts = (h for h in member.module.fused_into if (h, layer) in present or member.module.core == _MLP_NORM)
        key = _make_key(member._replace(host=next(hosts, None)), layer, catalog, layers, depth)
        is_stacked = layers == "stacked" and layer is not None and layer < depth
        grids[key][tuple(n for n in (layer if is_stacked else None, expert) if n is not None)] = index.tensors[name]
    settings, replacements = tables.list_group_settings(index), dict[str, list[Tensor]]()
    for key, grid in grids.items():
        parts = [grid[at] for at in sorted(grid)]
        like, counts = tables.require_alike(index, parts, settings), [n + 1 for n in max(grid)]
        states = {
            state: _stack([each.states.get(state, each.weight) for each in parts], counts) for state in like.states
        }
        whole = replace(like, name=key, states={state: replace(view, name=key) for state, view in states.items()})
        whole = replace(whole, placement=Placement()) if counts else whole
        replacements |= {part.name: [] for part in parts} | {parts[0].name: [whole]}
    return replace_tensors(index, replacements)


def _stack(views: list[View], counts: list[int]) -> View:
    views = tables.to_one_type(views)
    for count in reversed(counts):
        views = [stack(views[at : at + count]) for at in range(0, len(views), count)]
    (whole,) = views
    return whole


def _make_key(member: Member, layer: int | None, catalog: Catalog, layers: Layers, depth: int) -> str:
    if layer is None:
        return member.key.replace(FINAL_NORM, HYBRID_NORM) if layers == "hybrid" else member.key
    half = catalog.positions[member.module.core] >= catalog.positions[_MLP_NORM]
    if member.module.is_of_mtp:
        return f"mtp.layers.{layer - depth}.{member.key.removeprefix(MTP)}"
    if layer >= depth:
        inner = f"mtp_model_layer.layers.{half:d}" if layers == "hybrid" else "transformer_layer"
        return f"mtp.layers.{layer - depth}.{inner}.{member.key}"
    number = {"stacked": "", "separate": f"{layer}.", "hybrid": f"{2 * layer + half}."}[layers]
    return f"{LAYERS}{number}{member.key}"
