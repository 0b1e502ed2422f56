"""Replaces functions of a framework once the job has imported it, since scripts set its variables before they do."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
_originals: dict[tuple[Any, str], Function] = {}


def patch(owner: Any, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    own = _originals.setdefault((owner, name), getattr(owner, name))

    @functools.wraps(own)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(own, *args, **kwargs)

    setattr(owner, name, patched)


def get_original(owner: Any, name: str) -> Function:
    """The framework's own function, whether it is replaced or not."""
    return _originals.get((owner, name)) or getattr(owner, name)


def run_after_import(module: str, action: Callable[[], None]) -> None:
    if sys.modules.get(module):
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(module, action))


def undo_all() -> None:
    for finder in [finder for finder in sys.meta_path if isinstance(finder, _AfterImport)]:
        sys.meta_path.remove(finder)
    while _originals:
        (owner, name), own = _originals.popitem()
        setattr(owner, name, own)


class _AfterImport:
    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module = module
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._module:
                    self._action()

            loader.exec_module = execute_and_act
        return spec
