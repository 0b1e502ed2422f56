"""PyTorch's distributed checkpoint, with plain tensors that load under `weights_only`."""

import os
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial, reduce
from itertools import pairwise
from math import prod
from operator import getitem
from typing import Any, NamedTuple

from unickpt.containers import plain_pickle
from unickpt.containers.output_file import Concatenated, OutputFile, PlainFile, copy_of
from unickpt.containers.pickler import Entries
from unickpt.containers.tensor_files import TensorFiles
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.dtypes import itemsize
from unickpt.core.edits import without_wrappers
from unickpt.core.geometry import Box, Shape, ceil_div, split_flat_range
from unickpt.core.index import Index
from unickpt.core.names import find_first_holders
from unickpt.core.objects import Global, Inert, Size, StoredTensor, walk
from unickpt.core.payload import Payload
from unickpt.core.report import SMALL_ITEMS, TRAINING_ITEMS, Report
from unickpt.core.view import View
from unickpt.errors import UnsupportedCheckpointError
from unickpt.formats.pytorch.details import DcpInfo, DcpItem, ExtraStatePart
from unickpt.formats.pytorch.names import DCP_SUFFIX, METADATA, TRAINING_STATE
from unickpt.formats.pytorch.tree import Path, is_sharded, join_path
from unickpt.formats.pytorch.write import state_dicts, torchtitan
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.frameworks.megatron.dist_checkpoint import SIDE_FILES, TOKENIZER
from unickpt.frameworks.torchtitan.state import TitanKeys
from unickpt.storage import source
from unickpt.training.scheduler import adapt_to_groups
from unickpt.transfer.plan import Plan

_CHUNK_BYTES = 64 << 20  # a rank that loads part of a chunk reads all of it
_FILE_BYTES, _FILE_CHUNKS = 1 << 30, 1 << 14  # the headers of one file are in memory at once
_MARK = "written-by-unickpt"
_PACKAGE = "torch.distributed.checkpoint"


def plan(index: Index, options: ExportOptions, path: str) -> Plan:
    index, dtype, exclude_frozen = without_wrappers(index), options.weight_dtype, options.exclude_frozen
    if index.state_names:
        state_dicts.require_settings(index)
    report, titan = Report(), index.detail(TitanKeys)
    own = None if (dtype and not titan) or exclude_frozen else index.detail(DcpInfo)
    if own:
        items, dtypes = _own_items(index, own), {}
        if dtype:
            cast = state_dicts.choose_weight_dtypes(index, dtype)
            dtypes = {name: cast[tensor.name] for name, tensor in state_dicts.list_weights(index).items()}
    else:
        items, dtypes = _make_items(index, dtype, exclude_frozen, report)
    layout = DcpFiles()
    tied = dict(
        find_first_holders({key: id(items[key].value) for key in dtypes if key in items and index.model.aliases})
    )
    for key, item in items.items():
        layout.add(key, item.value, dtypes.get(key), own is not None, tied.get(key))
    has_paths = any(item.path for item in items.values())
    paths = ((key, own_path) for key in list(items) if (own_path := items.pop(key).path))  # each is freed once used
    files = layout.files(paths if has_paths else None)
    files |= {os.path.basename(file): copy_of(file) for file in (own.side_files if own else ())}
    way = f'torch.distributed.checkpoint.load({{"model": ..., "optim": ...}}, checkpoint_id={path!r})'
    holds = TRAINING_ITEMS if own else SMALL_ITEMS
    advice = torchtitan.advise(index, path) if titan else f"To load it: {way}"
    return Plan(files, advice=[advice], notes=report.notes, holds=holds, omissions=report.omissions)


def list_items(index: Index, notes: list[str]) -> dict[str, DcpItem]:
    """What `plan` writes under each key, without flags."""
    index = without_wrappers(index)
    if own := index.detail(DcpInfo):
        return _own_items(index, own)
    return _make_items(index, None, False, Report(notes=notes))[0]


def _own_items(index: Index, own: DcpInfo) -> dict[str, DcpItem]:
    """Extra state may have been compacted or dropped."""
    items = {}
    for key, (path, value) in own.items.items():
        with suppress(LookupError):
            if isinstance(value, ExtraStatePart):
                whole = index.model.extra_state[value.name][0]
                value = value.value if whole is value.whole else reduce(getitem, value.within, whole)
            items[key] = DcpItem(path, value)
    return items


