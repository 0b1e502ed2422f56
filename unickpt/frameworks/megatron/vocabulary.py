"""Megatron pads the vocabulary to a multiple that grows with TP."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.frameworks.megatron.args import OWN_MULTIPLE, megatron_of

_MULTIPLE = "make_vocab_size_divisible_by"


def padded_rows(index: Index, tensor: Tensor) -> int:
    """The rows that the saving job had. A universal folder may store more."""
    return megatron.padded_vocab_size if (megatron := megatron_of(index)) else tensor.weight.shape[0]


def padding_note(name: str, before: int, rows: int, remedy: str) -> str:
    effect = "the trained rows past that are left out" if rows < before else "each new one is the mean row"
    return (
        f"The padded vocabulary of {name} changes from {before} to {rows} rows, and {effect}. Where padding takes part "
        f"in the softmax, the loss shifts slightly. {remedy}"
    ).rstrip()


def lacking_padding_note(name: str) -> str:
    return f"The checkpoint lacks the padding rows of {name}. Each is the mean row now."


def live_padding_note(index: Index, tensor: Tensor, rows: int, tp: int) -> str | None:
    """A note if a job that has `rows` in all pads differently."""
    if (before := padded_rows(index, tensor)) == rows:
        return None if tensor.weight.shape[0] >= rows else lacking_padding_note(tensor.name)
    if before % tp:
        remedy = f"No --make-vocab-size-divisible-by keeps that size at TP{tp}; a TP that divides {before} can."
    else:
        remedy = f"To keep the size, launch Megatron with --make-vocab-size-divisible-by {before // tp}."
    return padding_note(tensor.name, before, rows, remedy)


def with_multiple(args: dict[str, Any], multiple: int | None, is_recut: bool) -> dict[str, Any]:
    """The arguments with a new multiple. It would blow the size up at another TP, so the job's own is remembered."""
    if _MULTIPLE not in args:
        return args
    own = args.get(OWN_MULTIPLE, args[_MULTIPLE])
    if multiple:
        return args | {_MULTIPLE: multiple, OWN_MULTIPLE: own}
    return {key: value for key, value in args.items() if key != OWN_MULTIPLE} | {_MULTIPLE: own} if is_recut else args
