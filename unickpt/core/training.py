"""The state of a run beside its tensors, as inert data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unickpt.core.objects import fields, fingerprint, number
from unickpt.core.optimizer_state import RankOptimizer
from unickpt.errors import listed

KEPT = "unickpt_translation"  # in the client state: a translation's configuration, and what the way back restores
SHARDING_INFO = "universal_checkpoint_info"  # in the trainer's own state


@dataclass(frozen=True)
class Group:
    """One of the optimizer's parameter groups."""

    options: dict[str, Any]
    names: list[str]


@dataclass(frozen=True)
class RankState:
    """What one model-parallel rank saved beside its tensors."""

    engine: dict[str, Any]  # the trainer's own: counters, scheduler, configuration
    client: dict[Any, Any]  # the user's

    def counter(self, key: str) -> int | None:
        value = number(self.engine.get(key))
        return value if isinstance(value, int) else None


@dataclass(frozen=True)
class Training:
    """The optimizer's groups and settings, and each rank's counters and client state."""

    optimizer: str = ""  # its kind, for people
    stage_groups: Sequence[list[Group]] = ()  # for each pipeline stage, as saved
    optimizer_state: Mapping[str, Any] = field(default_factory=dict)  # loss scaler, clipping
    ranks: Sequence[RankState] = ()
    dp_clients: Mapping[tuple[int, int], Callable[[], dict[Any, Any]]] = field(default_factory=dict)  # by (mp, dp > 0)
    dp_modules: Mapping[tuple[int, int], Callable[[], dict[str, Any]]] = field(default_factory=dict)  # own buffers
    rank_optimizer: Callable[[int, int, int], RankOptimizer | None] | None = None  # as saved, by MP, DP and EP rank
    is_by_position: bool = False  # the DP ranks share an optimizer whose state only a live job's groups can name

    def rank(self, mp: int = 0) -> RankState:
        return self.ranks[mp] if self.ranks else RankState({}, {})

    def value(self, key: str) -> Any:
        """An entry of the trainer's own state on rank 0."""
        return self.rank().engine.get(key)

    @property
    def steps(self) -> int | None:
        return self.rank().counter("global_steps")

    @property
    def scheduler(self) -> Any:
        return self.value("lr_scheduler")

    @property
    def client_state(self) -> dict[Any, Any]:
        return self.rank().client

    @property
    def loss_scaler(self) -> dict[str, Any]:
        return fields(self.optimizer_state.get("loss_scaler"))

    @property
    def steps_since_rescaling(self) -> int:
        """What torch's and Megatron's scalers count. DeepSpeed's notes the step of its last overflow."""
        saved = self.loss_scaler
        return int((saved.get("cur_iter", 0) - saved.get("last_overflow_iter", -1) - 1) % saved.get("scale_window", 1))

    @property
    def groups(self) -> list[Group]:
        """The groups of all stages as one list. A stage drops its empty groups, so positions do not identify them."""
        merged = [Group(group.options, list(group.names)) for groups in self.stage_groups[:1] for group in groups]
        marks = [fingerprint(group.options) for group in merged] if self.stage_groups[1:] else []
        for groups in self.stage_groups[1:]:
            position = 0
            for group in groups:
                if (wanted := fingerprint(group.options)) in marks[position:]:
                    position = marks.index(wanted, position)
                    merged[position].names[:] = dict.fromkeys(merged[position].names + group.names)
                else:
                    marks.insert(position, wanted)
                    merged.insert(position, Group(group.options, list(group.names)))
                position += 1
        return merged


def describe_per_rank_client_state(client: dict[Any, Any], others: Sequence[dict[Any, Any]]) -> list[str]:
    """A note for another layout, if the other ranks saved other values."""
    own = {key: fingerprint(value) for key, value in client.items() if others}
    if not (keys := [key for key in own if any(fingerprint(other.get(key)) != own[key] for other in others)]):
        return []
    return [
        f"Per-rank client state ({listed(keys)}), such as random state, does not carry over to another layout: each "
        "rank gets the nearest old rank's."
    ]
