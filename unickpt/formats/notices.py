"""What a command warns of."""

import logging
from collections.abc import Iterable, Sequence

from unickpt.containers import trust
from unickpt.core.index import Index
from unickpt.errors import DamagedCheckpointError, listed
from unickpt.frameworks.transformer_engine import survey
from unickpt.terminal import printable_lines

OVERRULE = "If you know that the files are right, --no-strict (strict=False) continues."
log = logging.getLogger("unickpt")


class Notices:
    """The warnings of one command. Each is logged as it comes; those given at the start have been."""

    def __init__(self, strict: bool, warnings: Iterable[str] = ()) -> None:
        self._strict = strict
        self.warnings = list(warnings)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.warnings.append(warning)
            log.warning(printable_lines(warning))

    def check(self, suspects: Iterable[str]) -> None:
        """Signs of damage are errors, unless the user has turned that off."""
        suspects = list(dict.fromkeys(suspects))
        if self._strict:
            refuse_suspects(suspects)
        self.warn(suspects)


def refuse_suspects(suspects: Sequence[str]) -> None:
    if suspects := list(dict.fromkeys(suspects)):
        raise DamagedCheckpointError(*suspects[:-1], f"{suspects[-1]}\n{OVERRULE}")


def list_carried_data(index: Index) -> tuple[object, ...]:
    """All the inert data beside the model's tensors."""
    return (
        [(rank.engine, rank.client) for rank in index.training.ranks],
        [[group.options for group in groups] for groups in index.training.stage_groups],
        [tensor.scalars for tensor in index.tensors.values()],
        index.training.optimizer_state,
        index.model.extra_state,
    )


def check_carried_data(
    index: Index, summaries: dict[str, survey.Summary] | None = None, elsewhere: Iterable[str] = ()
) -> list[str]:
    """Warnings about the inert data. Raises if a pickle nested in the extra state is dangerous."""
    summaries = survey.summarise(index, thoroughly=True) if summaries is None else summaries
    warnings = survey.describe_growth(index.path, summaries)
    nested = (name for summary in summaries.values() for name in summary.unknown_names)
    if names := sorted({*trust.list_unknown_names(list_carried_data(index)), *nested, *elsewhere}):
        warnings.append(
            f"{index.path}: refers to {listed(names, 20)}. unickpt carries these as inert data and runs nothing, but "
            "torch.load and DeepSpeed's own loader will import and run them."
        )
    return warnings


def without_checksums(paths: Sequence[str]) -> list[str]:
    if not paths:
        return []
    return [f"No checksums in {listed(paths, 3)}, so corruption of the tensor data there cannot be detected."]
