"""Model files: the module's values, the names of the optimizer's parameters, and the training state."""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from unickpt.containers import torch_load
from unickpt.core import limits
from unickpt.core.checks import Lazy
from unickpt.core.geometry import Shape, as_shape
from unickpt.core.names import EXTRA_STATE, is_extra_state, to_state_dict_key
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.training import RankState
from unickpt.errors import UnsafeCheckpointError, parsing, raise_all
from unickpt.frameworks.deepspeed.engine_state import TENSOR_KEYS, split_rank_state
from unickpt.frameworks.deepspeed.names import check_inner_name

WHAT = "a DeepSpeed model file"


def flatten(module: Any, path: str) -> dict[str, Any]:
    """A state dict by dotted names. Megatron nests one dict in another where others join the names."""
    values: dict[str, Any] = {}
    visited = 0

    def visit(entries: dict[Any, Any], prefix: str) -> None:
        nonlocal visited
        visited += len(entries)
        limits.check(path, "the number of its tensors", visited, limits.TENSORS)
        for key, value in entries.items():
            limits.check(path, "the length of a name", len(prefix) + len(key), limits.NAME_LENGTH)
            if isinstance(value, dict) and not key.endswith(EXTRA_STATE):
                visit(value, f"{prefix}{key}.")
            else:
                values[prefix + key] = value

    visit(fields(module), "")
    return values


def _shapes(saved: dict[str, Any]) -> dict[str, Shape]:
    return {str.__str__(name): as_shape(shape) for name, shape in saved.items()}


@dataclass
class ModelFile:
    """One model-parallel rank's model file, taken apart."""

    path: str
    values: dict[str, Any]
    flats: list[dict[str, Shape]] | None  # the parameters of each flat buffer, in its order
    buffer_names: list[str]
    shared: dict[str, str]
    frozen_shapes: dict[str, Shape] | None
    frozen_fragments: dict[str, Any]
    optimizer: Any  # without ZeRO
    state: RankState
    suspects: list[str]
    left_out: dict[Any, UnsafeCheckpointError] = field(default_factory=dict)
    module_versions: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str) -> "ModelFile":
        file = torch_load.load(path, needs=TENSOR_KEYS.__contains__)
        root = file.root
        with parsing(path, WHAT):
            flats, frozen = root.get("param_shapes"), root.get("frozen_param_shapes")
            named = sum(len(flat) + 1 for flat in flats or ())
            limits.check(path, "the number of its tensors", named, limits.TENSORS)
            for key in ("dp_world_size", "mp_world_size"):
                limits.check(path, f"its {key}", root[key], limits.RANKS)
                if type(root[key]) is not int or root[key] < 1:
                    raise ValueError(f"{key} is {root[key]}")
            return cls(
                path=path,
                values=flatten(root["module"], path),
                flats=None if flats is None else [_shapes(flat) for flat in flats],
                buffer_names=[str.__str__(name) for name in root.get("buffer_names") or ()],
                shared={
                    str.__str__(alias): str.__str__(name)
                    for alias, name in dict(root.get("shared_params") or {}).items()
                },
                frozen_shapes=None if frozen is None else _shapes(frozen),
                frozen_fragments=dict(root.get("frozen_param_fragments") or {}),
                optimizer=root.get("optimizer") if flats is None else None,
                state=split_rank_state(root),
                suspects=check_inner_name(file),
                left_out=file.left_out,
                module_versions=dict(getattr(root["module"], "_metadata", None) or {}),
            )

    @classmethod
    def standing_for(cls, folder: str) -> "ModelFile":
        """An empty model file, for a folder where only layer files are left."""
        return cls(
            path=folder,
            values={},
            flats=None,
            buffer_names=[],
            shared={},
            frozen_shapes=None,
            frozen_fragments={},
            optimizer=None,
            state=RankState({}, {}),
            suspects=[],
        )

    @property
    def config(self) -> dict[str, Any]:
        """DeepSpeed's configuration; empty if the job gave a path."""
        return fields(self.state.engine.get("ds_config"))

    @property
    def zero_config(self) -> dict[str, Any]:
        return fields(self.config.get("zero_optimization"))

    @property
    def rank_values(self) -> dict[str, Any]:
        """The buffers and the extra state, which nothing keeps the same across DP ranks."""
        buffers = set(map(to_state_dict_key, self.buffer_names))
        return {key: value for key, value in self.values.items() if key in buffers or is_extra_state(key)}

    @property
    def counters(self) -> dict[str, Any]:
        return {key: self.state.engine.get(key) for key in ("global_steps", "mp_world_size", "dp_world_size")}


class RankHeader(NamedTuple):
    """What is kept of a stage 3 rank's model file."""

    frozen_fragments: dict[str, StoredTensor]
    counters: dict[str, Any]
    suspects: list[str]
    own_state: bytes  # the client's and the module's; as objects, thousands of ranks' would take far more memory


class RankModelFile(Lazy[RankHeader]):
    """The model file that stage 3 writes on every rank."""

    def __init__(self, path: str, needs_client_state: bool) -> None:
        self.path = path
        self._needs_client_state = needs_client_state

    def parse(self) -> RankHeader:
        file = ModelFile.open(self.path)
        if self._needs_client_state:
            raise_all(list(file.left_out.values()))
        own = zlib_ng.compress(
            pickle.dumps((file.state.client, file.rank_values)), 1
        )  # only inert data is pickled here
        return RankHeader(file.frozen_fragments, file.counters, file.suspects, own)

    def read_client_state(self) -> dict[Any, Any]:
        return dict(pickle.loads(zlib_ng.decompress(self.get().own_state))[0])

    def read_rank_values(self) -> dict[str, Any]:
        return dict(pickle.loads(zlib_ng.decompress(self.get().own_state))[1])
