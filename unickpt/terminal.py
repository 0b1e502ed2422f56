"""Text for people, some of which comes from files."""


def printable(text: str) -> str:
    """Control characters as escapes, so that a name cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_lines(text: str) -> str:
    """For a message that may have several lines. Those after the first are indented, so none passes for its own."""
    return "\n  ".join(map(printable, text.split("\n")))


def size(amount: int) -> str:
    power = min(max(amount.bit_length() - 1, 0) // 10, 5)
    return f"{amount / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{amount} B"
