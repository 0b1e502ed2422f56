"""The order of `named_parameters()` in Megatron-Core's GPT, told from the keys under which it saves them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from unickpt.core.geometry import Shape
from unickpt.models.catalog import Catalog, Member
from unickpt.models.core_keys import EXPERTS, LOCAL_NORMS, count_stacked_dims, is_buffer, is_expert, parse_key

# Transformer Engine's grouped experts list each weight with its bias. Its early releases had all weights first.
ExpertOrder = Literal["sequential", "grouped", "grouped, weights first"]


class Spec(NamedTuple):
    """Which layers a job was built of."""

    is_local: bool  # or Transformer Engine's
    experts: ExpertOrder


class Parameter(NamedTuple):
    """One of the model's, before TP shards it."""

    keys: tuple[str, ...]  # several if the files have its blocks apart
    at: tuple[int, ...] = ()  # its layer and its expert, as far as the saved tensor stacks them

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def expert(self) -> int | None:
        return self.at[-1] if is_expert(self.key) else None


class Modules(NamedTuple):
    """A model's parameters, in order."""

    first: list[Parameter]
    layers: list[list[Parameter]]
    final_norm: list[Parameter]
    mtp_layers: list[list[Parameter]]
    last: list[Parameter]


def list_likely_specs(args: Mapping[str, object]) -> list[Spec]:
    """The one that the arguments tell comes first. A job can be given a spec of its own."""
    is_local = args.get("transformer_impl") == "local"
    orders: list[ExpertOrder] = ["grouped", "grouped, weights first"]
    orders.insert(2 if args.get("moe_grouped_gemm") and not is_local else 0, "sequential")
    return [Spec(local, order) for local in (is_local, not is_local) for order in orders]


def list_unknown_keys(keys: Iterable[str], catalog: Catalog) -> list[str]:
    return [key for key in keys if not (parse_key(key).find(catalog) or is_buffer(key, catalog))]


def list_modules(shapes: Mapping[str, Shape], spec: Spec, catalog: Catalog) -> Modules:
    """None of the keys may be unknown."""
    # By the block and the layer, then by the position: the key of each of the parameter's blocks.
    units: dict[tuple[str, int], dict[tuple[int, ...], dict[int, Parameter]]] = defaultdict(lambda: defaultdict(dict))
    first_in_layer = catalog.positions["input_layernorm"]
    for key, shape in shapes.items():
        parts = parse_key(key)
        if not (member := parts.find(catalog)) or member.kind in member.module.buffers:
            continue
        place, block = _locate(member, spec, catalog), member.module.kinds.index(member.kind)
        if parts.block == "model":
            name = "first" if place[0] < first_in_layer else "norm" if key.startswith("decoder.") else "last"
            units[name, 0][place][block] = Parameter((key,))
            continue
        part = (-1 if place[0] < first_in_layer else 2) if member.module.is_of_mtp else parts.half
        for layer in range(shape[0]) if parts.layer is None else [parts.layer]:
            for expert in range(shape[count_stacked_dims(key) - 1]) if is_expert(key) else [None]:
                at = tuple(n for n in (layer if parts.layer is None else None, expert) if n is not None)
                position = (part, *_among_experts(place, expert, spec, catalog))
                units[parts.block, layer][position][block] = Parameter((key,), at)

    def collect(name: str) -> list[list[Parameter]]:
        own = (units[unit] for unit in sorted(units) if unit[0] == name)
        return [[_join_blocks(unit[position]) for position in sorted(unit)] for unit in own]

    first, norm, last = ([each for unit in collect(name) for each in unit] for name in ("first", "norm", "last"))
    return Modules(first, collect("decoder"), norm, collect("mtp"), last)


def _join_blocks(blocks: dict[int, Parameter]) -> Parameter:
    return Parameter(tuple(blocks[at].key for at in sorted(blocks)), next(iter(blocks.values())).at)


def _locate(member: Member, spec: Spec, catalog: Catalog) -> tuple[int, int]:
    """Its module's position, and its own in that."""
    kinds = [kind.partition(".")[0] for kind in member.module.kinds]
    own = kinds.index(member.kind.partition(".")[0])
    is_really_fused = member.host not in LOCAL_NORMS.values() or not spec.is_local
    if member.host and is_really_fused:
        return catalog.positions[member.host], own - len(kinds)
    return catalog.modules.index(member.module), own


def _among_experts(place: tuple[int, int], expert: int | None, spec: Spec, catalog: Catalog) -> tuple[int, ...]:
    if expert is None:
        return place
    if spec.experts == "sequential":
        return catalog.positions[f"{EXPERTS}linear_fc1"], expert, *place
    return (place[0], expert, place[1]) if spec.experts == "grouped" else (*place, expert)
