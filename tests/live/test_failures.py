"""One bad file makes every rank raise the same error."""

import pytest

import unickpt
from tests.support.files import flip_bit, save, tag_of
from tests.support.jobs import Job
from tests.support.loading import attempt, loaded, refused
from unickpt import DamagedCheckpointError
from unickpt.containers import torch_load

SOURCE, TARGET = Job(dp=4, dtype="bf16", stage=2), Job(dp=2, dtype="bf16")


@pytest.fixture
def tag(original, copy):
    return tag_of(copy(original(SOURCE).folder))


def shard(tag, rank):
    return tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


@pytest.mark.old_deepspeed
@pytest.mark.parametrize("rank", [0, 3])
def test_a_flipped_bit_is_found_by_the_ranks_together(rank, tag):
    flip_bit(shard(tag, rank), "data/1")
    message = refused(TARGET.but(dp=3), tag, DamagedCheckpointError, untouched=False)
    assert shard(tag, rank).name in message and "CRC-32" in message and "partly loaded" in message
    assert "without checksums" in loaded(TARGET, tag, verify=False).log


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: flip_bit(path, "data.pkl"),
        lambda path: path.write_bytes(shard(path.parent, 1).read_bytes()),
    ],
    ids=["missing", "truncated", "lfs", "pickle", "copied over"],
)
def test_other_damage_is_found_before_the_engine_changes(damage, tag):
    damage(shard(tag, 2))
    assert shard(tag, 2).name in refused(TARGET, tag, DamagedCheckpointError)


def test_strict_false_only_warns_about_a_file_of_another_name(tag):
    save(torch_load.load(str(shard(tag, 3))).root, shard(tag, 3), shard(tag, 2).stem)
    assert "strict=False" in refused(TARGET, tag, DamagedCheckpointError)
    assert shard(tag, 3).name in loaded(TARGET, tag, strict=False).log


def test_a_file_that_no_rank_needs_is_still_checked(original, copy):
    tag = tag_of(copy(original(SOURCE.but(stage=3)).folder))
    (tag / "zero_pp_rank_3_mp_rank_00_model_states.pt").write_bytes(b"")
    assert "zero_pp_rank_3_mp_rank_00_model_states.pt" in refused(TARGET, tag, DamagedCheckpointError)


def test_each_rank_opens_only_the_shards_that_it_needs(tag, monkeypatch):
    from unickpt.storage.local import reading

    opened, open_file = set(), reading._open
    monkeypatch.setattr(reading, "_open", lambda path: opened.add(path) or open_file(path))
    outcomes = attempt(SOURCE, lambda engine: unickpt.load(engine, tag) and opened)
    for rank, outcome in enumerate(outcomes):
        assert {path for path in outcome.result if "optim" in path} == {str(shard(tag, rank))}
