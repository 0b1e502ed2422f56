"""A LoRA run as one model. The sums are views, so they are computed block by block as they are written."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from unickpt.core.dtypes import FLOATS
from unickpt.core.placement import MASTER, Placement
from unickpt.core.rearranging import plus_product, transpose
from unickpt.core.tensor import Tensor
from unickpt.core.view import Product, View
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, listed
from unickpt.frameworks.huggingface import peft
from unickpt.translation.adapter import Adapter


def _unmergeable(adapter: Adapter, causes: list[str]) -> UnsupportedCheckpointError:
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
        raise _unmergeable(adapter, causes)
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
    result = {}
    for factor in (factor for factor in factors if factor and factor.side == "A"):
        name, down, up = name_of(f"{factor.module}.weight"), factors[factor], factors[factor._replace(side="B")]
        if name not in weights:
            raise UsageError(
                f"{adapter.index.path}: adapts {name}, which neither it nor a base holds. Give --base, the folder of "
                "the model that the run began with."
            )
        weight = weights[name].unpadded(weights[name].weight_state)
        if len(down.shape) != 2 or weight.dtype not in FLOATS:
            raise _unmergeable(adapter, [f"{name}, which is {'quantised' if len(down.shape) == 2 else 'no matrix'}"])
        scale = peft.scaling_of(adapter.config, factor.module)
        is_flipped = factor.is_of_embedding or _is_flipped(
            adapter, weight, (up.shape[0], down.shape[1]), is_transposed(name)
        )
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


def _is_flipped(adapter: Adapter, weight: View, update: tuple[int, int], by_class: bool | None) -> bool:
    """PEFT sets `fan_in_fan_out` layer by layer, and saves only its last choice."""
    if update[0] != update[1]:
        return weight.shape == update[::-1] and by_class is not False
    return bool(adapter.config.get("fan_in_fan_out")) if by_class is None else by_class
