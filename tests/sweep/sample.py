"""A checkpoint, its truth, and what its user knows."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
from safetensors.numpy import load_file

from tests.support import hub
from tests.support.jobs import Job
from tests.sweep.architectures import Hub, StandIn
from tests.sweep.truth import Truth, assert_logits

STATES = ("fp32", "exp_avg", "exp_avg_sq")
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


def true_tensors(case):
    tensors = {tuple(key.split("/")): values for key, values in load_file(case / "truth.safetensors").items()}
    buffers = load_file(case / "buffers.safetensors") if (case / "buffers.safetensors").exists() else {}
    return tensors | {(key.partition("/")[0], "value"): values for key, values in buffers.items()}


def facts_of(case):
    return json.loads((case / "case.json").read_text())


def with_class(sample, config, folder):
    """Gives it the class of transformers that computes it, and that class's logits for the true masters."""
    truth, sample.config, sample.base = sample.truth, config, folder / "base"
    sample.architecture = Hub(truth, config)
    config.architectures = [type(sample.architecture.build()).__name__]
    config.save_pretrained(sample.base)
    if truth.tokens is None:
        truth.tokens = hub.TOKENS[:, : config.max_position_embeddings] % config.vocab_size
        truth.logits = sample.architecture.logits(truth.weights)
    assert_logits(sample.architecture.logits(truth.weights), truth)
    return sample
