from pathlib import Path

import pytest

import unickpt
from tests.support.files import tag_of
from tests.support.paths import sample


@pytest.fixture
def save(copy):
    """Puts a tag folder at a path, as `save_checkpoint` does."""

    def make(path, latest=True):
        tag = copy(tag_of(sample("ds0.20-zero1-bf16-dp2-richclient")), path)
        if latest:
            (tag.parent / "latest").write_text(tag.name)
        return tag

    return make


def found(path, tag=None):
    return Path(unickpt.open(path, tag).path)


@pytest.mark.parametrize("latest", [True, False], ids=["latest", "no-latest"])
@pytest.mark.parametrize(
    ("path", "beside"),
    [
        ("run/global_step3", ["zero_to_fp32.py"]),
        ("run/checkpoint-3/global_step3", ["scheduler.pt", "trainer_state.json", "rng_state_0.pth"]),
        ("run/state/pytorch_model", ["random_states_0.pkl", "scheduler.bin"]),
        ("run/checkpoints/epoch=0-step=3.ckpt/checkpoint", ["zero_to_fp32.py"]),
    ],
    ids=["save-dir", "trainer", "accelerate", "lightning"],
)
def test_a_tag_is_found_from_every_folder_above_it(path, beside, latest, save, tmp_path):
    tag = save(path, latest)
    for name in beside:
        (tag.parent / name).write_text("no checkpoint")
    (tmp_path / "run/logs").mkdir()
    for folder in (tag, *(parent for parent in tag.parents if tmp_path in parent.parents)):
        assert found(folder) == tag
    assert Path(unickpt.convert(tmp_path / "run")) == tag.with_name(f"{tag.name}_universal")
    assert (tag.parent / "latest_universal").read_text() == f"{tag.name}_universal"
    assert found(tmp_path / "run") == tag


def test_latest_decides_and_a_tag_overrides_it(save, tmp_path):
    other, latest = save("z"), save("a")
    assert found(tmp_path) == latest
    for spelling in ("z", "z/", "./z"):
        assert found(tmp_path, spelling) == other
    assert found(other, "z") == other


def test_several_tags_without_latest_are_listed_and_none_is_guessed(save, tmp_path):
    for name in ("a", "b"):
        save(name, latest=False)
    with pytest.raises(unickpt.AmbiguousCheckpointError, match="a, b.*its tag"):
        found(tmp_path)


def test_a_trainers_output_folder_needs_a_choice(save, tmp_path):
    first, second = save("checkpoint-2/global_step2"), save("checkpoint-3/global_step3")
    both = "checkpoint-2/global_step2, checkpoint-3/global_step3"
    with pytest.raises(unickpt.AmbiguousCheckpointError, match=both):
        found(tmp_path)
    with pytest.raises(unickpt.CheckpointNotFoundError, match=f"It has: {both}"):
        found(tmp_path, "checkpoint-3")
    assert found(tmp_path, "global_step3") == found(tmp_path, "checkpoint-3/global_step3") == second
    assert Path(unickpt.open(first.parent, strict=False).path) == first


def test_latest_universal_decides_among_outputs(save, tmp_path):
    tag = save("run/tag")
    for name in ("z", "a", "m"):
        unickpt.convert(tag, tmp_path / "converted" / name)
    assert found(tmp_path / "converted") == tmp_path / "converted/m"
    assert found(tmp_path / "converted", "z") == tmp_path / "converted/z"


def test_hidden_folders_do_not_count(save, tmp_path):
    save(".trash", latest=False)
    tag = save("tag", latest=False)
    assert found(tmp_path) == tag


@pytest.mark.parametrize("text", [b"tag\n", b"tag\r\n", b"\xef\xbb\xbftag", b"./tag/"])
def test_latest_may_have_been_written_by_hand(text, save, tmp_path):
    save("other")
    tag = save("tag")
    (tmp_path / "latest").write_bytes(text)
    assert found(tmp_path) == tag


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ("gone", "no checkpoint"), ("../run/tag", "leads out")])
def test_a_broken_latest_is_an_error_that_lists_the_tags(text, cause, save):
    tag = save("run/tag")
    (tag.parent / "latest").write_text(text)
    with pytest.raises(unickpt.DamagedCheckpointError, match=f"{cause}.*its tag: tag"):
        found(tag.parent)
    assert found(tag.parent, "tag") == tag


def test_a_wrong_tag_does_not_fall_back_to_latest(save):
    tag = save("run/tag")
    with pytest.raises(unickpt.CheckpointNotFoundError, match="'gat'. It has: tag"):
        found(tag.parent, "gat")
    with pytest.raises(unickpt.UsageError, match="leads out"):
        found(tag.parent, "../run/tag")


def test_relative_paths_and_links(save, tmp_path, monkeypatch):
    tag = save("run/tag")
    (tmp_path / "best").symlink_to(tag)
    monkeypatch.chdir(tag)
    assert found(".") == found("..") == found("../tag/") == tag
    assert Path(unickpt.convert(tmp_path / "best")) == tmp_path / "best_universal"


@pytest.mark.parametrize(
    ("name", "cause"), [("gone", "does not exist"), (".", "no checkpoint"), ("x.txt", "is a file")]
)
def test_a_path_without_a_checkpoint(name, cause, tmp_path):
    (tmp_path / "x.txt").touch()
    with pytest.raises(unickpt.CheckpointNotFoundError, match=cause):
        found(tmp_path / name)
