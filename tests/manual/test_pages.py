import re
import shlex
import subprocess
import sys

import pytest

from tests.support.manual import BUCKET_PAGE, PAGES, blocks, follow, matches
from tests.support.paths import ROOT
from unickpt.cli.arguments import parse


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def test_the_examples_print_what_the_pages_show_and_leave_each_other_alone(tmp_path):
    made = []
    for number, page in enumerate(PAGES):
        if page != BUCKET_PAGE and blocks(page.read_text(), "console"):
            (folder := tmp_path / str(number)).mkdir()
            follow(page.read_text(), folder)
            made += [path.name for path in folder.iterdir() if path.name != "tests"]
    assert made and sorted(made) == sorted(set(made))


@pytest.mark.parametrize(
    ("expected", "is_match"),
    [("a b\nc\n", True), ("a…\n…\n", True), ("…\nc\n", True), ("a b\n", False), ("a…c\n", False), ("", False)],
)
def test_only_an_ellipsis_leaves_output_out(expected, is_match):
    assert matches(expected, "a b\nc\n") == is_match


@each([page for page in PAGES if page.parent.name == "tasks"])
def test_a_task_opens_with_an_example(page):
    assert re.search(r"```(\w+)", page.read_text())[1] == "console"


def test_commands_for_a_cluster_have_flags_that_exist():
    lines = [line for page in PAGES for _, block in blocks(page.read_text(), "sh") for line in block.splitlines()]
    commands = [found[1] for line in lines if (found := re.search(r"(?:^|-m )unickpt ([a-z]+ .*)", line))]
    assert commands
    for command in commands:
        parse(shlex.split(command, comments=True))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_to_every_page():
    reached = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page}: {path}#{anchor}"
            reached |= {target} if page == PAGES[0] else set()
    assert reached >= set(PAGES[1:])


def test_the_demo_ends_as_the_uninterrupted_run(tmp_path):
    command = [sys.executable, "-m", "tools.demo", "--folder", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "run/model/model.safetensors").exists() and (tmp_path / "loss.png").exists()
