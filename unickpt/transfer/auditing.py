"""Runs a checkpoint's audits, on several cores where there are many."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from unickpt.errors import DamagedCheckpointError
from unickpt.model.index import Audit
from unickpt.model.optimizer_state import Uncuttable
from unickpt.transfer import forks
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import Reader

_HEADERS_WORTH_A_PROCESS = 128


class AuditReport(NamedTuple):
    doubts: list[str]
    damage: list[str]
    uncuttable: list[Uncuttable]


class _Outcome(NamedTuple):
    found: list[str | Uncuttable]
    damage: list[str]
    headers: list[Any]


def run_audits(audits: Iterable[Audit], workers: int | None = None) -> AuditReport:
    audits, pool = list(audits), Pool(workers)
    headers = sum(len(audit.holders) for audit in audits)
    processes = max(min(pool.workers, forks.most_processes(), len(audits), headers // _HEADERS_WORTH_A_PROCESS), 1)
    own, *others = (range(first, len(audits), processes) for first in range(processes))
    with forks.started([partial(_run, audits, share, pool) for share in others]) as results:
        outcomes = _run(audits, own, pool)
        for result in results:
            outcomes |= result
            for at, outcome in result.items():
                for holder, header in zip(audits[at].holders, outcome.headers, strict=False):
                    setattr(holder, audits[at].attribute, header)
    outcomes |= _run(audits, [at for at in range(len(audits)) if at not in outcomes], pool)
    found = {each for outcome in outcomes.values() for each in outcome.found}
    return AuditReport(
        sorted(each for each in found if isinstance(each, str)),
        sorted({problem for outcome in outcomes.values() for problem in outcome.damage}),
        sorted(each for each in found if isinstance(each, Uncuttable)),
    )


def _run(audits: list[Audit], share: Sequence[int], pool: Pool) -> dict[int, _Outcome]:
    outcomes = {}

    def run(at: int, _: Reader) -> None:
        audit = audits[at]
        outcome = outcomes[at] = _Outcome([], [], [])
        try:
            outcome.found.extend(audit.run())
            outcome.headers.extend(getattr(holder, audit.attribute) for holder in audit.holders)
        except DamagedCheckpointError as error:
            outcome.damage.extend(error.problems)

    pool.run(share, run, light=True)
    return outcomes
