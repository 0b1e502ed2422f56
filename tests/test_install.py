"""Real installations into empty environments. pip needs its package index, as it does for `make test`."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
PROBE = """
import importlib.metadata as metadata, json, pathlib, unickpt
folder = pathlib.Path(unickpt.__file__).parent
names = [found.name.lower().replace("-", "_") for found in metadata.distributions()]
print(json.dumps([str(folder), (folder / "py.typed").exists(), names]))
"""


def run(*argv, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" and not key.startswith("GIT_")}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(project):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=project)
    (built,) = (project / "dist").iterdir()
    return shutil.move(built, project.parent)


def git_url(project):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Add the project"]):
        run(*git, *command, cwd=project)
    return f"git+file://localhost{project}"


# Each extra, and a package that it has to bring.
EXTRAS = {
    "s3": "boto3",
    "gs": "gcsfs",
    "az": "adlfs",
    "hf": "huggingface_hub",
    "transformers": "transformers",
    "deepspeed": "deepspeed",
}
CASES = [(wheel, None), (git_url, "s3")]
if os.environ.get("UNICKPT_EXTRAS"):
    CASES = [(package, extra) for package in (wheel, git_url) for extra in (None, *EXTRAS)]


@pytest.mark.parametrize(("package", "extra"), CASES)
def test_installs_and_runs_outside_the_checkout(package, extra, copy, tmp_path):
    # A copy of the working tree, so that changes are tested before they are committed.
    project, environment = copy(ROOT / "unickpt", "project/unickpt").parent, tmp_path / "environment"
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, project)
    venv.create(environment, symlinks=True)
    python, command = environment / "bin/python", environment / "bin/unickpt"
    where = str(package(project))
    wanted = f"unickpt[{extra}] @ {where if '://' in where else f'file://{where}'}" if extra else where
    pins = ROOT / "configs/constraints.txt"
    run(*PIP, "--python", python, "install", "--no-compile", "--constraint", pins, wanted, cwd=tmp_path)
    shutil.rmtree(project)

    folder, is_typed, installed = json.loads(run(python, "-c", PROBE, cwd=tmp_path))
    assert folder.startswith(str(environment)) and is_typed
    assert EXTRAS.get(extra, "numpy") in installed
    assert ("torch" in installed) == (extra in ("transformers", "deepspeed"))
    assert ("deepspeed" in installed) == (extra == "deepspeed")
    families = [
        {path.name for path in root.glob("models/families/*.toml")} for root in (Path(folder), ROOT / "unickpt")
    ]
    assert families[0] == families[1] != set()

    copy("megatron-gpt-bf16-tp2pp2dp2")
    assert "Wrote" in run(command, "convert", "saved", "converted/tag", cwd=tmp_path)
    assert "TP2 x PP2 x DP2" in run(command, "inspect", "converted", cwd=tmp_path)
    assert ": OK" in run(command, "verify", "converted", cwd=tmp_path)
    assert "Same" in run(python, "-m", "unickpt", "diff", "saved", "converted", cwd=tmp_path)
    assert "Wrote" in run(command, "reshape", "saved", "reshaped/tag", "--tp", "1", "--dp", "3", cwd=tmp_path)
    assert "Wrote" in run(command, "convert", "saved", "model", "--to", "hf", cwd=tmp_path)
