"""`unickpt.run` under the real launchers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import unickpt.run
from tools.ranks import free_port, torch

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


def test_the_ranks_that_lightning_starts_get_the_plugin_too(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        _store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    command = [sys.executable, "-m", "unickpt.run", "--fallback=1", SCRIPT.with_name("with_lightning.py"), "rank"]
    subprocess.run(command, check=True, cwd=tmp_path, env=env, timeout=300)
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in range(2)] == ["1", "1"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [([], "give the script"), (["none.py"], "no such script"), (["--rules", "none.toml", str(SCRIPT)], "none.toml")],
)
def test_mistakes_show_before_the_script_starts(arguments, complaint, capsys):
    with pytest.raises(SystemExit):
        unickpt.run.main(arguments)
    assert complaint in capsys.readouterr().err
