"""The two orders of the rows of a fused QKV weight or bias."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from unickpt.core.edits import replace_tensors
from unickpt.core.index import Index
from unickpt.core.placement import Placement
from unickpt.core.view import View
from unickpt.core.view_ops import concat, narrow

# `interleaved`: for each KV head, its Q heads, then its K, then its V. `blocks`: all Q, all K, all V.
QkvOrder = Literal["interleaved", "blocks"]


def reorder_qkv(index: Index, names: Iterable[str], order: QkvOrder, heads: int, kv_heads: int) -> Index:
    """Puts these tensors, which have the other order, in this one. Raises ValueError if their rows do not divide."""
    changed = {}
    for tensor in (index.tensors[name] for name in names):
        states = {state: _in_order(view, order, heads, kv_heads) for state, view in tensor.states.items()}
        changed[tensor.name] = [replace(tensor, states=states, placement=Placement())]
    return replace_tensors(index, changed)


def _in_order(view: View, order: QkvOrder, heads: int, kv_heads: int) -> View:
    head, rest = divmod(view.shape[0], heads + 2 * kv_heads)
    if rest or heads % kv_heads:
        raise ValueError(f"{view.name} does not have the rows of {heads} heads and {kv_heads} KV heads")
    queries = heads // kv_heads
    parts = ((0, queries), (queries, 1), (queries + 1, 1))  # the first head and the count of Q, K and V in one group
    if order == "blocks":
        runs = [(group * (queries + 2) + first, count) for first, count in parts for group in range(kv_heads)]
    else:
        runs = [(first * kv_heads + group * count, count) for group in range(kv_heads) for first, count in parts]
    return concat([narrow(view, 0, first * head, count * head) for first, count in runs], 0)
