"""Old releases save a process-wide buffer with every module. Under one `fp8_autocast` it gains an entry each step."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.names import is_extra_state
from unickpt.core.report import Omission
from unickpt.errors import UsageError
from unickpt.frameworks.transformer_engine import encodings
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.frameworks.transformer_engine.merging import reshard_state

Treatment = Literal["keep", "compact", "drop"]

_POINT_INTO_BUFFER = ("global_fp8_buffer_pos_fwd", "global_fp8_buffer_pos_bwd", "autocast_id_fwd", "autocast_id_bwd")
_NEEDS_ITS_BUFFER = f"the state of Transformer Engine 0.1 and 0.2 cannot do without its {encodings.GLOBAL_BUFFER}"


def check_treatment(treatment: str) -> None:
    if treatment not in get_args(Treatment):
        raise UsageError(f"extra_state must be one of {', '.join(get_args(Treatment))}, not {treatment!r}.")


def compact_state(value: Any, path: str) -> Any:
    """The state with an empty buffer and no positions in it. Releases up to 1.5 need the key, and fail on those."""
    decoded = decode(value, path)
    if not encodings.measure_buffer(decoded.state):
        return value
    if isinstance(decoded.state, list):
        raise UsageError(f"{path}: {_NEEDS_ITS_BUFFER}. Use --extra-state keep, or drop to reset the scales.")
    changes: dict[str, Any] = {encodings.GLOBAL_BUFFER: {}}
    if isinstance(variables := decoded.state.get(encodings.VARIABLES), dict):
        changes[encodings.VARIABLES] = {key: item for key, item in variables.items() if key not in _POINT_INTO_BUFFER}
    return decoded.encode(encodings.with_changes(decoded.state, changes))


def is_fp8_state(value: Any, path: str) -> bool:
    return encodings.get_recipe(decode(value, path).state) is not None


def needs_its_stages(value: Any, path: str) -> bool:
    """Whether another PP would cost it its scales."""
    state = decode(value, path).state
    return isinstance(state, list) and encodings.measure_buffer(state) > 0


class Inherited(NamedTuple):
    """The extra state that a rank of another layout gets."""

    value: Any
    is_whole: bool  # or else the old TP ranks' states differ, and it is one of them
    is_reset: bool  # its FP8 scales held only for the saved pipeline stages


def carry_over(index: Index, name: str, layout: Layout, tp_rank: int, notes: list[str]) -> Inherited:
    value, is_whole = reshard_state(index.model.extra_state[name], tp_rank, layout.tp, index.path)
    if layout.pp == index.layout.pp:
        return Inherited(value, is_whole, is_reset=False)
    return Inherited(_adapt_to_other_stages(value, index.path, notes), is_whole, needs_its_stages(value, index.path))


def _adapt_to_other_stages(value: Any, path: str, notes: list[str]) -> Any:
    """The state for another PP. Its positions in the buffer hold only for the modules that shared a process."""
    state = decode(value, path).state
    if not encodings.measure_buffer(state):
        return value
    if isinstance(state, list):
        change, note = (
            empty_state,
            f"The FP8 scales are reset: {_NEEDS_ITS_BUFFER}, which holds only for the saved PP.",
        )
    else:
        change, note = (
            compact_state,
            f"The {encodings.GLOBAL_BUFFER} is emptied, since PP changes. Scales and histories stay.",
        )
    if note not in notes:
        notes.append(note)
    return change(value, path)


def empty_state(value: Any, path: str) -> Any:
    """What the module saves with FP8 off. Other modules' state is left as it is."""
    decoded = decode(value, path)
    return decoded.encode(None) if encodings.get_recipe(decoded.state) else value


def apply_treatment(index: Index, treatment: Treatment, keep_keys: bool = False) -> Index:
    """The transform of --extra-state.

    `keep_keys` is for an output that DeepSpeed loads strictly. There, what cannot be dropped is the first rank's.
    """
    saved = index.model.extra_state
    if treatment == "keep":
        return index
    if treatment == "compact":
        kept = {name: [compact_state(value, index.path) for value in each] for name, each in saved.items()}
    elif keep_keys:
        kept = {name: [empty_state(each[0], index.path)] * len(each) for name, each in saved.items()}
    else:
        kept = {name: each for name, each in saved.items() if not is_extra_state(name)}
    own = {rank: partial(_treat_own, read, treatment, index.path) for rank, read in index.training.dp_modules.items()}
    if treatment == "drop" and (names := list(filter(is_extra_state, saved))):
        index = index.with_omissions([Omission("extra state", "asked", "--extra-state drop", names)])
    return index.with_model(extra_state=kept).with_training(dp_modules=own)


def _treat_own(read: Callable[[], dict[str, Any]], treatment: Treatment, path: str) -> dict[str, Any]:
    """A further DP rank's buffers and extra state."""
    if treatment == "drop":
        return {key: value for key, value in read().items() if not is_extra_state(key)}
    return {key: compact_state(value, path) if is_extra_state(key) else value for key, value in read().items()}
