"""`unickpt.open`: a checkpoint of any layout, as whole tensors."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np

from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.checkpoint.session import Also, storage_session
from unickpt.core.dtypes import Array, to_user_array
from unickpt.core.geometry import Box, Shape
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.names import strip_wrappers, to_state_dict_key
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER, VALUE
from unickpt.core.tensor import Tensor
from unickpt.errors import UnknownTensorError, UsageError, listed
from unickpt.formats.notices import Notices
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, is_from_client
from unickpt.frameworks.transformer_engine.encodings import decode, to_dict
from unickpt.frameworks.transformer_engine.merging import join_states
from unickpt.models.torchtitan.fused_optimizer import FusedOptimizer
from unickpt.storage import source
from unickpt.storage.source import PathLike
from unickpt.storage.stores import get_access
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.values import to_python

Axis = slice | SupportsIndex | EllipsisType
Region = Axis | tuple[Axis, ...] | list[slice]


@dataclass(frozen=True)
class TensorInfo:
    """What `Checkpoint.info` tells of a tensor."""

    name: str
    role: str  # "trained", "frozen" or "buffer"
    shape: Shape  # without vocabulary padding
    dtype: str  # as the model holds it
    states: tuple[str, ...]
    placement: str


class Checkpoint:
    """An open checkpoint. Iterating gives the tensors' names. It keeps no file open, so `with` is optional."""

    def __init__(self, index: Index, verify: bool, strict: bool) -> None:
        self._index = index
        self._verify, self._access = verify, get_access()
        self._notices = Notices(strict, index.messages("warning"))
        self._verified: set[tuple[str, int]] = set()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path}: {len(self)} tensors, {self.layout}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.tensors)

    def __len__(self) -> int:
        return len(self._index.tensors)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def read(self, name: str, state: str | None = None, region: Region | None = None, *, padded: bool = False) -> Array:
        """Read a whole weight, or one of its optimizer states.

        Args:
            name: A tensor's name, or an alias of a tied one.
            state: Such as "exp_avg" or "step". By default the weight: its fp32 master, or else the stored value.
            region: Slices and integers, as numpy takes them. Only that part is read.
            padded: Include the rows that pad a vocabulary.

        Raises:
            UnknownTensorError: It has no such tensor or state.
            DamagedCheckpointError: A checksum is wrong.
        """
        if state is not None and name in self._index.model.extra_state:
            return self._fp8_tensor(name, state, region)
        tensor = self._tensor(name)
        if name in self._fused and state in (None, MASTER, VALUE):
            raise UnknownTensorError(f"{self.path}: {name} has only optimizer state. Its weight is in wq, wk and wv.")
        if state is None or (state in (MASTER, VALUE) and tensor.role != "trained"):
            state = tensor.weight_state
        if state not in tensor.states:
            if state in tensor.scalars and region is None:
                return np.asarray(self._plain(tensor.scalars[state]))
            known = listed([*tensor.states, *tensor.scalars], 20)
            raise UnknownTensorError(f"{self.path}: {name} has no state {state!r}. It has {known}.")
        view = tensor.states[state] if padded else tensor.unpadded(state)
        box, rest = _resolve(region, view.shape)
        widen = tensor.role == "trained" and view.dtype != "float64"
        with self._reader() as reader:
            values = reader.read(view.crop(box), dtype="float32" if widen else None)
        return np.asarray(to_user_array(values)[rest])

    def info(self, name: str) -> TensorInfo:
        """Describe a tensor without reading it. Raises `UnknownTensorError` if there is none of that name."""
        tensor = self._tensor(name)
        states = tuple(state for state in tensor.states if name not in self._fused or state != MASTER)
        return TensorInfo(tensor.name, tensor.role, tensor.shape, tensor.dtype, states, str(tensor.placement))

    @property
    def path(self) -> str:
        return self._index.path

    @property
    def layout(self) -> Layout:
        """The layout of the job that saved it: `tp`, `pp`, `dp`, `ep` and `zero_stage`."""
        return self._index.saved_layout

    @property
    def names(self) -> list[str]:
        """Of all tensors, and of torchtitan's fused `wqkv`, which has optimizer state and no weight of its own."""
        return [*self, *self._fused]

    @property
    def aliases(self) -> dict[str, str]:
        """Other names of tied tensors. `read` takes them too."""
        return dict(self._index.model.aliases)

    @property
    def warnings(self) -> list[str]:
        return list(self._notices.warnings)

    @property
    def global_steps(self) -> int | None:
        return self._index.training.rank().counter("global_steps")

    @property
    def global_samples(self) -> int | None:
        return self._index.training.rank().counter("global_samples")

    @property
    def skipped_steps(self) -> int | None:
        return self._index.training.rank().counter("skipped_steps")

    @property
    def optimizer_step(self) -> int | None:
        """The optimizer's own count, which leaves out skipped steps."""
        return self._index.optimizer_step

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's hyperparameters, with the names of its parameters under "params"."""
        return [self._plain(group.options) | {"params": group.names} for group in self._index.training.groups]

    @property
    def lr_scheduler(self) -> Any:
        return self._plain(self._index.training.scheduler)

    @property
    def loss_scaler(self) -> dict[str, Any] | None:
        """The scaler's fields, such as "cur_scale"."""
        return self._plain(self._index.training.loss_scaler) or None

    @property
    def client_state(self) -> dict[Any, Any]:
        """Rank 0's client state.

        Tensors are numpy arrays, and objects of classes that unickpt does not know are `Inert`.
        """
        state: dict[Any, Any] = self._plain(self._index.training.client_state)
        info = self._index.training.value(INFO_KEY)
        return state | {INFO_KEY: self._plain(info)} if is_from_client(info) else state

    @property
    def extra_state(self) -> dict[str, Any]:
        """What modules returned from `get_extra_state`, by state-dict key. The TP ranks' FP8 state is joined."""
        with self._access.in_force():
            saved = self._index.model.extra_state
            return {name: self._plain(join_states(values, self.path)) for name, values in saved.items()}

    def _fp8_tensor(self, name: str, state: str, region: Region | None) -> Array:
        with self._access.in_force():
            entries = to_dict(decode(join_states(self._index.model.extra_state[name], self.path), self.path).state)
        known = [key for key, value in entries.items() if isinstance(value, StoredTensor)]
        if state not in known:
            raise UnknownTensorError(
                f"{self.path}: {name} has no tensor {state!r}. It has {listed(known, 9) or 'none'}."
            )
        box, rest = _resolve(region, entries[state].shape)
        return np.asarray(self._plain(entries[state])[box.slices][rest])

    @cached_property
    def _wrapped_names(self) -> dict[str, str]:
        names = [*self._index.tensors, *self._index.model.aliases]
        return {
            plain(name): name for plain in (strip_wrappers, to_state_dict_key) for name in names if plain(name) != name
        }

    @cached_property
    def _fused(self) -> Mapping[str, Tensor]:
        waiting = self._index.detail(FusedOptimizer)
        return waiting.tensors if waiting else {}

    def _find(self, name: str) -> Tensor | None:
        model = self._index.model
        return model.find(name) or model.find(self._wrapped_names.get(name, name)) or self._fused.get(name)

    def _tensor(self, name: str) -> Tensor:
        if tensor := self._find(name):
            return tensor
        if name in self._index.model.extra_state:
            raise UnknownTensorError(f"{self.path}: {name} is not a tensor. It is in .extra_state.")
        if name in self._index.model.absent:
            raise UnknownTensorError(f"{self.path}: {name} is part of the model, but was saved without its data.")
        raise UnknownTensorError(f"{self.path}: has no tensor {name!r}. It has {listed(self.names)}.")

    def _plain(self, value: Any) -> Any:
        with self._reader() as reader:
            return to_python(value, reader)

    @contextmanager
    def _reader(self) -> Iterator[ViewReader]:
        with self._access.in_force(), ViewReader(self._verify) as reader:
            yield reader
            self._check(reader)
            if self._access.is_remote:
                stamps = self._index.origin.stamps
                source.require_as_known({path: stamps[path] for path in reader.files.paths & stamps.keys()})

    def _check(self, reader: ViewReader) -> None:
        """A checksum covers a whole record, so the first read from each one reads the rest of it too."""
        entries = [
            entry
            for entry in reader.tracker.entries()
            if (entry.record.path, entry.record.offset) not in self._verified
        ]
        if entries:
            pool = Pool()
            pool.tracker.add(entries)
            pool.check()
            self._verified.update((entry.record.path, entry.record.offset) for entry in entries)
        self._notices.check(reader.suspects.values())


