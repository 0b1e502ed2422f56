"""Rules, for formats whose tensors are whole already."""

from dataclasses import replace

from unickpt.core.index import Index
from unickpt.core.issues import Issue
from unickpt.core.placement import Placement
from unickpt.errors import PlacementError
from unickpt.sharding.rules import Rules


def fits(placement: Placement, shape: tuple[int, ...]) -> bool:
    if placement.kind != "split":
        return placement.vocab_size is None
    sizes = (*placement.blocks, placement.vocab_size or 1, placement.vocab_multiple or 1)
    return (
        placement.dim in range(len(shape))
        and all(type(size) is int and 0 < size < 2**40 for size in sizes)
        and shape[placement.dim] % sum(placement.blocks) == 0
        and (placement.vocab_size or 0) <= shape[0]
    )


def apply_rules(index: Index, rules: Rules) -> Index:
    """Gives whole tensors the placements by which the rules would cut them."""
    tensors, misfits, rules_used = dict(index.tensors), [], index.origin.rules_used
    for name, tensor in index.tensors.items():
        placement = rules.find(name)
        if placement and not (placement == Placement("split") and tensor.placement.vocab_size):
            if fits(placement, tensor.weight.shape):
                tensors[name] = replace(tensor, placement=placement)
            else:
                misfits.append(
                    f"{rules.origin}: '{placement}' does not fit {name}, whose shape is {list(tensor.weight.shape)}. "
                    "Correct that rule, or put one for this tensor before it."
                )
            rules_used = list(dict.fromkeys([rules.origin, *rules_used]))
    problems = misfits + rules.unmatched(tensors, index.model.aliases)
    index = index.with_model(tensors=tensors).with_origin(rules_used=rules_used)
    return index.with_issues([Issue.unusable(PlacementError(*problems))] if problems else [])
