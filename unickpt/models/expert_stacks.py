"""A family's experts: one by one in its files, and stacked in memory."""

from collections.abc import Collection

from unickpt.core.index import Index
from unickpt.models import tables
from unickpt.models.family import Family
from unickpt.models.tables import Row


def _list_stacks(family: Family) -> list[Row]:
    """transformers 5 holds a layer's experts in two stacks, in a module `mlp`. Its files have them one by one."""
    rows = []
    for row in (entry.row for entry in family.tensors if not entry.is_join):
        parts = tuple(part.replace("{kind}", "weight") for part in row.parts)
        block, is_expert, _ = parts[0].partition(".experts.{expert}.")
        if is_expert:
            layer = block.rpartition(".")[0]
            rows.append(Row(f"{layer}.mlp.experts.{'gate_up_proj' if parts[1:] else 'down_proj'}", parts))
            rows.append(Row(f"{layer}.mlp.gate.{{rest}}", (f"{block}.gate.{{rest}}",)))
    return list(dict.fromkeys(rows))


def stack_experts(index: Index, family: Family) -> Index:
    return tables.fuse(index, rows) if (rows := _list_stacks(family)) else index


def unstack_experts(index: Index, family: Family) -> Index:
    return tables.split(index, rows) if (rows := _list_stacks(family)) else index


def has_stacks(names: Collection[str], family: Family) -> bool:
    return bool(tables.select_matching([row.whole for row in _list_stacks(family) if row.stacked_by], names))
