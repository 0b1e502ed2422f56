"""What Megatron-Core's checkpoints are made of, and what it loads by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unickpt.core.layout import Layout

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # the tracker's word for a folder of weights alone
COMMON, BACKEND, TRAIN_STATE, RUN_CONFIG = "common.pt", "metadata.json", "train_state.pt", "run_config.yaml"
SIDE_FILES = (COMMON, BACKEND, TRAIN_STATE, RUN_CONFIG)
VERL_MANIFEST, VERL_PART = "ckpt_contents.json", "dist_ckpt"  # the second is a folder
TOKENIZER, HUB_FOLDER = "tokenizer", "huggingface"  # folders. verl has the model's config.json in the second
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})((?:_[0-9]{3,4}){0,2})")
ITERATION_FOLDER = re.compile(r"iter_([0-9]{7,12})")
SINGLE = "/shard_0_1"  # ends the key of an object that is not sharded; its value is a list of one
COMMON_ITEM = f"common_state{SINGLE}"  # in place of common.pt, since 0.21
MASTERS = ("fp32_param", "param")  # the optimizer state that is the fp32 weight
COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
SHARDING_TYPE = "param_state_sharding_type"
FULLY_RESHARDABLE, MODEL_SPACE, LEGACY = "fully_reshardable", "fully_sharded_model_space", "torch"


def is_megatron_core(backend: str) -> bool:
    """Whether the text of a folder's metadata.json is its own."""
    return "sharded_backend" in backend


def get_folder_name(tracked: str) -> str | None:
    """The folder that the tracker's text names."""
    if tracked.isascii() and tracked.isdigit():
        return f"iter_{int(tracked):07d}"
    return tracked if tracked == RELEASE else None


def make_object_key(name: str, at: Sequence[int], counts: Sequence[int]) -> str:
    """The key of one of a grid of objects, such as a layer's extra state."""
    return f"{name}/shard_{'.'.join(map(str, at or [0]))}_{'.'.join(map(str, counts or [1]))}"


@dataclass(frozen=True)
class CoreInfo:
    """A detail of a checkpoint that Megatron-Core saved."""

    sharding: str | None  # of the distributed optimizer, if it has one
    is_legacy: bool
    virtual_stages: int
    is_converted: bool = False  # by unickpt, so that it does not have the layout in its `args`
    hub_config: str | None = None  # the path of the config.json that verl saves with it

    @property
    def own_changes(self) -> list[str]:
        """What may differ in a job that loads it without a conversion."""
        if self.is_legacy or self.sharding not in (None, FULLY_RESHARDABLE, MODEL_SPACE):
            return ["DP"]
        return ["DP", "TP", "PP", "EP", "buckets"]

    @property
    def limit(self) -> str | None:
        if self.sharding == MODEL_SPACE:
            return "only in releases before 0.16"
        return "EP only above 1, or only at 1, as it was saved" if self.sharding == FULLY_RESHARDABLE else None


def read_layout(args: dict[str, Any], ranks: int) -> Layout:
    """`ranks` wrote files."""
    tp, pp, ep = (args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert"))
    return Layout(tp, pp, args.get("data_parallel_size") or max(ranks // (tp * pp), 1), ep, None)
