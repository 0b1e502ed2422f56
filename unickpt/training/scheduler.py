"""A scheduler's state lists values by parameter group, so it has to follow the groups to a new layout."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence, Set
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, fields
from unickpt.core.training import Group

# Of torch's and DeepSpeed's schedulers. Going by length alone would also catch lists such as `milestones`.
_BY_GROUP = frozenset("base_lrs _last_lr lr_lambdas max_lrs min_lrs base_momentums max_momentums base_values".split())
_NESTED = "_schedulers"
_DEEPEST = 8
_Place = tuple[int, int]  # a stage, and a position among its groups


def is_scheduler_state(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("last_epoch", "last_batch_iteration", _NESTED))


def find_schedulers(client: dict[Any, Any], live: Any = None) -> list[Any]:
    """The schedulers' states that a job saved under a key of its own. verl has one in its `extra_state`.

    One of the job's own class is known by having just the keys of `live`, the state of the job's scheduler.
    """

    def is_meant(state: Any) -> bool:
        return is_scheduler_state(state) or (bool(own_keys) and fields(state).keys() == own_keys)

    own_keys = fields(live).keys()
    entries = [*client.items(), *fields(client.get("extra_state")).items()]
    found = [value if isinstance(value, list) else [value] for key, value in entries if "sched" in str(key).lower()]
    return [state for states in found if len(states) <= _DEEPEST for state in states if is_meant(state)]


def as_before_dcp(state: Any, depth: int = 0) -> Any:
    """DCP turns every key into a string, and MultiStepLR would never reach a milestone such as '30'."""
    if not isinstance(state, dict) or depth > _DEEPEST:
        return state
    milestones, repaired = state.get("milestones"), dict[str, Any]()
    if type(milestones) is dict and all(str(step).isdecimal() for step in milestones):
        counts = {int(step): count for step, count in milestones.items()}
        repaired["milestones"] = Inert(Global("collections", "Counter"), (counts,))
    if isinstance(state.get(_NESTED), list):
        repaired[_NESTED] = [as_before_dcp(link, depth + 1) for link in state[_NESTED]]
    return state | repaired if repaired else state


class NewGroup:
    """Stands for the value of a group that the checkpoint does not have, until the job's scheduler gives its own."""


def make_position_state(steps: int, groups: int) -> dict[str, Any]:
    """A state with nothing but the step, which most of torch's and DeepSpeed's schedulers load as it is."""
    return {
        "last_epoch": steps,
        "_step_count": steps + 1,
        "last_batch_iteration": steps - 1,
        "lr_lambdas": [None] * groups,
    }


def is_position(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == make_position_state(0, 0).keys()


def adapt_to_groups(index: Index, groups: Sequence[Group], mp: int = 0, live: Any = None) -> Any:
    """Rank `mp`'s scheduler state, for an optimizer whose groups hold these names. `live` is its scheduler's state."""
    if not index.training.ranks:
        return None
    own = index.training.ranks[mp].engine.get("lr_scheduler")
    tp = max(len(index.training.ranks) // max(len(index.training.stage_groups), 1), 1)
    places: dict[str, tuple[int, int]] = {}
    for stage, saved_groups in enumerate(index.training.stage_groups):
        for position, group in enumerate(saved_groups):
            for name in group.names:
                places.setdefault(name, (stage, position))
    origins = [next((places[name] for name in group.names if name in places), None) for group in groups]
    if not origins or len(index.training.ranks) < len(index.training.stage_groups):
        return own
    stage_states = [
        index.training.ranks[stage * tp].engine.get("lr_scheduler") for stage in range(len(index.training.stage_groups))
    ]
    counts = [len(saved_groups) for saved_groups in index.training.stage_groups]
    # A group of which the checkpoint names nothing, such as one of frozen parameters, keeps its position.
    unnamed = (
        {(0, at) for at, group in enumerate(index.training.stage_groups[0]) if not group.names} if counts else set()
    )
    resolved = [origin or ((0, at) if (0, at) in unnamed else None) for at, origin in enumerate(origins)]
    return (
        _regroup(own, stage_states, counts, resolved, _BY_GROUP | _own_keys(own, live, len(groups))) if counts else own
    )


def select_groups(state: Any, positions: range, groups: int) -> Any:
    """The part of a state over `groups` groups that belongs to those at `positions`."""
    return _regroup(state, [state], [groups], [(0, at) for at in positions], _BY_GROUP)


def _own_keys(saved: Any, live: Any, groups: int) -> set[str]:
    """A scheduler of the job's own shows its lists by group in that they follow the job's groups."""
    numbers = {
        k: v for k, v in fields(live).items() if isinstance(v, list) and all(isinstance(n, (int, float)) for n in v)
    }
    changed = {key for key, value in numbers.items() if len(value) == groups and value != fields(saved).get(key)}
    return {key for key in changed if "milestones" not in str(key)}


def find_lists_by_group(state: Any, live: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each such list in a saved state, with its counterpart in the state of the job's scheduler."""
    for key, value in state.items() if isinstance(state, dict) and isinstance(live, dict) else ():
        if isinstance(value, list) and isinstance(live.get(key), list):
            if key in _BY_GROUP or any(each is NewGroup for each in value):
                yield value, live[key]
            elif key == _NESTED:
                for inner, live_inner in zip(value, live[key], strict=False):
                    yield from find_lists_by_group(inner, live_inner)


def _regroup(
    state: Any, stage_states: list[Any], counts: list[int], origins: list[_Place | None], keys: Set[str], depth: int = 0
) -> Any:
    if not all(isinstance(each, dict) for each in (state, *stage_states)) or depth > _DEEPEST:
        return state
    result = OrderedDict(state) if isinstance(state, OrderedDict) else dict(state)
    for key, value in state.items():
        lists = [each.get(key) for each in stage_states]
        if not all(isinstance(each, list) for each in (value, *lists)):
            continue
        if key == _NESTED and len(value) <= _DEEPEST and all(len(each) == len(value) for each in lists):
            result[key] = [
                _regroup(inner, [each[at] for each in lists], counts, origins, _BY_GROUP, depth + 1)
                for at, inner in enumerate(value)
            ]
        elif key in keys and list(map(len, lists)) == counts:
            result[key] = [lists[origin[0]][origin[1]] if origin else NewGroup for origin in origins]
    return result
