"""Rules for the user to complete, for tensors that nothing places."""

import re

from unickpt.terminal import printable

_SHOWN_RULES = 6


def rule_examples(problems: dict[str, str]) -> list[str]:
    """The first few of these problems, given by tensor name, that need different rules, each with its rule."""
    firsts: dict[str, str] = {}
    for name, problem in problems.items():
        firsts.setdefault(_rule_for(name), printable(problem))  # a line break in a name would begin a rule of its own
    return [f"{problem}. Say how in a file for --rules:\n{rule}" for rule, problem in firsts.items()][:_SHOWN_RULES]


def _rule_for(name: str) -> str:
    """A rule for the user to complete, which covers the tensor in every layer."""
    parts = (r"\d+" if re.fullmatch("[0-9]+", part) else "".join(map(_escape, part)) for part in name.split("."))
    pattern = r"\.".join(parts)
    return (
        f"    [[rule]]\n    match = '{pattern}'\n"
        '    placement = "split"  # or "replicated", "average", "sum", "first"\n'
        "    dim = 0  # for a split: 0 if column-parallel, 1 if row-parallel"
    )


def _escape(char: str) -> str:
    """TOML's literal strings have no escapes, so what they or a terminal cannot hold takes the pattern's own."""
    if char.isprintable() and char not in "' ":
        return re.escape(char)
    return f"\\x{ord(char):02x}" if ord(char) < 256 else f"\\U{ord(char):08x}"
