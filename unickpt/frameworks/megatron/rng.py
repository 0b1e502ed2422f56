"""Each rank's random state, for ranks that the saving job did not have."""

from typing import Any

import numpy as np

from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.objects import StoredTensor, fields
from unickpt.errors import cannot_reshape
from unickpt.transfer.values import read_values

_PHILOX_SIZES = (16, 816)  # both end with the seed and the offset
_MERSENNE_SIZE = 5056
_MERSENNE_WORDS = 624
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


def seed_state(path: str, state: Any, seed: int) -> StoredTensor:
    """A generator's state after `manual_seed`."""
    size, seed = state.span.size if isinstance(state, StoredTensor) else 0, seed % 2**63
    if size in _PHILOX_SIZES:
        return StoredTensor.of(np.append(read_values(state)[:-16], np.array([seed, 0], "<u8").view(np.uint8)))
    if size != _MERSENNE_SIZE:
        raise cannot_reshape(path, "its random state is from a device whose generator unickpt does not know")
    words = np.random.RandomState(seed % 2**32).get_state(legacy=False)["state"]["key"].tolist()
    data = np.zeros(size // 8, "<u8")
    data[: 3 + _MERSENNE_WORDS] = seed, 1 + (1 << 32), 0, *words  # then: one word left, is seeded, at word 0
    return StoredTensor.of(data.view(np.uint8))
