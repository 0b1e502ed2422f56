"""A parameter has one name, whatever wrapped its module."""

import re

_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module)\.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
