"""Runs a checkpoint's file checks, on several cores where there are many."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from unickpt.core.checks import FileCheck
from unickpt.core.report import Issue
from unickpt.errors import DamagedCheckpointError
from unickpt.transfer import forks
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader

_HEADERS_WORTH_A_PROCESS = 128


class CheckReport(NamedTuple):
    """What the checks found, sorted."""

    issues: list[Issue]
    damage: list[str]


class _Outcome(NamedTuple):
    found: list[Issue]
    damage: list[str]
    headers: list[Any]


def run_checks(checks: Iterable[FileCheck], workers: int | None = None) -> CheckReport:
    checks, pool = list(checks), Pool(workers)
    headers = sum(len(check.headers) for check in checks)
    processes = max(min(pool.workers, forks.count_processes(), len(checks), headers // _HEADERS_WORTH_A_PROCESS), 1)
    own, *others = (range(first, len(checks), processes) for first in range(processes))
    with forks.started([partial(_run, checks, share, pool) for share in others]) as results:
        outcomes = _run(checks, own, pool)
        for result in results:
            outcomes |= result
            for at, outcome in result.items():
                for lazy, header in zip(checks[at].headers, outcome.headers, strict=False):
                    lazy.put(header)
    outcomes |= _run(checks, [at for at in range(len(checks)) if at not in outcomes], pool)
    issues = {issue for outcome in outcomes.values() for issue in outcome.found}
    return CheckReport(sorted(issues), sorted({problem for each in outcomes.values() for problem in each.damage}))


def _run(checks: list[FileCheck], share: Sequence[int], pool: Pool) -> dict[int, _Outcome]:
    outcomes = {}

    def run(at: int, _: ViewReader) -> None:
        check = checks[at]
        outcome = outcomes[at] = _Outcome([], [], [])
        try:
            outcome.found.extend(check.run())
            outcome.headers.extend(lazy.peek() for lazy in check.headers)
        except DamagedCheckpointError as error:
            outcome.damage.extend(error.problems)

    pool.run(share, run, light=True)
    return outcomes
