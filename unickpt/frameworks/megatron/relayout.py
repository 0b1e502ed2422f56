"""What Megatron-DeepSpeed reads beside the engine's state, for the new layout."""

from dataclasses import replace
from typing import Any

import numpy as np

from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, fields
from unickpt.formats.deepspeed.write.target import ZeroTarget, cannot_reshape
from unickpt.frameworks.megatron.preset import OWN_MULTIPLE, saved_args
from unickpt.frameworks.transformer_engine.encodings import values_of

ITERATION_FILE = "latest_checkpointed_iteration.txt"

_MULTIPLE = "make_vocab_size_divisible_by"
_PHILOX_SIZES = (16, 816)  # both end with the seed and the offset
_MERSENNE_SIZE = 5056
_MERSENNE_WORDS = 624
# Distances between the seeds of stages, DP ranks and trackers, so that no two ranks get the same.
_STAGE, _DP_RANK, _TRACKER = 1 << 20, 1 << 10, 1 << 30


def client_state(
    index: Index, target: ZeroTarget, client: dict[Any, Any], place: tuple[int, int], rows: int | None
) -> Any:
    """`place` is the stage and the TP rank, and `rows` the padded vocabulary."""
    args, layout = saved_args(client), target.layout
    if args is None:
        return client
    changes = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "transformer_pipeline_model_parallel_size": layout.pp,
        "data_parallel_size": layout.dp,
        "world_size": layout.tp * layout.pp * layout.dp,
        "moe_expert_parallel_size": target.wanted.ep,
        "zero_stage": layout.zero_stage,
        "padded_vocab_size": rows,
    }
    state = args | {key: value for key, value in changes.items() if key in args and value is not None}
    state = _with_multiple(state, target, is_recut=layout.tp != index.layout.tp)
    client = client | {"args": replace(client["args"], state=state)}
    if isinstance(client.get("rng_state"), list) and client["rng_state"]:
        client["rng_state"] = _random_states(index, target, client, place)
    return client


def _with_multiple(args: dict[str, Any], target: ZeroTarget, is_recut: bool) -> dict[str, Any]:
    """A multiple that keeps a size at one TP would blow it up at another, so the job's own is remembered."""
    if _MULTIPLE not in args:
        return args
    own = args.get(OWN_MULTIPLE, args[_MULTIPLE])
    if multiple := vocabulary_multiple(target):
        return args | {_MULTIPLE: multiple, OWN_MULTIPLE: own}
    return {key: value for key, value in args.items() if key != OWN_MULTIPLE} | {_MULTIPLE: own} if is_recut else args


def vocabulary_multiple(target: ZeroTarget) -> int | None:
    rows = target.wanted.padded_vocab_size
    return rows and rows // target.layout.tp


def _random_states(index: Index, target: ZeroTarget, client: dict[Any, Any], place: tuple[int, int]) -> list[Any]:
    """Ranks that had none get new ones from the run's seed and iteration, as Megatron's own universal resume does."""
    args, saved, (stage, tp_rank) = fields(client["args"]), client["rng_state"], place
    is_moved = (index.layout.tp, index.layout.pp) != (target.layout.tp, target.layout.pp)
    states = []
    for dp_rank in range(target.layout.dp if args.get("data_parallel_random_init") else 1):
        state = dict(saved[dp_rank % len(saved)])
        seed = int(args.get("seed") or 0) + int(client.get("iteration") or 0) + _STAGE * stage + _DP_RANK * dp_rank
        if is_moved or dp_rank >= len(saved):
            trackers = state["rng_tracker_states"].items()
            state["rng_tracker_states"] = {
                name: seeded(index, tracker, seed + _TRACKER * at + tp_rank)
                for at, (name, tracker) in enumerate(trackers, 1)
            }
        if index.layout.pp != target.layout.pp or dp_rank >= len(saved):
            state |= {key: seeded(index, state[key], seed) for key in ("torch_rng_state", "cuda_rng_state")}
        states.append(state)
    return states


def seeded(index: Index, state: Any, seed: int) -> StoredTensor:
    """A generator's state after `manual_seed`."""
    size, seed = state.span.size if isinstance(state, StoredTensor) else 0, seed % 2**63
    if size in _PHILOX_SIZES:
        return StoredTensor.of(np.append(values_of(state)[:-16], np.array([seed, 0], "<u8").view(np.uint8)))
    if size != _MERSENNE_SIZE:
        raise cannot_reshape(index, "its random state is from a device whose generator unickpt does not know")
    words = [seed % 2**32]
    for at in range(1, _MERSENNE_WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + at) % 2**32)
    data = np.zeros(size // 8, "<u8")
    data[: 3 + _MERSENNE_WORDS] = seed, 1 + (1 << 32), 0, *words  # then: one word left, is seeded, at word 0
    return StoredTensor.of(data.view(np.uint8))


def nested(module: dict[str, Any]) -> dict[str, Any]:
    """Without a pipeline it saves a dict for the language model, its parts, and the parts of its embedding."""
    root: dict[str, Any] = {}
    for name, value in module.items():
        depth = 3 if name.startswith("language_model.embedding.") else 2 if name.startswith("language_model.") else 1
        *owners, key = name.split(".", depth)
        node = root
        for owner in owners:
            node = node.setdefault(owner, {})
        node[key] = value
    return root
