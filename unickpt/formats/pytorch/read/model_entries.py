"""Finds the model in a state dict."""

from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

from unickpt.containers.rebuild import get_tensor_class
from unickpt.core.names import is_extra_state, is_parameter_name, strip_wrappers
from unickpt.errors import Malformed
from unickpt.formats.pytorch.read.state_dict import MODEL_KEYS
from unickpt.formats.pytorch.tree import Path, is_tensor, join_path
from unickpt.training.moving_average import is_average


class ModelEntries(NamedTuple):
    """Where the model is in a state dict."""

    key: str
    paths: dict[str, Path]  # by name
    others: list[str]  # the keys of other dicts with weights in them

    @property
    def is_top_level(self) -> bool:
        return all(len(path) == 1 for path in self.paths.values())


def find_model(entries: dict[Path, Any], trained: set[str]) -> ModelEntries:
    """The dict whose names the optimizer uses; failing that, the one under a usual key, or the largest."""
    members: dict[Path, list[Path]] = defaultdict(list)
    for path, value in entries.items():
        end = next((at + 1 for at, key in enumerate(path[:-1]) if key in MODEL_KEYS), None)
        if end or _is_module_state(path, value):
            members[path[: end or -1]].append(path)

    def merit(root: Path) -> tuple[int, ...]:
        own = [path for path in members[root] if _is_module_state(path, entries[path])]
        is_trained = any(_name(path, root) in trained for path in own)
        has_usual_key = bool(root) and root[-1] in MODEL_KEYS
        size = sum(prod(entries[path].shape) for path in own if is_tensor(entries[path]))
        return bool(own), is_trained, has_usual_key, size + len(own), not is_average(join_path(root)), -len(root)

    root = max(members, key=merit, default=())
    paths = _by_name(members[root], root, trained)
    others = [
        join_path(other) or "its top level"
        for other, found in members.items()
        if other != root and any(is_tensor(entries[path]) and is_parameter_name(join_path(path)) for path in found)
    ]
    return ModelEntries(join_path(root) or "its top level", paths, others)


def _by_name(members: list[Path], root: Path, trained: set[str]) -> dict[str, Path]:
    paths = {_name(path, root): path for path in members}
    if len(paths) < len(members):
        raise Malformed("two of its keys name the same tensor")
    # A job that flattens its own keys leaves the wrapper in them. In a Hugging Face model it is part of the name.
    if trained.isdisjoint(paths) and not trained.isdisjoint(name.removeprefix("model.") for name in paths):
        paths = {name.removeprefix("model."): path for name, path in paths.items() if name.startswith("model.")}
    return paths


def _name(path: Path, root: Path) -> str:
    return strip_wrappers(join_path(path[len(root) :]))


def _is_module_state(path: Path, value: Any) -> bool:
    return is_tensor(value) or is_extra_state(join_path(path)) or get_tensor_class(value) is not None
