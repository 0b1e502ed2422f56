"""FP8 state in live engines, on a module that stands in for Transformer Engine's."""

import os

import pytest

import unickpt
from tests.support import fp8, jobs
from tests.support.jobs import Job
from tests.support.loading import refused
from tools import gpt

TP2 = Job("gpt", tp=2, dp=1)


@pytest.fixture
def with_state(monkeypatch):
    """Gives every linear layer what `make` returns for its TP rank."""

    def patch(make):
        def get_extra_state(self):
            return vars(self).setdefault("fp8", make(self.tp.rank))

        monkeypatch.setattr(gpt.Linear, "get_extra_state", get_extra_state)
        monkeypatch.setattr(gpt.Linear, "set_extra_state", lambda self, state: vars(self).update(fp8=state))
        monkeypatch.setattr(jobs.snapshot, "take", lambda *_: jobs.snapshot.Snapshot())

    return patch


def loaded_states(job, folder, save_to=None):
    def load(engine):
        unickpt.load(engine, folder, rules=job.rules)
        state = getattr(engine.module, "2").up.fp8
        return (
            type(state).__name__,
            fp8.raw(state),
            {key: value.tolist() for key, value in fp8.decode(state).items() if key in fp8.TENSORS},
        )

    return jobs.resumed(job, load, save_to).results


@pytest.mark.parametrize("encoding", fp8.ENCODINGS)
def test_fp8_state_survives_tp2_to_tp1_to_tp2(encoding, with_state, tmp_path):
    saved = [fp8.encode(fp8.state(rank), encoding) for rank in range(2)]
    with_state(lambda rank: saved[rank])
    jobs.uninterrupted(TP2, tmp_path / "a")
    with_state(lambda rank: None)
    assert [raw for _, raw, _ in loaded_states(TP2, tmp_path / "a")] == list(map(fp8.raw, saved))
    (one,) = loaded_states(TP2.but(tp=1), tmp_path / "a", tmp_path / "b")
    assert one[0] == type(saved[0]).__name__
    assert one[2] == {key: value.tolist() for key, value in fp8.joined([fp8.state(0), fp8.state(1)]).items()}
    assert loaded_states(TP2, tmp_path / "b") == [one, one]
    assert unickpt.diff(tmp_path / "a", tmp_path / "b", rules=TP2.rules).differences == []


class Unknown:
    pass


class Command:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(("payload", "name"), [(Unknown(), "Unknown"), (Command(), "getcwd")], ids=["class", "call"])
def test_the_module_gets_no_pickle_that_is_not_trusted(payload, name, with_state, tmp_path):
    with_state(lambda rank: fp8.encode({"recipe": payload}, "blob"))
    jobs.uninterrupted(TP2.but(tp=1), tmp_path)
    assert name in refused(TP2.but(tp=1), tmp_path, unickpt.UnsafeCheckpointError)
