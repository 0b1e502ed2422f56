"""PEFT takes the adapter's name out of the keys that it saves, while the optimizer has the parameters' own names."""

import re
from collections.abc import Collection, Mapping

_ADAPTER = re.compile(r"\.modules_to_save\.[^.]+|(?<=magnitude_vector)\.[^.]+\.weight$")


def find_parameter_names(keys: Collection[str], optimized: Collection[str]) -> dict[str, str]:
    """The optimizer's name for each key that exactly one of its names gives."""
    found: dict[str, list[str]] = {}
    for name in (name for name in optimized if name not in keys and name.startswith("base_model.")):
        parts = name.split(".")
        shorter = [_ADAPTER.sub("", name), *(".".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts))[-2:])]
        if key := next((key for key in shorter if key in keys and key not in optimized), None):
            found.setdefault(key, []).append(name)
    return {key: names[0] for key, names in found.items() if len(names) == 1}


def list_unsaved(stepped: Collection[str], keys: Collection[str], job_names: Mapping[str, str]) -> list[str]:
    """Parameters that the optimizer has stepped, and that a save of the adapter alone has left out."""
    known = {*keys, *job_names.values()}
    names = [name for name in stepped if name.startswith("base_model.")]
    return [] if known.isdisjoint(names) else sorted(name for name in names if name not in known)
