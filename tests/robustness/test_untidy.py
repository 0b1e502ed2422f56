"""An untidy folder gives the same bytes as a clean one."""

import os
import shutil

import pytest

import unickpt
from tests.support.files import digests, tag_of
from tests.support.paths import CONFIGS, sample
from unickpt.sharding.rules import load_rules

CASE = "ds0.20-zero2-bf16-dp3-frozen-tied"
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
RULES = CONFIGS / "tiny-gpt.toml"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    output = tmp_path_factory.mktemp("clean") / "output"
    unickpt.convert(sample(CASE), output, to="universal")
    return digests(output)


@pytest.fixture
def same(passed, clean):
    def check(folder):
        assert digests(passed(folder)) == clean

    return check


@pytest.mark.parametrize("name", ["my run", "run[1]", "a+b (copy)", "größe-模型", "*?{a,b}$x'%s\\d", "-x", "caf\udce9"])
def test_odd_characters_in_both_paths(name, copy, cli, clean, tmp_path):
    saved, output = copy(CASE, name), tmp_path / "to" / name / name
    assert (
        cli("convert", saved, output, "--to", "universal")[0]
        == cli("verify", saved)[0]
        == cli("verify", output.parent)[0]
        == 0
    )
    assert cli("diff", saved, output.parent)[0] == 0
    assert digests(output) == clean
    assert (output.parent / "latest_universal").read_bytes() == os.fsencode(name)


@pytest.mark.parametrize(
    ("cwd", "path"),
    [
        ("", "saved/"),
        ("", "./saved//global_step3/"),
        ("saved", "."),
        ("saved/global_step3", ".."),
        ("saved", "../saved"),
    ],
)
def test_relative_paths_and_trailing_slashes(cwd, path, copy, same, tmp_path, monkeypatch):
    copy(CASE)
    monkeypatch.chdir(tmp_path / cwd)
    same(path)


@pytest.mark.parametrize("linked", ["", "global_step3", "global_step3/*", "latest"])
def test_links_to_folders_and_files(linked, copy, same, tmp_path):
    saved = copy(CASE)
    for number, path in enumerate(list(saved.glob(linked)) if linked else [saved]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    same(saved)


def test_an_output_that_is_a_link_stays_one(clean, tmp_path):
    (tmp_path / "disk/real").mkdir(parents=True)
    (tmp_path / "output").symlink_to("disk/real")
    for force in (False, True):
        unickpt.convert(sample(CASE), tmp_path / "output", to="universal", force=force)
    assert (tmp_path / "output").is_symlink() and digests(tmp_path / "disk/real") == clean
    assert (tmp_path / "latest_universal").read_text() == "output" and os.listdir(tmp_path / "disk") == ["real"]


def test_a_read_only_source_is_not_touched(copy, same):
    saved = copy(CASE)
    paths = [saved, *saved.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    # Permissions do not bind root, but any change would show in these times.
    before = [path.stat().st_ctime_ns for path in paths]
    same(saved)
    assert [path.stat().st_ctime_ns for path in paths] == before


@pytest.mark.parametrize("text", ["{}\n", "{}\r\n", "\ufeff{}", None])
@pytest.mark.parametrize("tag", ["global_step3", "best (epoch 2)"])
def test_pointers_and_custom_tags(tag, text, copy, same):
    saved = copy(CASE)
    tag_of(saved).rename(saved / tag)
    (saved / "latest").unlink()
    if text:
        (saved / "latest").write_bytes(text.format(tag).encode())
        copy(tag_of(sample("ds0.20-zero1-bf16-dp11")), "saved/global_step9")
    same(saved)


def test_several_tags_and_no_pointer_are_listed(copy, stopped):
    saved = copy(CASE)
    copy(tag_of(saved), "saved/best")
    (saved / "latest").unlink()
    stopped(saved, "best, global_step3")


def test_strays_are_ignored(copy, same):
    saved = copy(CASE)
    tag = tag_of(saved)
    for path in list(tag.iterdir()):
        for name in (f"{path.name}.bak", f"{path.name}.tmp", f"{path.stem} (1).pt", f"._{path.name}", f"{path.name}~"):
            (tag / name).write_bytes(b"\0\5\26\7")
    for folder in (saved, tag):
        (folder / ".DS_Store").write_bytes(b"\0")
        (folder / "._latest").write_bytes(b"\0")
        (folder / "lost+found").mkdir()
    shutil.copyfile(tag / SHARD, tag / f"old_{SHARD.replace('rank_1', 'rank_3')}")
    same(saved)


@pytest.mark.parametrize("place", ["global_step3_universal", "global_step3/universal", "global_step3/zero"])
def test_an_earlier_output_inside_the_source_is_ignored(place, copy, same):
    saved = copy(CASE)
    unickpt.convert(sample("ds0.20-zero1-bf16-dp11"), saved / place, to="universal")
    (saved / "latest").unlink()
    same(saved)


def test_strays_in_an_output_are_ignored(passed, tmp_path):
    output = tmp_path / "earlier"
    unickpt.convert(sample(CASE), output, to="universal")
    for folder in (output, output / "zero", min(output.glob("zero/*/fp32.pt")).parent):
        for name in (".DS_Store", "._fp32.pt", "fp32 (1).pt", "unickpt.json.bak"):
            (folder / name).write_bytes(b"\0")
    assert unickpt.diff(sample(CASE), passed(output)).same


def meaning(path):
    return [(rule.pattern.text, rule.placement) for rule in load_rules(path).rules]


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"# Größe\n{text}".encode("cp1252"),
        lambda text: text.replace(" = ", "\xa0=\t").replace("\n", "  \n    ").encode(),
        lambda text: text.replace('"split"', "'Split '").rstrip().encode(),
        lambda text: f"```toml\n{text}```\n".encode(),
    ],
    ids=["notepad", "cr", "powershell", "cp1252", "pasted", "capitals", "fenced"],
)
def test_rules_as_people_save_them(retype, tmp_path):
    (tmp_path / "rules.toml").write_bytes(retype(RULES.read_text()))
    assert meaning(tmp_path / "rules.toml") == meaning(RULES) != []


def test_a_misspelt_key_is_named(stopped, tmp_path):
    (tmp_path / "rules.toml").write_text("[[rule]]\nmatch = '.*'\nplacment = 'first'\n")
    stopped(sample(CASE), "rules.toml", "'placment'", "'placement'", flags=["--rules", tmp_path / "rules.toml"])


def test_an_empty_rules_file_is_refused(tmp_path):
    (tmp_path / "rules.toml").touch()
    with pytest.raises(unickpt.PlacementError, match="rules.toml: holds no rules"):
        unickpt.reshape(sample(CASE), tmp_path / "new/step", rules=tmp_path / "rules.toml")
