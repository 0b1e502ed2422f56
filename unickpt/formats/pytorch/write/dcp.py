"""PyTorch's distributed checkpoint, with plain tensors that load under `weights_only`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import getitem
from typing import Any

from unickpt.containers import plain_pickle
from unickpt.containers.output_file import Concatenated, OutputFile, PlainFile, copy_of
from unickpt.containers.pickler import Later
from unickpt.containers.tensor_files import TensorFiles
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.dtypes import itemsize
from unickpt.core.edits import without_wrappers
from unickpt.core.geometry import Box, Shape, ceil_div, split_flat_range
from unickpt.core.index import Index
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
_FILE_BYTES = 1 << 30
_MARK = "written-by-unickpt"
_PACKAGE = "torch.distributed.checkpoint"


def plan(index: Index, options: ExportOptions, path: str) -> Plan:
    index, dtype, exclude_frozen = without_wrappers(index), options.weight_dtype, options.exclude_frozen
    if index.state_names:
        state_dicts.require_settings(index)
    report, titan = Report(), index.detail(TitanKeys)
    own = None if (dtype and not titan) or exclude_frozen else index.detail(DcpInfo)
    if own:
        items, cast = _own_items(index, own), state_dicts.choose_weight_dtypes(index, dtype) if dtype else {}
        dtypes = {name: cast[tensor.name] for name, tensor in state_dicts.list_weights(index).items() if dtype}
    else:
        items, dtypes = _make_items(index, dtype, exclude_frozen, report)
    layout = DcpFiles()
    for key, item in items.items():
        layout.add(key, item.value, dtypes.get(key), same_keys=own is not None)
    files = layout.files({key: item.path for key, item in items.items() if item.path})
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


def _tensor_entry(dtype: str, shape: Shape, boxes: list[Box]) -> Inert:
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


@dataclass
class DcpFiles:
    """Lays items out in data files, and lists them in the metadata."""

    _batches: list[list[OutputFile]] = field(default_factory=lambda: [[]])
    _used: int = 0
    _entries: dict[str, Later] = field(default_factory=dict)
    _places: list[tuple[Later, int, int]] = field(default_factory=list)  # position, batch, number in it
    _written: dict[tuple[int, str, int], tuple[Any, int, int]] = field(default_factory=dict)  # tied names share these
    _chunks: TensorFiles = field(default_factory=TensorFiles)

    def add(self, key: str, value: Any, dtype: str | None, same_keys: bool) -> None:
        view = View.of(key, value.shard) if isinstance(value, StoredTensor) else value
        if not isinstance(view, View):
            self._entries[key] = Later(_object, ("metadata.BytesStorageMetadata", None))
            self._places.append((Later(_position, (key, None, None)), *self._append(TorchSave(value))))
            return
        dtype = dtype or view.dtype
        most = _CHUNK_BYTES // itemsize(dtype)
        # Outside the model, a tensor in one chunk is read back as client state and one in several as a buffer.
        if same_keys and is_sharded(value):
            most = min(most, ceil_div(view.numel, 2))
        elif same_keys or view is not value:
            most = max(view.numel, 1)
        is_whole = view.numel <= most
        boxes = [Box.whole(view.shape)] if is_whole else list(split_flat_range(view.shape, 0, view.numel, most))
        for number, box in enumerate(boxes):
            if (id(view), dtype, number) not in self._written:
                payload = Payload.of(view if is_whole else view.crop(box), dtype)
                chunk = self._chunks.of(payload, (dtype, box.shape), partial(NewTensor, payload, box.shape))
                self._written[id(view), dtype, number] = view, *self._append(chunk)
            self._places.append(
                (Later(_position, (key, number, box.origin)), *self._written[id(view), dtype, number][1:])
            )
        self._entries[key] = Later(_tensor_entry, (dtype, view.shape, boxes))

    def add_chunks(self, key: str, shape: Shape, chunks: list[tuple[Box, Payload]]) -> None:
        """A tensor in just these chunks."""
        for number, (box, payload) in enumerate(chunks):
            chunk = self._chunks.of(payload, (payload.dtype, box.shape), partial(NewTensor, payload, box.shape))
            self._places.append((Later(_position, (key, number, box.origin)), *self._append(chunk)))
        self._entries[key] = Later(_tensor_entry, (chunks[0][1].dtype, shape, [box for box, _ in chunks]))

    def _append(self, file: OutputFile) -> tuple[int, int]:
        if self._used and self._used + file.size > _FILE_BYTES:
            self._batches.append([])
            self._used = 0
        self._batches[-1].append(file)
        self._used += file.size
        return len(self._batches) - 1, len(self._batches[-1]) - 1

    def files(self, paths: dict[str, Any]) -> dict[str, OutputFile]:
        joined = [Concatenated(batch) for batch in self._batches]
        names = [f"__0_{number}{DCP_SUFFIX}" for number in range(len(joined))]
        storage = {
            position: Later(_place, (names[batch], joined[batch].offsets[at], self._batches[batch][at].size))
            for position, batch, at in self._places
        }
        # The mark is a field of its own, which torch ignores.
        contents = {"state_dict_metadata": self._entries, "planner_data": paths or None, "storage_data": storage}
        metadata = _object("metadata.Metadata", {_MARK: True} | contents | {"storage_meta": None, "version": "1.0.0"})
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
