"""A LoRA run as one model. The sums are views, so they are computed block by block as they are written."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from unickpt.core.dtypes import FLOATS
from unickpt.core.placement import MASTER, Placement
from unickpt.core.rearranging import plus_product, transpose
from unickpt.core.tensor import Tensor
from unickpt.core.view import Product, View
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, listed
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import is_vocabulary
from unickpt.translation.adapter import Adapter

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def unmergeable(adapter: Adapter, causes: list[str]) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{adapter.index.path}: cannot be merged exactly, because of {listed(causes)}. Write the adapter with "
        "--to peft, and merge it with PEFT's merge_and_unload()."
    )


def plain_tensors(adapter: Adapter) -> dict[str, Tensor]:
    """What the run saved of the model itself, by its name without an adapter. Raises if no merge is exact."""
    has_own_base = any(".base_layer." in key for key in adapter.frozen)
    causes = list(peft.unmergeable(adapter.config, has_own_base))
    causes = causes or [key for key in adapter.learned if peft.is_adapters_own(key) and not peft.factor_of(key)]
    if causes:
        raise unmergeable(adapter, causes)
    tensors = adapter.frozen | adapter.learned
    return {peft.base_name(key): tensor for key, tensor in tensors.items() if not peft.is_adapters_own(key)}


def merged(
    adapter: Adapter,
    weights: Mapping[str, Tensor],
    name_of: Callable[[str], str],
    is_transposed: Callable[[str], bool | None],
) -> dict[str, Tensor]:
    """The adapted weights. `name_of` gives a name in `weights`; `is_transposed` is what the model's class tells."""
    factors = {peft.factor_of(key): tensor.weight for key, tensor in adapter.learned.items()}
    adapted = {name_of(f"{factor.module}.weight"): factor for factor in factors if factor and factor.side == "A"}
    _check_modules(adapter, adapted, weights)
    updates = {name: (factors[f._replace(side="B")].shape[0], factors[f].shape[-1]) for name, f in adapted.items()}
    # PEFT sets `fan_in_fan_out` layer by layer, and saves only its last choice. Layers that are not square show theirs.
    shown = {weights[n].shape != own for n, own in updates.items() if own[0] != own[1] and not is_vocabulary(n)}
    usual = shown.pop() if len(shown) == 1 else bool(adapter.config.get("fan_in_fan_out"))
    result = {}
    for name, factor in adapted.items():
        down, up = factors[factor], factors[factor._replace(side="B")]
        weight = weights[name].unpadded(weights[name].weight_state)
        if len(down.shape) != 2 or weight.dtype not in FLOATS:
            raise unmergeable(adapter, [f"{name}, which is {'quantised' if len(down.shape) == 2 else 'no matrix'}"])
        scale = peft.scaling_of(adapter.config, factor.module)
        is_flipped = factor.is_of_embedding or _is_flipped(weight, updates[name], is_transposed(name), usual)
        product = Product(transpose(down), transpose(up), scale) if is_flipped else Product(up, down, scale)
        try:
            states = {MASTER: plus_product(weight, product)}
        except ValueError as error:
            raise ModelMismatchError(
                f"{adapter.index.path}: was not trained on this base: {error}. Give the one that the run began with."
            ) from None
        result[name] = replace(
            weights[name], name=name, role="trained", states=states, placement=Placement(), working=None
        )
    return result


def _check_modules(adapter: Adapter, adapted: Collection[str], weights: Collection[str]) -> None:
    if lacking := [name for name in adapted if name not in weights]:
        raise UsageError(
            f"{adapter.index.path}: adapts {lacking[0]}, which neither it nor a base holds. Give --base, the folder of "
            "the model that the run began with. If that has other names in its files, use --to peft."
        )
    config, kinds = adapter.config, {_NUMBER.sub("", name) for name in adapted}
    targets = config.get("target_modules")
    is_everywhere = isinstance(targets, list) and not any(_NUMBER.search(f".{target}") for target in targets)
    if is_everywhere and config.get("layers_to_transform") is None and not config.get("exclude_modules"):
        if others := [name for name in weights if name not in adapted and _NUMBER.sub("", name) in kinds]:
            raise ModelMismatchError(
                f"{adapter.index.path}: was not trained on this base: it adapts every layer, but has nothing for "
                f"{listed(others, 3)}. Give the one that the run began with."
            )


def _is_flipped(weight: View, update: tuple[int, int], by_class: bool | None, usual: bool) -> bool:
    if update[0] != update[1]:
        return weight.shape == update[::-1] and by_class is not False
    return usual if by_class is None else by_class
