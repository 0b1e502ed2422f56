"""Extra state and buffers, which each rank may have saved differently."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from unickpt.core.index import Index
from unickpt.core.names import state_dict_key
from unickpt.core.objects import fingerprint
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.transformer_engine.growth import is_fp8_state, needs_its_stages
from unickpt.frameworks.transformer_engine.merging import for_rank


def has_same_ranks(index: Index, target: ZeroTarget) -> bool:
    """Whether each rank that saved a model file of its own has a successor."""
    old, new = index.layout, target.layout
    return target.is_stage3 and (old.tp, old.pp, old.dp) == (new.tp, new.pp, new.dp)


def with_own_values(contents: dict[Any, Any], index: Index, target: ZeroTarget, mp: int, dp: int) -> dict[Any, Any]:
    """A model file's contents, with the buffers and the extra state that this DP rank saved."""
    if not has_same_ranks(index, target) or not (read := index.training.dp_modules.get((mp, dp))):
        return contents
    module = copy(contents["module"])
    module.update((key, value) for key, value in read().items() if key in module)
    return contents | {"module": module}


def require_extra_state(index: Index, target: ZeroTarget) -> None:
    """Raises if the target's ranks cannot be given the extra state that was saved."""
    old, new, saved = index.layout, target.layout, index.model.extra_state
    if old.tp != new.tp and (names := [n for n, each in saved.items() if not for_rank(each, 0, 1, index.path)[1]]):
        raise _refusal(index, f"its TP ranks saved different {listed(names, 3)}, which cannot be resharded")
    if old.pp != new.pp and (names := [n for n, each in saved.items() if needs_its_stages(each[0], index.path)]):
        raise _refusal(index, f"{listed(names, 3)}, from Transformer Engine 0.1 or 0.2, holds only for PP{old.pp}")
    if target.wanted.has_optimizer and not has_same_ranks(index, target) and (name := next(_by_dp_rank(index), None)):
        raise _refusal(index, f"its DP ranks saved different {name}, which only ZeRO-3 on the same ranks can keep")


def _by_dp_rank(index: Index) -> Iterator[str]:
    """The extra state that differs from DP rank 0's. FP8 scales are bounds, of which any rank's will do."""
    saved = index.model.extra_state
    names = [name for name, each in saved.items() if not is_fp8_state(each[0], index.path)]
    for (mp, _), read in index.training.dp_modules.items() if names else ():
        own = read()
        for name in (name for name in names if state_dict_key(name) in own):
            first, value = saved[name][mp % len(saved[name])], own[state_dict_key(name)]
            if fingerprint(first) != fingerprint(value) and not for_rank([first, value], 0, 1, index.path)[1]:
                yield name


def _refusal(index: Index, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: {cause}. With --extra-state drop, FP8 scales are reset, and all ranks get the first rank's "
        "other extra state."
    )
