"""TRL's trainers resume as the plain Trainer does."""

import pytest

from tests.support.trl_jobs import train


@pytest.mark.parametrize(
    ("kind", "old", "new"), [("sft", "ddp", "zero2"), ("dpo", "ddp", "zero2"), ("dpo", "zero2", "ddp")]
)
def test_a_run_continues_on_fewer_ranks_under_another_back_end(kind, old, new, tmp_path):
    expected = train(kind, 2, tmp_path / "old", old)[0]
    assert train(kind, 1, tmp_path / "new", new, tmp_path / "old/checkpoint-2")[0] == pytest.approx(expected, abs=1e-5)


def test_grpo_generates_for_the_next_prompts_on_fewer_ranks(tmp_path):
    prompts = train("grpo", 2, tmp_path / "old")[1]
    assert train("grpo", 1, tmp_path / "new", resume=tmp_path / "old/checkpoint-2")[1] == prompts[2:] != []
