"""Rules files: the user's word on how TP shards tensors. Read and apply them, and print examples to complete."""

import difflib
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.core.placement import Placement, fits_shape
from unickpt.core.report import Issue
from unickpt.errors import PlacementError, UnickptError
from unickpt.sharding.patterns import Pattern
from unickpt.storage import source
from unickpt.storage.source import PathLike
from unickpt.terminal import printable

_SHOWN_RULES = 6
if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KINDS = ("replicated", "split", "average", "sum", "first")
_SPLIT_KEYS = ("dim", "blocks", "vocab_size", "vocab_multiple")
_LARGEST_FILE = 1 << 20
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # comes along when rules are copied from a page


def make_rule_examples(problems: dict[str, str]) -> list[str]:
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


@dataclass(frozen=True)
class Rule:
    """The placement of the tensors that a pattern matches."""

    pattern: Pattern
    placement: Placement
    is_optional: bool = False  # it need not match any tensor


@dataclass(frozen=True)
class Rules:
    """A list of rules. The first whose pattern matches the whole name applies."""

    origin: str = ""
    rules: tuple[Rule, ...] = ()

    def find(self, name: str) -> Placement | None:
        return next((rule.placement for rule in self.rules if rule.pattern.matches(name, whole=True)), None)

    def unmatched(self, names: Collection[str], aliases: Mapping[str, str]) -> list[str]:
        """A problem for each pattern without effect. A misspelt one would leave its tensors to a later rule.

        A tied tensor is placed by its first name alone.
        """
        if self.origin and not self.rules:
            return [f"{self.origin}: holds no rules. Each starts with a line [[rule]]."]
        alike = (alias for alias, name in aliases.items() if self.find(alias) == self.find(name))
        names = [*names, *alike] if self.rules else []
        return [
            f"{self.origin}: the pattern '{rule.pattern.text}' matches no tensor. It must match a whole name, as "
            "`unickpt inspect --tensors` lists them. Correct it, or give its rule `optional = true`."
            for rule in self.rules
            if not rule.is_optional and not any(rule.pattern.matches(name, whole=True) for name in names)
        ]

    def make_optional(self) -> "Rules":
        """For a caller that knows further names, and looks for patterns without effect itself."""
        return replace(self, rules=tuple(replace(rule, is_optional=True) for rule in self.rules))


def load_rules(path: PathLike | None) -> Rules:
    if path is None:
        return Rules()
    path = source.absolute(path)
    if not source.exists(path) or source.is_folder(path):
        raise PlacementError(f"{path}: there is no such rules file.")
    try:
        text = source.read_text(path, _LARGEST_FILE)
    except UnickptError as error:
        raise PlacementError(*error.problems) from error
    return parse_rules(text, path)


def parse_toml(text: str) -> dict[str, Any]:
    """Also as it is pasted from a web page. Raises ValueError."""
    return tomllib.loads(_FENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")))


def parse_rules(text: str, origin: str) -> Rules:
    try:
        document = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise PlacementError(
            f"{origin}: is not valid TOML: {error}. Put patterns in plain 'single quotes', where a backslash is "
            "just a backslash."
        ) from None
    try:
        _check_words("key", document, ("rule",))
    except ValueError as error:
        raise PlacementError(f"{origin}: {error} Each rule starts with a line [[rule]].") from None
    tables = document.get("rule", [])
    rules: list[Rule] = []
    for number, table in enumerate(tables if isinstance(tables, list) else [tables], start=1):
        try:
            rules += _parse_rule(table, origin)
        except ValueError as error:
            raise PlacementError(f"{origin}: rule {number}: {error}") from None
    return Rules(origin, tuple(rules))


def _check_words(what: str, words: Any, allowed: tuple[str, ...]) -> None:
    for word in words:
        if word not in allowed:
            close = difflib.get_close_matches(str(word).lower(), allowed, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(allowed)}."
            raise ValueError(f"unknown {what} '{word}'. {hint}")


def _whole_number(key: str, value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**40:
        raise ValueError(f"'{key}' must be a whole number from {least} up, without quotes, not {value!r}.")
    return value


def _parse_rule(table: Any, origin: str) -> list[Rule]:
    if not isinstance(table, dict):
        raise ValueError("it must be a table that starts with a line [[rule]].")
    _check_words("key", table, ("match", "placement", "optional", *_SPLIT_KEYS))
    texts = table.get("match")
    texts = texts if isinstance(texts, list) else [texts]
    if not texts or not all(isinstance(text, str) for text in texts) or not isinstance(table.get("placement"), str):
        raise ValueError("it needs 'match', a pattern or a list of patterns, and 'placement', a word.")
    if type(is_optional := table.get("optional", False)) is not bool:
        raise ValueError(f"'optional' must be true or false, without quotes, not {is_optional!r}.")
    placement = _parse_placement(table)
    rules = []
    for text in texts:
        try:
            rules.append(Rule(Pattern(text.strip(), origin), placement, is_optional))
        except ValueError as error:
            raise ValueError(
                f"'{text}' is not a regular expression ({error}). For any text write .* and not *."
            ) from None
    return rules


def _parse_placement(table: dict[str, Any]) -> Placement:
    kind = table["placement"].strip().lower()
    _check_words("placement", [kind], _KINDS)
    if kind != "split":
        if extra := [key for key in _SPLIT_KEYS if key in table]:
            raise ValueError(f"'{extra[0]}' belongs with placement = \"split\" only.")
        return Placement(kind)
    if "dim" not in table:
        raise ValueError("a split needs 'dim': 0 for column-parallel weights, 1 for row-parallel ones.")
    dim, blocks = _whole_number("dim", table["dim"], 0), table.get("blocks", 1)
    if not isinstance(blocks, list):
        blocks = [1] * min(_whole_number("blocks", blocks, 1), limits.BLOCKS + 1)
    if not 0 < len(blocks) <= limits.BLOCKS:
        raise ValueError(f"'blocks' must give between 1 and {limits.BLOCKS} blocks.")
    size, multiple = (_whole_number(key, table[key], 1) if key in table else None for key in _SPLIT_KEYS[2:])
    if (multiple and not size) or (size and (dim != 0 or len(blocks) > 1)):
        raise ValueError("a vocabulary needs 'vocab_size' and dim = 0, and has no blocks.")
    if (multiple or 1) > limits.VOCABULARY_MULTIPLE:
        raise ValueError(f"'vocab_multiple' must be at most {limits.VOCABULARY_MULTIPLE}.")
    return Placement(
        "split", dim, reduce_ratios([_whole_number("blocks", block, 1) for block in blocks]), size, multiple
    )


def reduce_ratios(sizes: list[int]) -> tuple[int, ...]:
    """Sizes of blocks in their lowest terms. Raises ValueError for anything else."""
    if not 0 < len(sizes) <= limits.BLOCKS or not all(type(size) is int and 0 <= size < 2**40 for size in sizes):
        raise ValueError("its recorded blocks are not a short list of sizes")
    divisor = gcd(*sizes)
    return tuple(size // divisor for size in sizes)


def apply_rules(index: Index, rules: Rules) -> Index:
    """Gives whole tensors the placements by which the rules would cut them."""
    tensors, misfits, rules_used = dict(index.tensors), [], index.origin.rules_used
    for name, tensor in index.tensors.items():
        placement = rules.find(name)
        if placement and not (placement == Placement("split") and tensor.placement.vocab_size):
            if fits_shape(placement, tensor.weight.shape):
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
