"""The one place where an index is changed: in a reader, before anything else sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unickpt.core.checks import FileCheck
from unickpt.core.index import Framework, Index, Model, Origin
from unickpt.core.layout import Layout
from unickpt.core.optimizer_state import RankOptimizer, UnshardedStates, open_state
from unickpt.core.report import Issue
from unickpt.core.tensor import Role, Tensor
from unickpt.core.training import Group, RankState, Training
from unickpt.core.view import View
from unickpt.errors import UnickptError


@dataclass
class IndexBuilder:
    """The fields of `Origin`, `Model` and `Training` that a reader fills in, with its issues by severity."""

    path: str
    format: str
    framework: Framework
    producer: str = ""
    layout: Layout = field(default_factory=Layout)
    precision: str = "float32"
    files: list[str] = field(default_factory=list)
    checks: dict[str, FileCheck] = field(default_factory=dict)
    spare_copies: list[View] = field(default_factory=list)
    rules_used: list[str] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    frozen_excluded: bool = False
    lost: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    extra_state: dict[str, list[Any]] = field(default_factory=dict)
    module_versions: dict[str, Any] = field(default_factory=dict)
    job_names: dict[str, str] = field(default_factory=dict)
    optimizer: str = ""
    stage_groups: list[list[Group]] = field(default_factory=list)
    optimizer_state: dict[str, Any] = field(default_factory=dict)
    ranks: list[RankState] = field(default_factory=list)
    dp_clients: dict[tuple[int, int], Callable[[], dict[Any, Any]]] = field(default_factory=dict)
    dp_modules: dict[tuple[int, int], Callable[[], dict[str, Any]]] = field(default_factory=dict)
    rank_optimizer: Callable[[int, int, int], RankOptimizer | None] | None = None
    is_by_position: bool = False
    warnings: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    errors: list[UnickptError] = field(default_factory=list)
    not_reshardable: list[Issue] = field(default_factory=list)
    whole_states: dict[str, Mapping[Any, Any]] = field(default_factory=dict)
    _of_whole_states: list[Issue] = field(default_factory=list)

    def add_whole_state(self, name: str, state: Mapping[Any, Any], issue: Issue) -> None:
        """State that cannot be resharded, but holds wherever its parameter is stepped whole."""
        self.whole_states[name] = open_state(state)
        if not self._of_whole_states:
            self._of_whole_states.append(issue)
            self.not_reshardable.append(issue)

    def with_role(self, role: Role) -> list[Tensor]:
        return Model(self.tensors).with_role(role)

    def freeze(self, *details: object) -> Index:
        origin, model, training = (
            {key: value for key, value in vars(self).items() if key in part.__dataclass_fields__}
            for part in (Origin, Model, Training)
        )
        issues = (*Issue.each("warning", self.warnings), *Issue.each("suspect", self.suspects), *self.not_reshardable)
        details += (UnshardedStates(self.whole_states, self._of_whole_states),) if self.whole_states else ()
        issues += tuple(map(Issue.unusable, self.errors))
        return Index(Origin(**origin), Model(**model), Training(**training), {type(d): d for d in details}, issues)