def _make_items(
    index: Index, dtype: str | None, exclude_frozen: bool, report: Report
) -> tuple[dict[str, DcpItem], dict[str, str]]:
    tensors = state_dicts.select_weights(index, exclude_frozen, report)
    views = {tensor.name: tensor.unpadded(tensor.weight_state) for tensor in tensors.values()}
    types, titan = state_dicts.choose_weight_dtypes(index, dtype), index.detail(TitanKeys)
    root: Path = () if titan else ("model",)
    entries, dtypes = dict[Path, Any](), dict[str, str]()
    for name, tensor in tensors.items():
        view = views[tensor.name]
        for key, part in (torchtitan.list_weights(name, view, titan) if titan else {name: view}).items():
            entries[(*root, key)], dtypes[join_path((*root, key))] = part, types[tensor.name]
    for name, value in state_dicts.join_extra_state(index).items():
        entries.update(_as_planned((*root, name), value))
    own = state_dicts.collect_training_state(index, dtype)
    entries.update(torchtitan.list_training_entries(index) if titan else _list_training_entries(index, own))
    entries[TRAINING_STATE,] = own
    state_dicts.note_other_ranks(index, report)
    items = {join_path(path): DcpItem(path, value) for path, value in entries.items()}
    if len(items) < len(entries):
        raise UnsupportedCheckpointError(f"{index.path}: two of its names give the same DCP key. Use --to torch.")
    return items, dtypes


