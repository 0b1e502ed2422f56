"""Runs a checkpoint's audits, on several cores where there are many."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from unickpt.core.index import FileCheck
from unickpt.core.optimizer_state import Uncuttable
from unickpt.errors import DamagedCheckpointError
from unickpt.transfer import forks
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader

_HEADERS_WORTH_A_PROCESS = 128


class CheckReport(NamedTuple):
    doubts: list[str]
    damage: list[str]
    uncuttable: list[Uncuttable]


class _Outcome(NamedTuple):
    found: list[str | Uncuttable]
    damage: list[str]
    headers: list[Any]


def run_checks(checks: Iterable[FileCheck], workers: int | None = None) -> CheckReport:
    checks, pool = list(checks), Pool(workers)
    headers = sum(len(check.holders) for check in checks)
    processes = max(min(pool.workers, forks.most_processes(), len(checks), headers // _HEADERS_WORTH_A_PROCESS), 1)
    own, *others = (range(first, len(checks), processes) for first in range(processes))
    with forks.started([partial(_run, checks, share, pool) for share in others]) as results:
        outcomes = _run(checks, own, pool)
        for result in results:
            outcomes |= result
            for at, outcome in result.items():
                for holder, header in zip(checks[at].holders, outcome.headers, strict=False):
                    setattr(holder, checks[at].attribute, header)
    outcomes |= _run(checks, [at for at in range(len(checks)) if at not in outcomes], pool)
    found = {each for outcome in outcomes.values() for each in outcome.found}
    return CheckReport(
        sorted(each for each in found if isinstance(each, str)),
        sorted({problem for outcome in outcomes.values() for problem in outcome.damage}),
        sorted(each for each in found if isinstance(each, Uncuttable)),
    )


def _run(checks: list[FileCheck], share: Sequence[int], pool: Pool) -> dict[int, _Outcome]:
    outcomes = {}

    def run(at: int, _: ViewReader) -> None:
        check = checks[at]
        outcome = outcomes[at] = _Outcome([], [], [])
        try:
            outcome.found.extend(check.run())
            outcome.headers.extend(getattr(holder, check.attribute) for holder in check.holders)
        except DamagedCheckpointError as error:
            outcome.damage.extend(error.problems)

    pool.run(share, run, light=True)
    return outcomes
