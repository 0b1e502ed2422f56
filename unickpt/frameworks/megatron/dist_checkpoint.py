"""What Megatron-Core adds to PyTorch's distributed checkpoint."""

from unickpt.errors import SALVAGE, UnsupportedCheckpointError

MEGATRON_CORE = "Megatron-Core (torch_dist)"
MEGATRON_CORE_FILES = ("common.pt", "metadata.json")
MEGATRON_CORE_MASTERS = ("fp32_param", "param")  # the optimizer state that is the fp32 weight


def is_megatron_core(settings: str) -> bool:
    """Whether the text of a folder's metadata.json is its own."""
    return "sharded_backend" in settings


def unnamed_buckets(path: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{path}: its distributed optimizer is saved in flat buckets, which do not name their parameters. Save with "
        f"--dist-ckpt-optim-fully-reshardable. {SALVAGE} takes the weights."
    )
