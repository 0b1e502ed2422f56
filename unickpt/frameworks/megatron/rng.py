"""Each rank's random state, for ranks that the saving job did not have."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.objects import fields
from unickpt.training.seeds import seed_state

# Distances between the seeds of stages, DP ranks and trackers, so that no two ranks get the same.
_STAGE, _DP_RANK, _TRACKER = 1 << 20, 1 << 10, 1 << 30


def make_random_states(index: Index, new: Layout, client: dict[Any, Any], place: tuple[int, int]) -> list[Any]:
    """Each DP rank's state. New ones come from the seed and the iteration, as in Megatron's universal resume."""
    args, saved, (stage, tp_rank) = fields(client["args"]), client["rng_state"], place
    is_moved = (index.layout.tp, index.layout.pp) != (new.tp, new.pp)
    states = []
    for dp_rank in range(new.dp if args.get("data_parallel_random_init") else 1):
        state = dict(saved[dp_rank % len(saved)])
        seed = int(args.get("seed") or 0) + int(client.get("iteration") or 0) + _STAGE * stage + _DP_RANK * dp_rank
        if is_moved or dp_rank >= len(saved):
            trackers = state["rng_tracker_states"].items()
            state["rng_tracker_states"] = {
                name: seed_state(index.path, tracker, seed + _TRACKER * at + tp_rank)
                for at, (name, tracker) in enumerate(trackers, 1)
            }
        if index.layout.pp != new.pp or dp_rank >= len(saved):
            state |= {key: seed_state(index.path, state[key], seed) for key in ("torch_rng_state", "cuda_rng_state")}
        states.append(state)
    return states
