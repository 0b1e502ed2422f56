"""A checkpoint, its truth, and what its user knows."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.support.jobs import Job
from tests.sweep.architectures import StandIn
from tests.sweep.truth import Truth

HF, CORE, MEGATRON_DEEPSPEED = "hf", "megatron-core", ("megatron", "megatron-pipeline")
PRETRAINED = "pretrained"  # the names in a folder of transformers, which differ from those in memory


@dataclass
class Sample:
    name: str
    path: Path
    truth: Truth
    architecture: StandIn | None  # None if only Megatron can build it
    job: Job  # its precision, stage, optimizer and ZeRO options
    format: str = "deepspeed"
    scheme: str = "own"  # or one of --names, PRETRAINED or "lora"
    config: object = None  # of transformers, if a class there computes the model
    base: Path | None = None  # a folder with that
    scheduler: str | None = None  # its class
    degrees: dict = field(default_factory=dict)  # each of tp, pp and ep that its own job can take
    rows: int | None = None  # of its job's vocabulary, if the save pads it otherwise
    traits: set = field(default_factory=set)  # what is odd about it, such as grounds for a refusal

    @property
    def has_optimizer(self):
        return bool(self.truth.options)
