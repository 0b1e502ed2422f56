"""The form through which every translation passes: Megatron's tensors, under names that no scheme owns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unickpt.core.edits import without
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.report import Report
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed
from unickpt.frameworks.huggingface.config import Config, check_counts, read_json
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron
from unickpt.models.catalog import Catalog, Settings
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import CORE, PIPELINE, PLAIN, Naming
from unickpt.models.tables import select_matching

HF = "hf"
TITAN = ("torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4")
SCHEMES = (HF, PIPELINE, PLAIN, CORE, *TITAN)
MEGATRON_DEEPSPEED = (PIPELINE, PLAIN)
_MAY_BE_MEANT = ("layernorm_epsilon", "rope_theta", "rope_scaling", "window")  # as when a context is extended
_GELUS = {"gelu", "gelu_new"}


class StatedConfig(NamedTuple):
    """A transformers configuration, and where it is from, for messages."""

    values: Config
    origin: str
    is_file: bool = True  # else `origin` only describes it


def read_config(path: str) -> StatedConfig:
    if "model_type" not in (values := read_json(path)):
        raise UsageError(f"{path}: has no model_type, so it is not a configuration of a transformers model.")
    check_counts(values, path)
    return StatedConfig(values, path)


@dataclass(frozen=True)
class Target:
    """What a checkpoint is translated for."""

    naming: Naming
    qkv: QkvOrder | None = None
    rows: int | None = None  # of the vocabulary, with any padding
    tp: int = 1
    config: StatedConfig | None = None  # of a base, or of a running transformers model
    is_live: bool = False
    job: MegatronInfo | None = None  # a running Megatron job's arguments
    scheduler: dict[str, Any] | None = None  # and its scheduler's state
    strict: bool = True
    batch_size: int | None = None  # the run's global one, for a source that counts no samples
    is_folder: bool = False  # it is a class's files, which also hold the MTP layers that the class does not build


@dataclass
class CanonicalModel:
    """A model on its way. A tied one has no head."""

    index: Index
    naming: Naming  # that it came under
    catalog: Catalog
    settings: Settings
    qkv: QkvOrder | None  # None if nothing says
    vocabulary: range  # the sizes that it may have without its padding
    config: StatedConfig | None = None  # that it came with
    report: Report = field(default_factory=Report)
    family: str | None = None
    has_settings: bool = True  # else nothing has told more than the tensors show

    @property
    def length(self) -> int | None:
        """The longest sequences that the run has seen."""
        megatron = get_megatron(self.index)
        return megatron.args.get("seq_length", megatron.args.get("max_position_embeddings")) if megatron else None


@dataclass(frozen=True)
class Translated:
    """A detail: what became of an index."""

    source: str
    target: str
    layout: Layout  # as it was saved
    notes: list[str]
    advice: list[str] = field(default_factory=list)
    config: Config | None = None  # of a transformers model
    changes_trainer: bool = False
    keeps_model: bool = False  # the job has the same parameters as the run, in the same order
    family: str | None = None  # the model type whose table it took


def make_translation_error(index: Index, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{index.path}: cannot be translated: {cause}.")


def without_constants(index: Index, templates: Iterable[str], report: Report) -> Index:
    """Without the masks and tables that a model makes from its settings, and without tensors that have no elements."""
    constants = select_matching(list(templates), [*index.tensors, *index.model.absent])
    saved = [index.tensors[name] for name in constants if name in index.tensors]
    report.omit_tensors(saved, "redundant", "the model makes them itself")
    return without(index, [*constants, *(name for name, tensor in index.tensors.items() if not tensor.weight.numel)])


def list_shape_problems(
    found: Mapping[str, Shape], expected: Mapping[str, Shape], further: Iterable[str] = ()
) -> list[str]:
    """Where tensors are not those that settings call for. `further` ones may be there too."""
    allowed = {*expected, *further}
    kinds = {
        "lacks": [name for name in expected if name not in found],
        "also has": [name for name in found if name not in allowed],
        "has": [
            f"{name} as {list(shape)}, not {list(expected[name])}"
            for name, shape in found.items()
            if expected.get(name, shape) != shape
        ],
    }
    return [f"it {verb} {listed(names, 3)}" for verb, names in kinds.items() if names]


def _list_overrulable(found: Mapping[str, tuple[Any, Any]], target: Target) -> list[str]:
    keys = [*_MAY_BE_MEANT, "activation"] if set(found.get("activation", ())) == _GELUS else _MAY_BE_MEANT
    return [key for key in keys if key in found and target.is_live]


def list_tolerated(found: Mapping[str, tuple[Any, Any]], target: Target) -> list[str]:
    """The differences between a run and a running job that the user has allowed."""
    return [] if target.strict else _list_overrulable(found, target)


def describe_override(found: Mapping[str, tuple[Any, Any]], target: Target) -> str:
    """A sentence for the error, if the job can choose to continue."""
    keys = _list_overrulable(found, target) if target.strict else []
    return f" If you mean to change {listed(keys)}, --no-strict (strict=False) continues." if keys else ""
