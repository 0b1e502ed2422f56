"""A parameter has one name, whatever wrapped its module."""

import re

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."
_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_orig_mod)\.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def state_dict_key(name: str) -> str:
    """Activation checkpointing's wrapper is in a parameter's name, but hides itself in the state dict."""
    return name.replace(CHECKPOINT_WRAPPER, "")


def is_parameter_name(name: str) -> bool:
    """A state dict does not tell parameters from buffers, but torch's layers call theirs so."""
    return name.endswith(("weight", "bias"))
