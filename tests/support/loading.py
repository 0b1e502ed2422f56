"""One load on real ranks, and what came of it."""

import logging
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import numpy as np

import unickpt
from tests.support import jobs, snapshot


@dataclass
class Outcome:
    result: object
    error: Exception | None
    log: str
    before: snapshot.Snapshot
    after: snapshot.Snapshot

    @property
    def is_untouched(self):
        before, after = self.before, self.after
        return (
            (before.tensors.keys(), before.state, before.options) == (after.tensors.keys(), after.state, after.options)
            and all(np.array_equal(value, after.tensors[key]) for key, value in before.tensors.items())
            and all(np.array_equal(value, after.working[key]) for key, value in before.working.items())
        )


def attempt(job, load):
    """Returns an outcome for each rank. `load` gets the engine."""

    def work():
        engine = jobs.start(job, seed=2)
        handler = BufferingHandler(100)
        logging.getLogger("unickpt").addHandler(handler)
        before, result, error = snapshot.take(engine, job), None, None
        try:
            result = load(engine)
        except unickpt.UnickptError as raised:
            error = raised
        log = "\n".join(record.getMessage() for record in handler.buffer)
        return Outcome(result, error, log, before, snapshot.take(engine, job))

    return jobs.launch(job.world, work)


def loaded(job, folder, **options):
    """Rank 0's outcome."""
    outcomes = attempt(job, lambda engine: unickpt.load(engine, folder, **options))
    assert [outcome.error for outcome in outcomes] == [None] * job.world
    assert not any(outcome.log for outcome in outcomes[1:])
    return outcomes[0]


def refused(job, folder, kind, untouched=True, **options):
    """The message, which every rank must have raised."""
    outcomes = attempt(job, lambda engine: unickpt.load(engine, folder, **options))
    assert {(type(outcome.error), str(outcome.error)) for outcome in outcomes} == {(kind, str(outcomes[0].error))}
    assert not untouched or all(outcome.is_untouched for outcome in outcomes)
    return str(outcomes[0].error)
