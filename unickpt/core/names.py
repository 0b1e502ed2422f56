"""A parameter has one name, whatever wrapped its module."""

import re
from collections.abc import Hashable, Iterator, Mapping

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."
_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_orig_mod)\.")


def strip_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name) if "_mod" in name else name


def to_state_dict_key(name: str) -> str:
    """A parameter's key in the state dict, where activation checkpointing's wrapper hides itself."""
    return name.replace(CHECKPOINT_WRAPPER, "")


def list_wrapped_names(name: str) -> list[str]:
    """What it would be called if one of its modules were wrapped for activation checkpointing."""
    return [name[: dot.end()] + CHECKPOINT_WRAPPER + name[dot.end() :] for dot in re.finditer(r"\.", name)]


def is_parameter_name(name: str) -> bool:
    """Whether torch's layers call a parameter so. A state dict does not tell parameters from buffers."""
    return name.endswith(("weight", "bias"))


EXTRA_STATE = "_extra_state"


def is_extra_state(name: str) -> bool:
    """Whether this key holds what a module's `get_extra_state` gave. A layer's number may follow, after a slash."""
    return name.partition("/shard_")[0].endswith(EXTRA_STATE)


def find_first_holders(places: Mapping[str, Hashable]) -> Iterator[tuple[str, str]]:
    """Each name whose bytes an earlier name has too, with that one."""
    owners: dict[Hashable, str] = {}
    return ((name, owner) for name, place in places.items() if (owner := owners.setdefault(place, name)) != name)
