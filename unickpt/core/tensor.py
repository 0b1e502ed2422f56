"""One tensor of the model, with its optimizer state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unickpt.core.compact import Compact
from unickpt.core.geometry import Box, Shape
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.view import View

Role = Literal["trained", "frozen", "buffer"]


@dataclass(frozen=True, slots=True)
class Tensor(Compact):
    """A whole parameter or buffer. `stages` are the pipeline stages that held it."""

    name: str
    role: Role
    states: Mapping[str, View]  # the master and the optimizer's states if trained, else the value
    placement: Placement
    dtype: str  # as the model holds it
    scalars: dict[str, Any] = field(default_factory=dict)  # optimizer state that is not element-wise, such as the step
    stages: tuple[int, ...] = (0,)
    working: View | None = None  # the model's own copy of a trained weight, where it was saved

    @property
    def weight_state(self) -> str:
        return MASTER if self.role == "trained" else VALUE

    @property
    def weight(self) -> View:
        return self.states[self.weight_state]

    @property
    def shape(self) -> Shape:
        """The shape without vocabulary padding."""
        padded, rows = self.weight.shape, self.placement.vocab_size
        return padded if rows is None else (rows, *padded[1:])

    def unpadded(self, state: str) -> View:
        view = self.states[state]
        return view if self.placement.vocab_size is None and view.numel else view.crop(Box.whole(self.shape))
