"""What a checkpoint's extra state holds."""

from dataclasses import dataclass, field
from typing import Any

from unickpt.containers import trust
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, walk
from unickpt.core.view import View
from unickpt.errors import listed
from unickpt.frameworks.transformer_engine import encodings
from unickpt.frameworks.transformer_engine.encodings import decode, get_bytes, is_byte_tensor, unwrap_list
from unickpt.terminal import size
from unickpt.transfer.reader import ViewReader

_QUICKLY_DECODED = 4 << 20  # far more than any module's scales and histories
_FEWEST_GROWN = 32


@dataclass
class Summary:
    """What one module's state is like."""

    encoding: str
    recipe: str | None
    bytes: int
    has_grown: bool = False
    unknown_names: list[str] = field(default_factory=list)


def summarise(index: Index, thoroughly: bool) -> dict[str, Summary]:
    """A summary for each name.

    Unless `thoroughly`, only the first TP rank's state is looked at, and only the start of a large one.
    """
    # An ordinary buffer has one entry for each module.
    ordinary = max(2 * len(index.model.extra_state), _FEWEST_GROWN)
    summaries = {}
    for name, values in index.model.extra_state.items():
        each = [_summarise(value, index.path, ordinary, thoroughly) for value in values[: None if thoroughly else 1]]
        summaries[name] = each[0]
        each[0].unknown_names = sorted({name for summary in each for name in summary.unknown_names})
    return summaries


def _summarise(value: Any, path: str, ordinary: int, thoroughly: bool) -> Summary:
    inner = unwrap_list(value)
    amount = len(get_bytes(inner) or b"") + sum(t.span.size for t, _ in walk(value) if isinstance(t, StoredTensor))
    if amount > _QUICKLY_DECODED and not thoroughly and encodings.GLOBAL_BUFFER.encode() in _start_of(inner):
        return Summary("BytesIO" if get_bytes(inner) else "pickled uint8 tensor", "DelayedScaling", amount, True)
    decoded = decode(value, path)
    has_grown = encodings.measure_buffer(decoded.state) > ordinary
    return Summary(
        decoded.encoding,
        encodings.get_recipe(decoded.state),
        amount,
        has_grown,
        trust.list_unknown_names(decoded.state),
    )


def _start_of(value: Any) -> bytes:
    if not is_byte_tensor(value):
        return get_bytes(value) or b""
    with ViewReader(checksums=False) as reader:
        return reader.read(View.of("", value.shard), range(_QUICKLY_DECODED)).tobytes()


def describe_growth(path: str, summaries: dict[str, Summary]) -> list[str]:
    grown = {name: summary.bytes for name, summary in summaries.items() if summary.has_grown}
    if not grown:
        return []
    return [
        f"{path}: the FP8 state of {listed(list(grown), 3)} has grown to {size(sum(grown.values()))}: its "
        f"{encodings.GLOBAL_BUFFER} gained an entry with every step. The cause is one fp8_autocast around the whole "
        "training loop; enter it again for each forward pass. `unickpt convert --extra-state compact` removes that "
        "buffer, and keeps the scales and amax histories."
    ]
