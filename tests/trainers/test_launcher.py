"""`unickpt.run` under the real launchers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import unickpt.run
from tools.ranks import free_port

SCRIPT = Path(__file__).parent / "scripts" / "report_launch.py"
LAUNCHERS = {
    "torchrun": (["torch.distributed.run", "--nproc_per_node=1", "-m"], []),
    "deepspeed": (["deepspeed.launcher.runner", "--num_gpus=1", "--module"], ["--local_rank=0"]),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_script_runs_as_it_would_alone_with_the_plugin_installed(launcher, tmp_path):
    (module, *flags), inserted = LAUNCHERS[launcher]
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    arguments = ["--rules", "the script's own", str(tmp_path)]
    command = [sys.executable, "-m", module, *address, *flags, "unickpt.run", "--trust", "a.B", SCRIPT, *arguments]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=300)
    report = json.loads((tmp_path / "0.json").read_text())
    assert report["argv"] == [str(SCRIPT), *inserted, *arguments]
    assert (report["path"], report["early"]) == (str(SCRIPT.parent.resolve()), False)
    assert report["loader"].startswith(str(Path(unickpt.__file__).parent))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [([], "give the script"), (["none.py"], "no such script"), (["--rules", "none.toml", str(SCRIPT)], "none.toml")],
)
def test_mistakes_show_before_the_script_starts(arguments, complaint, capsys):
    with pytest.raises(SystemExit):
        unickpt.run.main(arguments)
    assert complaint in capsys.readouterr().err