def _list_training_entries(index: Index, own: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    """What they hold whole is taken out of `own`."""
    for name, states in state_dicts.collect_optimizer_states(index).items():
        yield from ((("optim", "state", name, state), value) for state, value in states.items())
    if groups := state_dicts.collect_param_groups(index):
        yield from _as_planned(("optim", "param_groups"), groups)
    if (scheduler := adapt_to_groups(index, index.training.groups)) is not None:
        yield from _as_planned(("lr_scheduler",), positioned := state_dicts.add_position(index, scheduler))
        own["engine"]["lr_scheduler"] = scheduler
        if positioned is scheduler:
            del own["engine"]["lr_scheduler"]


def _as_planned(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """DCP's loader asks for each entry of a dict or list that has tensors in it."""
    if not _has_tensors(value) or isinstance(value, StoredTensor):
        yield path, value
        return
    entries = [(str(key), item) for key, item in value.items()] if isinstance(value, dict) else enumerate(value)
    for key, item in entries:
        yield from _as_planned((*path, key), item)


def _has_tensors(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(found, StoredTensor) for found, _ in walk(value)) and any(map(_has_tensors, items))
    return isinstance(value, StoredTensor)


def _object(name: str, state: Any) -> Inert:
    module, _, kind = name.partition(".")
    return Inert(Global(f"{_PACKAGE}.{module}", kind), new=True, state=state)


def _describe_entry(key: "_Key") -> Inert:
    dtype, shape, boxes = key
    if dtype is None:
        return _object("metadata.BytesStorageMetadata", None)
    strided = Inert(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Inert(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = _object("metadata.TensorProperties", (Global("torch", dtype), strided, False, contiguous, False))
    chunks = [
        _object("metadata.ChunkStorageMetadata", {"offsets": Size(box.origin), "sizes": Size(box.shape)})
        for box in boxes
    ]
    return _object("metadata.TensorStorageMetadata", {"properties": properties, "size": Size(shape), "chunks": chunks})


def _position(key: str, number: int | None, origin: Shape | None) -> Inert:
    return _object(
        "metadata.MetadataIndex", {"fqn": key, "index": number} | ({} if origin is None else {"offset": Size(origin)})
    )


def _place(name: str, offset: int, length: int) -> Inert:
    return _object("filesystem._StorageInfo", {"relative_path": name, "offset": offset, "length": length})


class _Key(NamedTuple):
    """An item as the metadata has it."""

    dtype: str | None  # None for what is no tensor
    shape: Shape
    boxes: tuple[Box, ...]


@lru_cache(maxsize=1024)
def _describe(dtype: str, shape: Shape, most: int) -> _Key:
    """Tensors of one shape share it."""
    numel = prod(shape)
    return _Key(dtype, shape, (Box.whole(shape),) if numel <= most else tuple(split_flat_range(shape, 0, numel, most)))


class DcpFiles:
    """Lays items out in data files, and lists them in the metadata."""

    def __init__(self) -> None:
        self._keys: dict[str, _Key] = {}
        self._firsts = array("Q")  # the number of each key's first chunk
        self._chunks: list[OutputFile] = []
        self._forms = TensorFiles()

    def add(self, key: str, value: Any, dtype: str | None, same_keys: bool, tied_to: str | None = None) -> None:
        """A key that is `tied_to` an earlier one shares its chunks."""
        view = View.of(key, value.shard) if isinstance(value, StoredTensor) else value
        if not isinstance(view, View):
            self._append(key, _Key(None, (), ()), [TorchSave(value)])
            return
        if tied_to:
            self._firsts.append(self._firsts[list(self._keys).index(tied_to)])
            self._keys[key] = self._keys[tied_to]
            return
        dtype = dtype or view.dtype
        most = _CHUNK_BYTES // itemsize(dtype)
        # Outside the model, a tensor in one chunk is read back as client state and one in several as a buffer.
        if same_keys and is_sharded(value):
            most = min(most, ceil_div(view.numel, 2))
        elif same_keys or view is not value:
            most = max(view.numel, 1)
        found = _describe(dtype, view.shape, most)
        parts = [view.crop(box) for box in found.boxes] if found.boxes[1:] else [view]
        self._append(key, found, [self._make_chunk(Payload.of(part, dtype), part.shape) for part in parts])

    def add_chunks(self, key: str, shape: Shape, chunks: list[tuple[Box, Payload]]) -> None:
        """A tensor in just these chunks."""
        found = _Key(chunks[0][1].dtype, shape, tuple(box for box, _ in chunks))
        self._append(key, found, [self._make_chunk(payload, box.shape) for box, payload in chunks])

    def _make_chunk(self, payload: Payload, shape: Shape) -> OutputFile:
        return self._forms.of(payload, (payload.dtype, shape), partial(NewTensor, payload, shape))

    def _append(self, key: str, found: _Key, chunks: list[OutputFile]) -> None:
        assert key not in self._keys
        self._keys[key] = found
        self._firsts.append(len(self._chunks))
        self._chunks += chunks

    def files(self, paths: Iterable[tuple[str, Any]] | None) -> dict[str, OutputFile]:
        starts, used = [0], 0
        for at, chunk in enumerate(self._chunks):
            if used and (used + chunk.size > _FILE_BYTES or at - starts[-1] >= _FILE_CHUNKS):
                starts, used = [*starts, at], 0
            used += chunk.size
        joined = [Concatenated(self._chunks[start:stop]) for start, stop in pairwise([*starts, len(self._chunks)])]
        names = [f"__0_{number}{DCP_SUFFIX}" for number in range(len(joined))]

        def list_places() -> Iterator[tuple[Inert, Inert]]:
            for (key, found), first in zip(self._keys.items(), self._firsts, strict=True):
                for number, box in enumerate(found.boxes) if found.dtype else [(None, None)]:
                    file = bisect_right(starts, at := first + (number or 0)) - 1
                    place = _place(names[file], joined[file].offsets[at - starts[file]], self._chunks[at].size)
                    yield _position(key, number, box and box.origin), place

        entries = ((key, _describe_entry(found)) for key, found in self._keys.items())
        contents: dict[str, Any] = {"state_dict_metadata": Entries(entries), "planner_data": paths and Entries(paths)}
        # The mark is a field of its own, which torch ignores.
        contents = {_MARK: True} | contents | {"storage_data": Entries(list_places())}
        metadata = _object("metadata.Metadata", contents | {"storage_meta": None, "version": "1.0.0"})
        return dict(zip(names, joined, strict=True)) | {METADATA: PlainFile(plain_pickle.dumps(metadata))}


def is_output(path: str) -> bool:
    if not source.is_folder(path):
        return False
    files, folders = source.list_contents(path)
    if set(folders) - {TOKENIZER} or METADATA not in files:
        return False
    with source.open_binary(os.path.join(path, METADATA)) as file:
        is_ours = _MARK.encode() in file.read(256)
    return is_ours and all(name.endswith(DCP_SUFFIX) or name in SIDE_FILES or name[0] == "." for name in files)
