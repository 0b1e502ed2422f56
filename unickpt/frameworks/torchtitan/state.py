"""torchtitan's keys: the weights lie at the top level of a DCP, beside a flat optimizer and these."""

from dataclasses import dataclass
from typing import Any

from unickpt.core.objects import as_count, fields

OPTIMIZER, SCHEDULER, TRAIN_STATE, DATA_LOADER = "optimizer", "lr_scheduler", "train_state", "dataloader"


@dataclass(frozen=True)
class TitanKeys:
    """A detail: a DCP of this index gets torchtitan's keys."""

    heads: tuple[int, int] | None = None  # by which a fused QKV's weight is saved in parts, as 0.3 does


def get_step(client: dict[Any, Any]) -> int | None:
    state = fields(client.get(TRAIN_STATE))
    return as_count(state.get("step")) if state.keys() <= {"step", "ntokens_seen"} else None


def make_train_state(step: int) -> dict[str, int]:
    """For a run from another trainer, which has counted no tokens."""
    return {"step": step, "ntokens_seen": 0}
