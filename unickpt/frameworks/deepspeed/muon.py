"""DeepSpeed's Muon, which marks the groups that it orthogonalises."""

from typing import Any

MOMENTUM = "momentum_buffer"


def is_whole_matrix_group(options: dict[str, Any]) -> bool:
    """Whether it is Muon's, which under ZeRO-1 and 2 without offload keeps each matrix that a partition touches."""
    return options.get("use_muon") is True
