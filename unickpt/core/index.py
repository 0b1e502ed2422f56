"""A checkpoint as an index: where every tensor's bytes are, and the training state as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar, cast

from unickpt.core.checks import FileCheck
from unickpt.core.layout import Layout
from unickpt.core.objects import as_count, fields, number
from unickpt.core.optimizer_state import STEP
from unickpt.core.placement import MASTER
from unickpt.core.progress import Progress
from unickpt.core.report import Issue, Omission, Severity
from unickpt.core.tensor import Role, Tensor
from unickpt.core.training import KEPT, SHARDING_INFO, Training
from unickpt.core.view import View
from unickpt.errors import SALVAGE, UnickptError, UnsupportedCheckpointError

Detail = TypeVar("Detail")


class Framework(Enum):
    """Whose training state a checkpoint holds, whichever format it is in now."""

    DEEPSPEED = "DeepSpeed"
    PYTORCH = "PyTorch"


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint lies, and what saved it."""

    path: str
    format: str
    framework: Framework
    producer: str = ""  # for people
    layout: Layout = field(default_factory=Layout)
    precision: str = "float32"
    files: Sequence[str] = ()
    stamps: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # of `files`, from before they were opened
    checks: Mapping[str, FileCheck] = field(default_factory=dict)  # by file
    spare_copies: Sequence[View] = ()  # of tied tensors; only `verify` reads them
    rules_used: Sequence[str] = ()
    given_path: str = ""  # as the user named it, which may be a folder above
    job_layout: Layout | None = None  # where `layout` is not the job's, since its ranks saved one state together


