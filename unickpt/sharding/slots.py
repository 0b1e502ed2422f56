"""What one rank of a target wants of each tensor. Writers and live jobs ask in the same way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unickpt.core.flat import Flat
from unickpt.core.payload import Fragment, Payload
from unickpt.core.placement import Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import Repeat, Tiling, View


@dataclass(slots=True)
class LocalShard:
    """One TP or EP rank's shard of a tensor."""

    tensor: Tensor
    placement: Placement
    tiling: Tiling
    rank: int
    is_repeat: bool = False  # another rank loads the same
    _views: dict[str, View] | None = None  # the copier knows repeated reads by a view's identity

    def view(self, state: str | None = None) -> View:
        """The shard of one state, or of the weight."""
        state = state or self.tensor.weight_state
        if not self._views or state not in self._views:
            whole = self.tensor.states[state]
            if (view := self.placement.cut(whole, state, self.tiling, self.rank)) is whole:
                return whole
            self._views = self._views or {}
            self._views[state] = Repeat.like(view) if self.is_repeat else view
        return self._views[state]


class Slot(NamedTuple):
    """Some elements of a flattened shard, and where they are in a rank's buffer."""

    cut: LocalShard
    elements: range
    position: int


def list_slots(flat: Flat, rank: int, cut_of: Callable[[int], LocalShard | None]) -> Iterator[Slot]:
    """A DP rank's part of a flat buffer. `cut_of` takes a parameter's place in it."""
    for at in flat.parameters_of(rank):
        elements, position = flat.fragment(at, rank)
        if elements and (cut := cut_of(at)):
            yield Slot(cut, elements, position)


def make_payload(slots: Callable[[], Iterable[Slot]], state: str | None, dtype: str, numel: int) -> Payload:
    """One state of a buffer, or its weights. It is zero where a tensor lacks that state."""
    return Payload(dtype, numel, _Fragments(slots, state), is_state=state is not None)


@dataclass(slots=True)
class _Fragments:
    slots: Callable[[], Iterable[Slot]]
    state: str | None

    def __call__(self) -> Iterator[Fragment]:
        for cut, elements, position in self.slots():
            if self.state is None or self.state in cut.tensor.states:
                yield Fragment(cut.view(self.state), elements, position)
