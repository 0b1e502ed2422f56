"""Regular expressions that come from files, and so must not be able to hang us."""

import re
from math import prod

from unickpt.errors import UnsafeCheckpointError

_LONGEST = 4096
_MOST_REPEATS = 10_000
_SECONDS = 2.0


class Pattern:
    """An expression with a time limit. Raises ValueError if `text` is not an usable one."""

    def __init__(self, text: str, origin: str) -> None:
        import regex  # it can time a match out, but is slow to import

        self.text = text
        self._origin = origin
        repeats = prod(max(int(count), 1) for count in re.findall(r"\{\s*(\d{1,20})", text[:_LONGEST]))
        if len(text) > _LONGEST or repeats > _MOST_REPEATS:
            raise ValueError("the pattern is too large")
        try:
            self._compiled = regex.compile(text)
        except (regex.error, RecursionError) as error:
            raise ValueError(str(error)) from None

    def matches(self, name: str, whole: bool) -> bool:
        try:
            return (self._compiled.fullmatch if whole else self._compiled.match)(name, timeout=_SECONDS) is not None
        except TimeoutError:
            raise UnsafeCheckpointError(
                f"{self._origin}: matching the pattern {self.text!r} takes more than {_SECONDS:g} s. Simplify it."
            ) from None


class PatternSet:
    """DeepSpeed's patterns, which match a name's beginning. AutoTP lists one exact name each, by the thousand."""

    def __init__(self, texts: list[str], origin: str) -> None:
        self._exact = {}
        self._patterns = []
        for text in texts:
            if re.fullmatch(r"\^(?:\w|\\\W)*\$", text):
                self._exact[re.sub(r"\\(.)", r"\1", text[1:-1])] = text
            else:
                self._patterns.append(Pattern(text, origin))

    @property
    def has_only_names(self) -> bool:
        return not self._patterns

    def find(self, name: str) -> str | None:
        found = (pattern.text for pattern in self._patterns if pattern.matches(name, whole=False))
        return self._exact.get(name) or next(found, None)
