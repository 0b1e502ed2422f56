"""How far a run has come, whichever trainer counted it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    """The counters of a run, its schedule and its loss scale. What the checkpoint does not record is None."""

    steps: int | None = None  # the trainer's count, with the steps that an overflow skipped
    iteration: int | None = None  # Megatron's own
    optimizer_step: int | None = None
    samples: int | None = None
    skipped: int | None = None
    scheduler: Any = None  # its state, as inert data
    loss_scale: float | None = None

    @property
    def recorded_step(self) -> int | None:
        """Megatron can reset its engine's count, so its own goes first."""
        counts = (self.iteration, self.steps, self.optimizer_step)
        return next((count for count in counts if count is not None), None)

    @property
    def step(self) -> int:
        """The step that a resumed job continues from."""
        return self.recorded_step or 0
