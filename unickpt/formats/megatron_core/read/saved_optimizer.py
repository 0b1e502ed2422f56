"""The optimizer as Megatron-Core's files have it, before anything is matched with the model."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unickpt.core.objects import StoredTensor, as_count, fields
from unickpt.core.optimizer_state import STEP
from unickpt.core.view import View
from unickpt.frameworks.megatron.dist_checkpoint import SHARDING_TYPE, SINGLE
from unickpt.models.core_groups import FOR_EXPERTS

_KEY = re.compile(r"((?:chained_[0-9]+\.)*)optimizer\.(?:distributed\.dp_group_idx_([0-9]+)\.(.+)|state\.(\w+)\.(.+))")
_BUCKET = re.compile(r"gbuf_idx_([0-9]+)\.dtype_(.+)\.bucket_idx_([0-9]+)\.(\w+)")
_SCALER = "grad_scaler"


class Buffer(NamedTuple):
    """The parameters of one type in one model chunk on one rank, flattened."""

    dtype: str  # as the release spells it
    buckets: dict[int, dict[str, View]]  # each state of each
    is_joined: bool = False  # its one entry is all the buckets end to end


@dataclass
class Chained:
    """One of the optimizers that a job chains, with each model-parallel rank's buffers."""

    ranks: dict[int, dict[int, Buffer]] = field(default_factory=lambda: defaultdict(dict))
    is_for_experts: bool = False


@dataclass
class DistributedOptimizerState:
    """It has either `chain` or `states`."""

    sharding: str | None = None
    groups: list[dict[str, Any]] = field(default_factory=list)  # of every rank
    scaler: Any = None
    chain: dict[str, Chained] = field(default_factory=lambda: defaultdict(Chained))  # by the prefix of their keys
    states: dict[str, dict[str, View]] = field(default_factory=lambda: defaultdict(dict))  # by the model's keys

    @property
    def is_stock(self) -> bool:
        """Whether it is one of Megatron's optimizers, and not torch's own, saved through Megatron's library."""
        return bool(self.chain) or any("wd_mult" in group for group in self.groups)

    @property
    def rest(self) -> dict[str, Any]:
        """What stays in the client state."""
        return {key: value for key, value in ((SHARDING_TYPE, self.sharding), (_SCALER, self.scaler)) if value}

    def add_settings(self, saved: Any) -> None:
        """From the entry "optimizer" of a common state, which for a chain has an entry for each of its members."""
        for part in list_members(saved):
            self.sharding = part.get(SHARDING_TYPE, self.sharding)
            self.scaler = part.get(_SCALER, self.scaler)
            self.add_groups(fields(part.get("optimizer", part)))

    def add_groups(self, inner: dict[str, Any]) -> bool:
        """Returns whether they are the experts'."""
        step = as_count(fields(inner.get("state")).get("common_step"))
        groups = [group if step is None else group | {STEP: step} for group in inner.get("param_groups", ())]
        self.groups += groups
        return any(group.get(FOR_EXPERTS) for group in groups)

    def add_gathered(self, prefix: str, rank: int, saved: dict[Any, Any]) -> None:
        """From what a DP group's first rank has gathered."""
        for number, by_dtype in saved.items():
            for dtype, states in by_dtype.items() if isinstance(number, int) else ():
                views = {name: View.of(name, t.shard) for name, t in states.items() if isinstance(t, StoredTensor)}
                self.chain[prefix].ranks[rank][number] = Buffer(repr(dtype), {0: views}, is_joined=True)

    def takes(self, key: str, value: Any) -> bool:
        """Adds a DCP's item, if it is the optimizer's."""
        if not (match := _KEY.fullmatch(key)):
            return False
        prefix, rank, item, state, name = match.groups()
        if state:
            self.states[name][state] = value
        elif bucket := _BUCKET.fullmatch(item):
            buffer = self.chain[prefix].ranks[int(rank)].setdefault(int(bucket[1]), Buffer(bucket[2], {}))
            buffer.buckets.setdefault(int(bucket[3]), {})[bucket[4]] = value
        elif item == f"optimizer{SINGLE}":
            self.chain[prefix].is_for_experts |= self.add_groups(value[0])
        elif item == f"param_state{SINGLE}":
            self.add_gathered(prefix, int(rank), value[0])
        elif item == f"{_SCALER}{SINGLE}":
            self.scaler = value[0]
        else:
            return item.startswith("per_bucket_numel")
        return True


def list_members(saved: Any) -> list[dict[Any, Any]]:
    if isinstance(saved, dict) and not all(type(key) is int for key in saved):
        return [saved]
    members = [saved[key] for key in sorted(saved)] if isinstance(saved, dict) else saved or []
    return [part for member in members for part in list_members(member)]
