"""Model files: the module's values, the names of the optimizer's parameters, and the training state."""

import pickle
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from zlib_ng import zlib_ng

from unickpt.containers import torch_load
from unickpt.containers.rebuild import as_shape
from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.core.index import EXTRA_STATE, RankState
from unickpt.core.objects import StoredTensor, fields
from unickpt.errors import UnsafeCheckpointError, parsing, raise_all
from unickpt.formats.deepspeed.read.folder import misnamed

WHAT = "a DeepSpeed model file"

_TENSOR_KEYS = frozenset(
    "module buffer_names param_shapes frozen_param_shapes frozen_param_fragments shared_params".split()
)
_ENGINE_KEYS = frozenset(
    """lr_scheduler data_sampler random_ltd skipped_steps global_steps global_samples dp_world_size mp_world_size
    checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info num_experts ds_autoep_layers
    autoep_layers folding sparse_tensor_module_names csr_tensor_module_names""".split()
)


def is_offloaded(config: dict[str, Any]) -> bool:
    """Whether the optimizer runs on the CPU."""
    zero = fields(config.get("zero_optimization"))
    return bool(fields(zero.get("offload_optimizer")).get("device") == "cpu" or zero.get("cpu_offload"))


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


def rank_state(root: dict[Any, Any]) -> RankState:
    engine = {key: value for key, value in root.items() if key in _ENGINE_KEYS}
    client = {key: value for key, value in root.items() if key not in _ENGINE_KEYS and key not in _TENSOR_KEYS}
    # Under ZeRO, DeepSpeed leaves this key None, and a client may have put its own value there.
    if client.get("optimizer") is None or root.get("param_shapes") is None:
        client.pop("optimizer", None)
    return RankState(engine, client)


@dataclass
class ModelFile:
    path: str
    values: dict[str, Any]
    flats: list[dict[str, Shape]] | None  # the parameters of each flat buffer, in its order
    buffer_names: list[str]
    shared: dict[str, str]
    frozen_shapes: dict[str, Shape] | None
    frozen_fragments: dict[str, Any]
    optimizer: Any  # without ZeRO
    state: RankState
    doubts: list[str]
    left_out: dict[Any, UnsafeCheckpointError] = field(default_factory=dict)
    module_versions: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str) -> "ModelFile":
        file = torch_load.load(path, needs=_TENSOR_KEYS.__contains__)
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
                path,
                flatten(root["module"], path),
                None if flats is None else [_shapes(flat) for flat in flats],
                [str.__str__(name) for name in root.get("buffer_names") or ()],
                {
                    str.__str__(alias): str.__str__(name)
                    for alias, name in dict(root.get("shared_params") or {}).items()
                },
                None if frozen is None else _shapes(frozen),
                dict(root.get("frozen_param_fragments") or {}),
                root.get("optimizer") if flats is None else None,
                rank_state(root),
                misnamed(file),
                file.left_out,
                dict(getattr(root["module"], "_metadata", None) or {}),
            )

    @classmethod
    def standing_for(cls, folder: str) -> "ModelFile":
        """Where only layer files are left."""
        return cls(folder, {}, None, [], {}, None, {}, None, RankState({}, {}), [])

    @property
    def config(self) -> dict[str, Any]:
        """Empty if the job gave DeepSpeed a path."""
        return fields(self.state.engine.get("ds_config"))

    @property
    def zero_config(self) -> dict[str, Any]:
        return fields(self.config.get("zero_optimization"))

    @property
    def counters(self) -> dict[str, Any]:
        return {key: self.state.engine.get(key) for key in ("global_steps", "mp_world_size", "dp_world_size")}


class RankModelFile:
    """Stage 3 writes a model file on every rank. Each is opened on demand, and little of it is kept."""

    def __init__(self, path: str, salvage: bool = False) -> None:
        self.path = path
        self._salvage = salvage

    @cached_property
    def _kept(self) -> tuple[dict[str, StoredTensor], dict[str, Any], list[str], bytes]:
        file = ModelFile.open(self.path)
        if not self._salvage:
            raise_all(list(file.left_out.values()))
        # As objects, thousands of ranks' client states would take far more memory. Only inert data is pickled here.
        client = zlib_ng.compress(pickle.dumps(file.state.client), 1)
        return file.frozen_fragments, file.counters, file.doubts, client

    @property
    def frozen_fragments(self) -> dict[str, StoredTensor]:
        return self._kept[0]

    @property
    def counters(self) -> dict[str, Any]:
        return self._kept[1]

    @property
    def doubts(self) -> list[str]:
        return self._kept[2]

    def read_client_state(self) -> dict[Any, Any]:
        client: dict[Any, Any] = pickle.loads(zlib_ng.decompress(self._kept[3]))
        return client
