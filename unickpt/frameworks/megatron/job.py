"""What a running Megatron-DeepSpeed job needs beyond the engine. Megatron is never imported from here."""

import sys
from typing import Any

from unickpt.core.index import Index
from unickpt.errors import ModelMismatchError
from unickpt.frameworks.megatron import preset as megatron
from unickpt.sharding.rules import Rules


def _live_args() -> dict[str, Any] | None:
    args = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
    return vars(args) if hasattr(args, "padded_vocab_size") else None


def live_preset(index: Index) -> Rules:
    """Raises if the job would read the fused QKV weights in another order than they were trained in."""
    live, saved = _live_args(), megatron.saved_args(index.client_state)
    if live and saved and megatron.has_qkv_blocks(live) != megatron.has_qkv_blocks(saved):
        side = "after" if megatron.has_qkv_blocks(saved) else "before"
        raise ModelMismatchError(
            f"{index.path}: was saved by a Megatron-DeepSpeed from {side} commit 676a482c (December 2024), which "
            "changed the order of the rows of query_key_value. This job runs one from the other side of it, and would "
            "scramble them. Resume with the version that saved it."
        )
    return megatron.preset(live, None) if live else Rules()


def extend_random_states(index: Index, client: dict[Any, Any], dp: int) -> None:
    """With --data-parallel-random-init Megatron wants a state for every DP rank. New ranks keep their seeds'.

    Every rank calls this.
    """
    live, states = _live_args(), client.get("rng_state")
    if live and live.get("data_parallel_random_init") and isinstance(states, list) and index.layout.dp < dp:
        states += sys.modules["megatron.checkpointing"].get_rng_state()[len(states) :]


def padding_note(index: Index, name: str, saved_rows: int, rows: int, tp: int) -> str | None:
    args = megatron.saved_args(index.client_state)
    before = int(args["padded_vocab_size"]) if args else saved_rows
    if before == rows:
        return None if saved_rows >= rows else f"The checkpoint lacks the padding rows of {name}. They are zeros now."
    if before % tp:
        remedy = f"No --make-vocab-size-divisible-by keeps that size at TP{tp}; a TP that divides {before} can."
    else:
        remedy = f"To keep the size, launch Megatron with --make-vocab-size-divisible-by {before // tp}."
    return (
        f"The padded vocabulary of {name} changes from {before} to {rows} rows. Where padding takes part in the "
        f"softmax, the loss shifts. {remedy}"
    )
