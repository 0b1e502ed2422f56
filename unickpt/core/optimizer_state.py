"""Which optimizer state can be cut for another layout, and the rest as one rank saved it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape
from unickpt.core.objects import fingerprint, number
from unickpt.errors import listed

STEP = "step"
WHOLE_MATRICES = "Muon keeps its momentum for whole matrices, which the new partitions would split"
# Lamb and Adafactor note these for each tensor, and compute them anew before they use them.
_RECOMPUTED = frozenset({"RMS", "weight_norm", "adam_norm", "trust_ratio"})


class Share(NamedTuple):
    """The elements under one of an optimizer's tensors. State saved for an equal share needs no cutting."""

    names: tuple[str, ...]
    offsets: tuple[int, ...]
    ranks: int
    rank: int
    per_parameter: bool
    shape: Shape

    @classmethod
    def of(cls, names: Sequence[str], flat: Flat, rank: int, shape: Shape) -> "Share":
        return cls(tuple(names), tuple(flat.offsets), flat.ranks, rank, flat.per_parameter, shape)


class RankOptimizer(NamedTuple):
    """One rank's optimizer, uninterpreted."""

    shares: list[Share]
    state_dict: Any
    path: str


class Uncuttable(NamedTuple):
    """State that holds only on the layout that saved it."""

    path: str
    cause: str

    @classmethod
    def not_element_wise(cls, path: str, names: Sequence[str]) -> "Uncuttable":
        return cls(
            path,
            f"the optimizer state {listed(names)} is not one float for each element of a parameter (it is factored, "
            "quantised, sparse or kept for whole matrices)",
        )

    @classmethod
    def of_each_parameter(cls, path: str, keys: Sequence[str]) -> "Uncuttable":
        return cls(path, f"each parameter has its own {listed(keys)}, where ZeRO keeps one for a whole group")

    @classmethod
    def of_each_rank(cls, path: str, keys: Sequence[str]) -> "Uncuttable":
        return cls(path, f"each rank's optimizer has its own {listed([*dict.fromkeys(keys)])}")

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}, so it cannot be cut for another layout."


def differing_keys(one: dict[Any, Any], other: dict[Any, Any]) -> Iterator[str]:
    """Of two groups' settings, or two tensors' scalar states."""
    for key in dict.fromkeys([*one, *other]):
        first, second = one.get(key), other.get(key)
        if key not in _RECOMPUTED and first != second and fingerprint(first) != fingerprint(second):
            yield str(key)


def merge_scalars(each: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The scalar states for one flat buffer of these parameters, and the keys on which they do not agree."""
    each = [scalars for scalars in each if scalars]
    latest = max((number(scalars.get(STEP)) or 0 for scalars in each), default=0)
    current = [scalars for scalars in each if (number(scalars.get(STEP)) or 0) == latest]
    keys = (key for other in current[1:] if other is not current[0] for key in differing_keys(current[0], other))
    return (current[0] if current else {}), [key for key in dict.fromkeys(keys) if key != STEP]


def is_whole_matrix_group(options: dict[str, Any]) -> bool:
    """Under ZeRO-1 and 2 without offload, DeepSpeed's Muon keeps all of each matrix that a partition touches."""
    return options.get("use_muon") is True
