"""Rules for the user to complete, for tensors that nothing places."""

import re

_SHOWN_RULES = 6


def rule_examples(problems: dict[str, str]) -> list[str]:
    """The first few of these problems, given by tensor name, that need different rules, each with its rule."""
    firsts: dict[str, str] = {}
    for name, problem in problems.items():
        firsts.setdefault(_rule_for(name), problem)
    return [f"{problem}. Say how in a file for --rules:\n{rule}" for rule, problem in firsts.items()][:_SHOWN_RULES]


def _rule_for(name: str) -> str:
    """A rule for the user to complete, which covers the tensor in every layer."""
    pattern = re.sub(r"(?<![^.])\d+(?=\\\.|$)", r"\\d+", re.escape(name))
    return (
        f"    [[rule]]\n    match = '{pattern}'\n"
        '    placement = "split"  # or "replicated", "average", "sum", "first"\n'
        "    dim = 0  # for a split: 0 if column-parallel, 1 if row-parallel"
    )
