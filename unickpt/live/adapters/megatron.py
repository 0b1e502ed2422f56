"""What a running Megatron-DeepSpeed job needs beyond the engine. Megatron is never imported from here."""

import re
import sys
from typing import Any

from unickpt.core.index import Index
from unickpt.core.placement import Placement
from unickpt.errors import ModelMismatchError
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron
from unickpt.models.tp_rules import has_gate, make_preset_rules
from unickpt.sharding.patterns import Pattern
from unickpt.sharding.rules import Rule, Rules


def find_running_job() -> MegatronInfo | None:
    """The arguments of the Megatron job in this process, if there is one."""
    args = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
    return MegatronInfo(vars(args)) if hasattr(args, "padded_vocab_size") else None


def make_live_preset(index: Index) -> Rules:
    """The running job's placements. Raises if it would read QKV weights in another order than they were saved in."""
    live, saved = find_running_job(), get_megatron(index)
    if live and saved and live.has_qkv_blocks != saved.has_qkv_blocks:
        side = "after" if saved.has_qkv_blocks else "before"
        raise ModelMismatchError(
            f"{index.path}: was saved by a Megatron-DeepSpeed from {side} commit 676a482c (December 2024), which "
            "changed the order of the rows of query_key_value. This job runs one from the other side of it, and would "
            "scramble them. Resume with the version that saved it."
        )
    if not live:
        return Rules()
    preset = make_preset_rules(live, None)
    gated = [name for name, tensor in index.tensors.items() if has_gate(name, sum(tensor.shape[:1]), live)]
    rules = [Rule(Pattern(re.escape(name), preset.origin), Placement("split", blocks=(1, 1))) for name in gated]
    return Rules(preset.origin, (*rules, *preset.rules))


def extend_random_states(index: Index, client: dict[Any, Any], dp: int) -> None:
    """Adds the states that Megatron wants and the checkpoint lacks. Those ranks keep the ones of their seeds.

    A translation from another trainer has none, and --data-parallel-random-init wants one for each new DP rank.
    Every rank calls this.
    """
    live, states = find_running_job(), client.get("rng_state")
    if (
        live
        and states is None
        and "args" in client
        and hasattr(sys.modules.get("megatron.checkpointing"), "get_rng_state")
    ):
        client["rng_state"] = sys.modules["megatron.checkpointing"].get_rng_state()
    elif live and live.args.get("data_parallel_random_init") and isinstance(states, list) and index.layout.dp < dp:
        states += sys.modules["megatron.checkpointing"].get_rng_state()[len(states) :]
