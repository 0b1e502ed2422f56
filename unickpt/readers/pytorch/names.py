"""A parameter has one name, whatever wrapped its module."""

import re

_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_orig_mod)\.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_parameter_name(name: str) -> bool:
    """A state dict does not tell parameters from buffers, but torch's layers call theirs so."""
    return name.endswith(("weight", "bias"))
