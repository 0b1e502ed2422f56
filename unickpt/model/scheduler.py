"""A scheduler's state lists values by parameter group, so it has to follow the groups to a new layout."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from unickpt.model.index import Group, Index

# Of torch's and DeepSpeed's schedulers. Going by length alone would also catch lists such as `milestones`.
_BY_GROUP = frozenset("base_lrs _last_lr lr_lambdas max_lrs min_lrs base_momentums max_momentums base_values".split())
_NESTED = "_schedulers"
_DEEPEST = 8


def for_groups(index: Index, groups: Sequence[Group], mp: int = 0) -> Any:
    """Rank `mp`'s scheduler state, for an optimizer whose groups hold these names."""
    if not index.ranks:
        return None
    own = index.ranks[mp].engine.get("lr_scheduler")
    tp = max(len(index.ranks) // max(len(index.stage_groups), 1), 1)
    places: dict[str, tuple[int, int]] = {}
    for stage, saved_groups in enumerate(index.stage_groups):
        for position, group in enumerate(saved_groups):
            for name in group.names:
                places.setdefault(name, (stage, position))
    origins = [next((places[name] for name in group.names if name in places), None) for group in groups]
    if not origins or len(index.ranks) < len(index.stage_groups):
        return own
    stage_states = [index.ranks[stage * tp].engine.get("lr_scheduler") for stage in range(len(index.stage_groups))]
    counts = [len(saved_groups) for saved_groups in index.stage_groups]
    # A group that the checkpoint does not know, such as one of frozen parameters, keeps its position.
    resolved = [origin or (0, position) for position, origin in enumerate(origins)]
    return _regroup(own, stage_states, counts, resolved, 0) if counts else own


def _regroup(state: Any, stage_states: list[Any], counts: list[int], origins: list[tuple[int, int]], depth: int) -> Any:
    if not all(isinstance(each, dict) for each in (state, *stage_states)) or depth > _DEEPEST:
        return state
    result = OrderedDict(state) if isinstance(state, OrderedDict) else dict(state)
    for key, value in state.items():
        lists = [each.get(key) for each in stage_states]
        if not all(isinstance(each, list) for each in (value, *lists)):
            continue
        if key == _NESTED and len(value) <= _DEEPEST and all(len(each) == len(value) for each in lists):
            result[key] = [
                _regroup(inner, [each[at] for each in lists], counts, origins, depth + 1)
                for at, inner in enumerate(value)
            ]
        elif key in _BY_GROUP and list(map(len, lists)) == counts and all(at < counts[stage] for stage, at in origins):
            result[key] = [lists[stage][at] for stage, at in origins]
    return result
