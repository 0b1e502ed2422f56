"""Megatron-DeepSpeed's launch arguments, which it saves in the client state."""

import shlex
from typing import Any, NamedTuple

from unickpt.core.index import Index
from unickpt.core.objects import Inert, as_count
from unickpt.core.training import KEPT
from unickpt.frameworks.megatron.dist_checkpoint import SHARDING_TYPE, CoreInfo
from unickpt.frameworks.megatron.run_config import SETTINGS_FILES, parse_args

OWN_MULTIPLE = "make_vocab_size_divisible_by_before_reshape"  # the job's, where --padded-vocab-size has set another
QKV_BLOCKS = "ds_sequence_parallel_fpdt"
_AFTER_ANOTHER_TRAINER = ("--no-load-rng", "--override-opt_param-scheduler")
_OF_THE_LAUNCH = (
    "args.",
    "rng_state",
    "content_metadata",
    f"optimizer.{SHARDING_TYPE}",
    "train_state",
    *SETTINGS_FILES,
)
_PROGRESS = ("consumed_train_samples", "consumed_valid_samples", "consumed_train_tokens")


class MegatronInfo(NamedTuple):
    """The arguments of a saved or a running job."""

    args: dict[str, Any]

    @property
    def tp(self) -> int:
        return int(self.args["tensor_model_parallel_size"])

    @property
    def padded_vocab_size(self) -> int:
        return int(self.args["padded_vocab_size"])

    @property
    def has_chosen_padding(self) -> bool:
        """Whether a reshape has set the padded size, which then does not follow from the job's multiple."""
        return OWN_MULTIPLE in self.args

    @property
    def has_qkv_blocks(self) -> bool:
        """Whether each rank holds [Q|K|V], not rows interleaved by head. This argument came with that change."""
        return QKV_BLOCKS in self.args


def parse_megatron(client_state: dict[Any, Any]) -> MegatronInfo | None:
    """The arguments in a client state; None unless Megatron saved it."""
    args = client_state.get("args")
    if isinstance(args, Inert) and {"tensor_model_parallel_size", "padded_vocab_size"} <= args.attributes.keys():
        return MegatronInfo(args.attributes)
    told = read_settings_files(client_state) if args is None else {}
    return MegatronInfo(told) if {"num_layers", "hidden_size", "num_attention_heads"} <= told.keys() else None


def read_settings_files(client_state: dict[Any, Any]) -> dict[str, Any]:
    """The arguments that a job without `args` has recorded in a file."""
    texts = [(name, text) for name in SETTINGS_FILES if isinstance(text := client_state.get(name), str)]
    return parse_args(*texts[0]) if texts else {}


def get_megatron(index: Index) -> MegatronInfo | None:
    return parse_megatron(index.training.client_state)


def get_iteration(index: Index) -> int | None:
    """Megatron's own count of steps. It can reset the engine's."""
    return as_count(index.training.client_state.get("iteration"))


def list_entries_to_compare(index: Index) -> dict[Any, Any]:
    """The client state, with each argument as an entry of its own."""
    client = dict(index.training.client_state)
    if (megatron := get_megatron(index)) and "args" in client:
        client |= {f"args.{key}": value for key, value in megatron.args.items()}
        del client["args"]
    if isinstance(client.get("optimizer"), dict) and (megatron or CoreInfo in index.details):
        client |= {f"optimizer.{key}": value for key, value in client.pop("optimizer").items()}
    return client


def belongs_to_launch(index: Index, entry: str) -> bool:
    """Whether an entry is of the command line, of the format or a rank's random state, all of which Megatron saves."""
    is_megatrons = get_megatron(index) or entry in SETTINGS_FILES
    return bool(is_megatrons) and entry.startswith(_OF_THE_LAUNCH) and not entry.endswith(_PROGRESS)


def list_decay_flags(index: Index) -> list[str]:
    """A scheduler that the job's flags override sets every group's weight decay again, by default to 0.01."""
    decays = [group.options.get("weight_decay") for group in index.training.groups if group.options.get("wd_mult") == 1]
    return [f"--weight-decay {decay}" for decay in decays[:1] if isinstance(decay, (int, float))]


def format_launch_advice(index: Index, folder: str, *flags: str) -> str | None:
    is_foreign = KEPT in index.training.client_state and "--finetune" not in flags
    more = [*_AFTER_ANOTHER_TRAINER, *list_decay_flags(index)] if is_foreign else []
    return get_megatron(index) and " ".join(["launch with --load", shlex.quote(folder), *flags, *more])


def with_scheme(args: dict[str, Any], is_pipeline: bool, has_qkv_blocks: bool) -> dict[str, Any]:
    """The arguments of the same job with or without a pipeline, from either side of the change to the QKV rows."""
    rest = {key: value for key, value in args.items() if key != QKV_BLOCKS}
    rest |= {"no_pipeline_parallel": not is_pipeline, "ds_pipeline_enabled": is_pipeline}
    return rest | ({QKV_BLOCKS: args.get(QKV_BLOCKS, False)} if has_qkv_blocks else {})
