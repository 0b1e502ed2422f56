"""Old releases save a process-wide buffer with every module. Under one `fp8_autocast` it gains an entry each step."""

from typing import Any, Literal, get_args

from unickpt.core.index import Index, is_extra_state
from unickpt.errors import UsageError
from unickpt.frameworks.transformer_engine import layout
from unickpt.frameworks.transformer_engine.encodings import decode

Treatment = Literal["keep", "compact", "drop"]

_POINT_INTO_BUFFER = ("global_fp8_buffer_pos_fwd", "global_fp8_buffer_pos_bwd", "autocast_id_fwd", "autocast_id_bwd")


def check_treatment(treatment: str) -> None:
    if treatment not in get_args(Treatment):
        raise UsageError(f"extra_state must be one of {', '.join(get_args(Treatment))}, not {treatment!r}.")


def compacted(value: Any, path: str) -> Any:
    """The key stays, since releases up to 1.5 require it. They fail at the next step if a position outlives it."""
    decoded = decode(value, path)
    if not layout.longest_buffer(decoded.state):
        return value
    changes: dict[str, Any] = {layout.GLOBAL_BUFFER: {}}
    if isinstance(variables := layout.by_name(decoded.state).get(layout.VARIABLES), dict):
        changes[layout.VARIABLES] = {key: item for key, item in variables.items() if key not in _POINT_INTO_BUFFER}
    return decoded.encode(layout.with_changes(decoded.state, changes))


def emptied(value: Any, path: str) -> Any:
    """What the module saves with FP8 off. Other modules' state is left as it is."""
    decoded = decode(value, path)
    return decoded.encode(None) if layout.recipe_of(decoded.state) else value


def treat(index: Index, treatment: Treatment, keep_keys: bool = False) -> None:
    """`keep_keys` is for an output that DeepSpeed loads strictly."""
    for name, values in list(index.extra_state.items()):
        if treatment == "drop" and not keep_keys:
            if is_extra_state(name):
                del index.extra_state[name]
        elif treatment != "keep":
            change = compacted if treatment == "compact" else emptied
            index.extra_state[name] = [change(value, index.path) for value in values]