def _resolve(region: Region | None, shape: Shape) -> tuple[Box, tuple[Any, ...]]:
    """The box that holds a region, and the index that takes the region from that box."""
    # To numpy a list of integers picks rows, so taking it for one index per axis would give other values.
    if isinstance(region, list) and region and all(isinstance(axis, slice) for axis in region):
        region = tuple(region)
    axes: list[Any] = [] if region is None else list(region) if isinstance(region, tuple) else [region]
    at = next((at for at, axis in enumerate(axes) if axis is Ellipsis), len(axes))
    axes[at : at + 1] = [slice(None)] * (len(shape) - len(axes) + (at < len(axes)))
    origin, sizes, rest = [], [], []
    try:
        for axis, size in zip(axes, shape, strict=True):
            chosen = range(size)[axis if isinstance(axis, slice) else operator.index(axis)]
            span = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
            origin.append(min(span[0], span[-1]) if span else 0)
            sizes.append(abs(span[-1] - span[0]) + 1 if span else 0)
            rest.append(slice(None, None, span.step) if isinstance(chosen, range) else 0)
    except (IndexError, TypeError, ValueError):
        raise UsageError(
            f"The region {region!r} does not index a tensor of shape {shape} by slices and integers."
        ) from None
    return Box(tuple(origin), tuple(sizes)), tuple(rest)


def open(
    path: PathLike,
    tag: str | None = None,
    *,
    rules: PathLike | None = None,
    verify: bool = True,
    strict: bool = True,
    weights_only: bool = False,
    also: Also = (),
) -> Checkpoint:
    """Open a checkpoint of any layout and format, to read its whole tensors as numpy arrays.

    Args:
        path: The checkpoint, or a folder above it. It may be a URL.
        tag: Which checkpoint of a save directory. By default the one that `latest` names.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        verify: False skips the checksums, so that a read costs only its own bytes.
        strict: False only warns where files do not seem to belong together.
        weights_only: Read no optimizer state, and take what there is of a checkpoint that has lost shards.
        also: Other nodes' folders with the rest of a checkpoint that was saved to node-local disks.

    Returns:
        A `Checkpoint`. It keeps no file open.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        DamagedCheckpointError: Files are missing or corrupt, or do not belong together.
        UnsupportedCheckpointError: The files are intact, but the result would not be right.
        PlacementError: A rule is wrong, or a tensor has no TP sharding rule.
    """
    options = make_read_options(rules, weights_only)
    with storage_session(path, also) as folder:
        return Checkpoint(open_index(locate(folder, tag), options, strict), verify, strict)
