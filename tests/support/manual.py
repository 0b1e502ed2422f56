"""Runs a page of the manual as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BUCKET_PAGE = ROOT / "docs" / "tasks" / "bucket.md"
_PROGRESS = re.compile(r"\r[^\n]*\n")


def blocks(text, *languages):
    return [found for found in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S) if found[0] in languages]


def matches(expected, printed):
    """An ellipsis stands for any text of one line, or alone for any lines."""
    lines = [
        r"(?:.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in expected.splitlines()
    ]
    return re.fullmatch("".join(lines), printed) is not None


def _run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, _PROGRESS.sub("", done.stdout.decode())


def follow(text, folder):
    """Each command has to print what the page shows. Its Python blocks then run as one program."""
    (folder / "tests").symlink_to(ROOT / "tests")
    for _, block in blocks(text, "console"):
        for example in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, expected = example.partition("\n")
            status, printed = _run(["bash", "-c", command], folder)
            assert matches(expected, printed), f"{command} printed:\n{printed}"
            assert status == ("Different:" in expected), f"{command} exited with {status}:\n{printed}"
    if program := "".join(block for _, block in blocks(text, "python")):
        status, printed = _run([sys.executable, "-c", program], folder)
        assert status == 0, printed
