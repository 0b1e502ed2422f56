"""Ask the installed transformers about a class, in a process of its own.

Inside a ZeRO-3 job `from_pretrained` would wait for the other ranks, and the caller should not have to import torch.
No weight is read, nothing is downloaded, and no code from the model's folder runs.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from unickpt.frameworks.huggingface.config import Config

NO_TRANSFORMERS = "transformers is not installed (pip install 'unickpt[transformers]')"
_START = "import sys; sys.path[:] = sys.argv[1:]; from unickpt.models.class_server import serve; serve()"
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "0"}
_SECONDS, _IDLE_SECONDS = 600, 10
# They choose kernels, code or a quantiser, and no weight.
_NOT_FOR_THE_PROBE = ("_implementation", "quantization_config", "fusion_config", "distributed_config", "auto_map")


class Unanswered(Exception):
    """Its text says why."""


class _Server:
    """It takes seconds to start, so it stays for further questions until it has been idle for a while."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._timer: threading.Timer | None = None

    def _stop(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                process.kill()
                with suppress(BrokenPipeError):
                    process.communicate()

    def _after(self, seconds: float, action: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, action)
        self._timer.daemon = True
        self._timer.start()

    def ask(self, question: str) -> str:
        """An empty answer means that the process has died, or took too long."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, *filter(None, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    env=os.environ | _ENVIRONMENT,
                )
            assert self._process.stdout
            self._after(_SECONDS, self._process.kill)
            try:
                with suppress(BrokenPipeError):
                    print(question, file=self._process.stdin, flush=True)
                return self._process.stdout.readline()
            except BaseException:  # its answer would pass for the next one's
                self._process.kill()
                self._process.wait()
                raise
            finally:
                self._after(_IDLE_SECONDS, self._stop)


_server = _Server()


def ask(question: str, config: Config, *arguments: Any) -> Any:
    """`question` is a function of `class_server`. Raises Unanswered."""
    if not find_spec("transformers"):
        raise Unanswered(NO_TRANSFORMERS)
    if not (line := _server.ask(json.dumps([question, _strip(config), *arguments]))):
        raise Unanswered(f"transformers ended, or did not build it within {_SECONDS} s")
    is_answered, answer = json.loads(line)
    if not is_answered:
        raise Unanswered(f"transformers could not tell its weights ({answer})")
    return answer


def _strip(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _strip(value) for key, value in config.items() if not any(part in key for part in _NOT_FOR_THE_PROBE)}
