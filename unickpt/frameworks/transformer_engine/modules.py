"""How its live modules behave. It is never imported from here."""

import os
import re
import sys
from typing import Any

from unickpt.errors import UnsafeCheckpointError
from unickpt.frameworks.transformer_engine.encodings import Decoded, get_recipe

_ATTENTION_KEYS = ("core_attention._extra_state", "core_attention.fused_attention._extra_state")
_OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


def require_opt_in(decoded: Decoded, path: str, name: str) -> None:
    """Raises now what Transformer Engine would after the whole read. The check came with 2.16.1 and 2.17.1."""
    version = getattr(sys.modules.get("transformer_engine"), "__version__", "")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    has_check = "transformer_engine.pytorch._extra_state" in sys.modules or release >= (2, 17, 1)
    has_check |= (2, 16, 1) <= release < (2, 17)
    is_delayed = decoded.encoding == "pickled uint8 tensor" and get_recipe(decoded.state) == "DelayedScaling"
    if has_check and (is_delayed or decoded.encoding == "BytesIO") and os.environ.get(_OPT_IN) != "1":
        raise UnsafeCheckpointError(
            f"{path}: {name} is a pickle, which this Transformer Engine refuses to load. If you trust the checkpoint, "
            f"set {_OPT_IN}=1 on every rank. `unickpt convert --extra-state drop` writes it without the FP8 scales."
        )


def unpickles_state(module: Any) -> bool:
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)


def is_not_parallel(module: Any) -> bool:
    """Whether a layer is whole on each rank. It marks its weights as split all the same."""
    return getattr(module, "parallel_mode", "") is None or getattr(module, "set_parallel_mode", True) is False


def list_other_keys(key: str) -> list[str]:
    """A key as other releases have it: 1.6 and 1.7 keep attention's extra state one module further in."""
    return [key.replace(old, new) for old, new in (_ATTENTION_KEYS, _ATTENTION_KEYS[::-1])]