@dataclass(frozen=True)
class Model:
    """The module's tensors, and the rest of its state dict."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # in the model's order
    aliases: Mapping[str, str] = field(default_factory=dict)  # further names of tied tensors
    absent: Sequence[str] = ()  # named, but saved without data
    frozen_excluded: bool = False
    extra_state: Mapping[str, list[Any]] = field(default_factory=dict)  # one value for each TP rank
    module_versions: Mapping[str, Any] = field(default_factory=dict)  # a state dict's `_metadata`
    job_names: Mapping[str, str] = field(default_factory=dict)  # the parameters' own, where the saved keys are shorter
    outside: Sequence[str] = ()  # sharded tensors that were saved beside it, and count as its buffers
    lost: Sequence[str] = ()  # trained, as the optimizer shows, but not saved

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *self.aliases, *self.extra_state]

    def find(self, name: str) -> Tensor | None:
        return self.tensors.get(self.aliases.get(name, name))

    def with_role(self, role: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role == role]


@dataclass(frozen=True)
class Index:
    """All that is known of a checkpoint without reading its tensors. It never changes: a transform makes another."""

    origin: Origin
    model: Model
    training: Training
    details: Mapping[type, object] = field(default_factory=dict)  # what only one framework or format knows, by type
    issues: tuple[Issue, ...] = ()
    omissions: tuple[Omission, ...] = ()  # what the source had, and this index leaves out on purpose

    @property
    def path(self) -> str:
        return self.origin.path

    @property
    def layout(self) -> Layout:
        return self.origin.layout

    @property
    def saved_layout(self) -> Layout:
        """For people."""
        return self.origin.job_layout or self.origin.layout

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.model.tensors

    def detail(self, kind: type[Detail]) -> Detail | None:
        return cast(Detail | None, self.details.get(kind))

    def with_origin(self, **changes: Any) -> "Index":
        return replace(self, origin=replace(self.origin, **changes))

    def with_model(self, **changes: Any) -> "Index":
        return replace(self, model=replace(self.model, **changes))

    def with_training(self, **changes: Any) -> "Index":
        return replace(self, training=replace(self.training, **changes))

    def with_detail(self, detail: object) -> "Index":
        return replace(self, details={**self.details, type(detail): detail})

    def without_detail(self, kind: type) -> "Index":
        return replace(self, details={own: detail for own, detail in self.details.items() if own is not kind})

    def with_issues(self, issues: Iterable[Issue]) -> "Index":
        return replace(self, issues=(*self.issues, *issues))

    def with_omissions(self, omissions: Iterable[Omission]) -> "Index":
        return replace(self, omissions=(*self.omissions, *omissions))

    def messages(self, severity: Severity) -> list[str]:
        return [problem for issue in self.issues if issue.severity == severity for problem in issue.problems]

    @property
    def errors(self) -> list[UnickptError]:
        """What makes it unusable."""
        return [issue.error_type(*issue.problems) for issue in self.issues if issue.severity == "unusable"]

    @property
    def not_reshardable(self) -> list[Issue]:
        return [issue for issue in self.issues if issue.severity == "not_reshardable"]

    @property
    def refusals(self) -> list[UnickptError]:
        """All that stands in the way of using it on any layout."""
        return [*self.errors, *map(self.refusal_of, self.not_reshardable[:1])]

    def refusal_of(self, issue: Issue) -> UnsupportedCheckpointError:
        layout = f" ({self.layout})" if self.origin.framework is Framework.DEEPSPEED else ""
        return UnsupportedCheckpointError(
            f"{issue.problems[0]} It resumes only with the parameter groups and the layout that saved it{layout}. "
            f"To keep the weights and reset the optimizer, use {SALVAGE}, or load_optimizer_states=False in "
            "the job."
        )

    def nearest_rank(self, layout: Layout, stage: int, tp_rank: int) -> int:
        """The saved model-parallel rank whose own state goes to this one of another layout."""
        saved = self.layout
        mp = stage * saved.pp // layout.pp * saved.tp + tp_rank * saved.tp // layout.tp
        return min(mp, max(len(self.training.ranks) - 1, 0))

    @property
    def state_names(self) -> list[str]:
        """The optimizer's element-wise states."""
        names = (state for tensor in self.model.with_role("trained") for state in tensor.states if state != MASTER)
        return list(dict.fromkeys(names))

    @property
    def steps(self) -> dict[str, int]:
        """The optimizer's count for each parameter. It is in the state, or in the group (apex), or nowhere."""
        groups = [group for groups in self.training.stage_groups for group in groups]
        found = {name: group.options.get(STEP) for group in groups for name in group.names}
        found |= {name: tensor.scalars[STEP] for name, tensor in self.tensors.items() if STEP in tensor.scalars}
        counts = {key: as_count(step) for key, step in {id(step): step for step in found.values()}.items()}
        return {name: count for name, step in found.items() if (count := counts[id(step)]) is not None}

    @cached_property
    def optimizer_step(self) -> int | None:
        return max(self.steps.values(), default=None)

    @property
    def progress(self) -> Progress:
        rank, scale = self.training.rank(), number(self.training.loss_scaler.get("cur_scale"))
        args = fields(rank.client.get("args"))  # Megatron counts for itself
        samples = as_count(args.get("consumed_train_samples"))
        return Progress(
            steps=self.training.steps,
            iteration=as_count(rank.client.get("iteration")) if args else None,
            optimizer_step=self.optimizer_step,
            samples=rank.counter("global_samples") if samples is None else samples,
            skipped=rank.counter("skipped_steps"),
            scheduler=self.training.scheduler,
            loss_scale=scale if isinstance(scale, (int, float)) else None,
        )

    @property
    def kept(self) -> dict[str, Any]:
        """What an earlier translation kept for the way back, unless the run has continued since."""
        kept = fields(self.training.client_state.get(KEPT))
        return kept if kept and kept.get("step") == self.progress.step else {}

    @property
    def vocab_size(self) -> int | None:
        """The size of the vocabulary without its padding, where the run recorded it."""
        recorded = fields(self.training.value(SHARDING_INFO)).get("original_vocab_size")
        return as_count(recorded or self.kept.get("vocab_size")) or None
