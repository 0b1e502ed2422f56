"""What Megatron-DeepSpeed wants of a checkpoint's training state, when another trainer has saved it."""

from collections.abc import Sequence
from typing import Any

from unickpt.core.geometry import Shape
from unickpt.core.training import Group
from unickpt.frameworks.megatron.run_config import SETTINGS_FILES
from unickpt.models.core_groups import OWN_OPTIONS

DECAYED: dict[str, Any] = {"name": "wd_no_scale_lr", "wd_mult": 1.0, "lr_mult": 1.0}
NOT_DECAYED: dict[str, Any] = {"name": "no_wd_no_scale_lr", "wd_mult": 0.0, "lr_mult": 1.0}
# It compares the tokenizer only in a job with a --vocab-file, and no other one for a GPT takes such a file.
UNKNOWN_ARGS: dict[str, Any] = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "tokenizer_type": "GPT2BPETokenizer",
    "data_parallel_random_init": False,
    "consumed_valid_samples": 0,
}
_VERSION = 3.0  # with an earlier one, Megatron reorders the QKV rows as it loads
_NO_TOKENS = {"lr_warmup_tokens": None, "lr_decay_tokens": None}
_OWN_ENTRIES = tuple(
    """args checkpoint_version iteration tokens rng_state optimizer opt_param_scheduler content_metadata common_state
    rerun_state_machine rerun_state_machine_state train_state num_floating_point_operations_so_far""".split()
    + list(SETTINGS_FILES)
)


def is_own_entry(key: Any) -> bool:
    """Whether Megatron put this key of the client state there."""
    return str(key).partition("/")[0] in _OWN_ENTRIES


def choose_group(shape: Shape) -> dict[str, Any]:
    return NOT_DECAYED if len(shape) == 1 else DECAYED


def without_own_options(options: dict[str, Any], added: Sequence[str] = ()) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in (*DECAYED, *OWN_OPTIONS, *added)}


def _tokens(args: dict[str, Any]) -> int:
    return int(args["consumed_train_samples"] * args.get("seq_length", 0))


def make_counters(steps: int, args: dict[str, Any]) -> dict[str, Any]:
    return {"checkpoint_version": _VERSION, "iteration": steps, "tokens": _tokens(args)}


def make_scheduler_state(
    own: dict[str, Any] | None, groups: Sequence[Group], args: dict[str, Any], peak: float | None
) -> dict[str, Any]:
    """A running job's `own`, moved on. Otherwise one that holds the last rate, for the job's flags to override.

    Megatron-Core finds its groups by --lr and --min-lr, so a schedule needs the `peak` and Megatron's default floor.
    """
    rate = max((rate for group in groups if isinstance(rate := group.options.get("lr"), float)), default=0.0)
    constant = {"max_lr": rate, "min_lr": rate, "lr_decay_style": "constant", "lr_warmup_steps": 0, "lr_decay_steps": 1}
    constant |= {} if peak is None else {"max_lr": peak, "min_lr": 0.0}
    return (own or constant | _NO_TOKENS) | {"num_steps": args["consumed_train_samples"], "num_tokens": _tokens(args)}


def read_core_scheduler(client: dict[Any, Any]) -> dict[str, Any] | None:
    """Megatron-Core's scheduler is the same class, but cannot count tokens."""
    state = client.get("opt_param_scheduler")
    return _NO_TOKENS | state if isinstance(state, dict) else None
