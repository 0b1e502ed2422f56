"""The ranks of a job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The degrees of tensor, pipeline, data and expert parallelism."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    zero_stage: int | None = 0  # None if DeepSpeed did not save it

    def __str__(self) -> str:
        experts = f" (EP{self.ep})" if self.ep > 1 else ""
        if self.zero_stage is None and self.tp * self.pp * self.ep == 1:
            return f"saved by {self.dp} rank{('s' if self.dp > 1 else '')}"
        zero = "" if self.zero_stage is None else f", ZeRO-{self.zero_stage}"
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}{experts}{zero}"
