"""Any checkpoint as a source for `torch.distributed.checkpoint.load`."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, ReadItem, StorageReader, metadata
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from unickpt.containers.torch_save import TorchSave
from unickpt.core.geometry import Box
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor
from unickpt.core.payload import Payload
from unickpt.core.records import Record
from unickpt.core.report import Report
from unickpt.core.view import View
from unickpt.errors import DamagedCheckpointError, ModelMismatchError, UsageError, listed, raise_all
from unickpt.formats.notices import Notices
from unickpt.live.dcp_keys import ABSENT, JOBS_OWN, Keys
from unickpt.live.fill import Destination, fill, has_plain_memory, list_records
from unickpt.live.objects import ObjectBuilder, untrusted_error
from unickpt.storage import source
from unickpt.storage.stores import get_access
from unickpt.transfer.checking import run_checks
from unickpt.transfer.compare import are_equal
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.rendering import render

_ENDS = ("embeddings.weight", "embed_tokens.weight", "lm_head.weight", "output.weight")
_BATCH_BYTES = 256 << 20  # a planner may stage each tensor that it resolves


class CheckpointReader(StorageReader):  # type: ignore[misc]
    """It takes no collectives of its own: the coordinator checks the files, and shares the checksums out."""

    def __init__(self, index: Index, keys: Keys, trust: frozenset[str], verify: bool, strict: bool) -> None:
        self._index, self._trust, self._verify, self._strict = index, trust, verify, strict
        self._access = get_access()
        self._keys = keys

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise UsageError("Give the path to unickpt.storage_reader alone, and leave checkpoint_id out.")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def _find(self, key: str) -> Any:
        with self._access.in_force():
            value = self._keys.find(key)
        return View.of(key, value.shard) if isinstance(value, StoredTensor) else value

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        items, entries = self._keys.items, _Entries(self._find)
        entries.update({key: _entry(self._find(key)) for key in items})
        return metadata.Metadata(entries, {key: item.path for key, item in items.items() if item.path} or None)

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        return

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """DCP unpickles whatever is not a tensor, with no allow-list."""
        items = [item for item in plan.items if self._find(item.storage_index.fqn) is not JOBS_OWN]
        plan = replace(plan, items=items)
        with ViewReader() as reader:
            builder = ObjectBuilder(self._index.path, self._trust, reader)
            for item in (item for item in plan.items if item.type == LoadItemType.BYTE_IO):
                builder.vet(self._find(item.storage_index.fqn), item.storage_index.fqn)
        if builder.untrusted:
            raise untrusted_error(self._index.path, builder.untrusted)
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        with self._access.in_force():
            report, notices = run_checks(self._index.origin.checks.values()), Notices(self._strict)
        if report.damage:
            raise DamagedCheckpointError(*report.damage)
        index = self._index.with_issues(report.issues)
        raise_all(index.refusals)
        notices.check(index.messages("suspect"))
        with self._access.in_force():
            unasked = self._keys.list_unasked(item.storage_index.fqn for plan in plans for item in plan.items)
        if unasked:
            problem = f"{index.path}: is not this job's model, which has no {listed(unasked, 3)}. Nothing was loaded."
            Report(self._strict, self._keys.notes).refuse_if_strict(ModelMismatchError, problem, "you mean that")
        notices.warn([*index.messages("warning"), *self._keys.notes])
        return [replace(plan, storage_data=own) for plan, own in zip(plans, self._share_records(plans), strict=True)]

    def _share_records(self, plans: list[LoadPlan]) -> list[set[tuple[str, int]]]:
        """One of the ranks that read a part of a record checks all of it."""
        readers: dict[Record, set[int]] = defaultdict(set)
        for rank, plan in enumerate(plans if self._verify else ()):
            for item in (item for item in plan.items if item.type == LoadItemType.TENSOR):
                for record in list_records(self._payload(item)):
                    readers[record].add(rank)
        shares: list[set[tuple[str, int]]] = [set() for _ in plans]
        loads = [0] * len(plans)
        for record, ranks in readers.items():
            rank = min(ranks, key=loads.__getitem__)
            shares[rank].add((record.path, record.offset))
            loads[rank] += record.size
        return shares

    def _payload(self, item: ReadItem) -> Payload:
        view: View = self._find(item.storage_index.fqn)
        return Payload.of(view.crop(Box(tuple(item.storage_offsets), tuple(item.lengths))))

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Any:
        with self._access.in_force():
            self._read(plan, planner)
        done = Future()
        done.set_result(None)
        return done

    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        pool, ends = Pool(checksums=self._verify), dict[int, tuple[str, Destination]]()
        for item in (item for item in plan.items if item.type == LoadItemType.BYTE_IO):
            planner.load_bytes(item, io.BytesIO(render(TorchSave(self._find(item.storage_index.fqn)))))
        for batch in self._batches([item for item in plan.items if item.type == LoadItemType.TENSOR]):
            targets = [Destination(planner.resolve_tensor(item).detach(), payload) for item, payload in batch]
            self._check_ties(batch, targets, ends)
            fill(targets, pool)
            for (item, _), target in zip(batch, targets, strict=True):
                planner.commit_tensor(item, target.tensor)
        pool.tracker.keep_only(plan.storage_data or set())
        pool.check()
        source.require_unchanged(
            {path: stamp for path, stamp in self._index.origin.stamps.items() if path in pool.files_read}
        )
        Notices(self._strict).check(pool.suspects.values())

    def _check_ties(
        self,
        batch: list[tuple[ReadItem, Payload]],
        targets: list[Destination],
        ends: dict[int, tuple[str, Destination]],
    ) -> None:
        """A job that ties its head to its embedding asks for both, and would keep whichever comes last."""
        for (item, _), target in zip(batch, targets, strict=True):
            if (key := item.storage_index.fqn).endswith(_ENDS) and has_plain_memory(target.tensor):
                first, other = ends.setdefault(target.tensor.data_ptr(), (key, target))
                views = [each.payload.whole for each in (target, other)]
                if first != key and views[0] and views[1] and not are_equal(views[0], views[1]):
                    raise ModelMismatchError(
                        f"{self._index.path}: has other weights for {key} than for {first}, and the job ties them."
                    )

    def _batches(self, items: list[ReadItem]) -> Iterator[list[tuple[ReadItem, Payload]]]:
        batch, size = [], 0
        for item in items:
            batch.append((item, payload := self._payload(item)))
            if (size := size + payload.size) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch


class _Entries(dict[str, Any]):
    """It lists the saved keys, and also has any other that a value is found for."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __contains__(self, key: Any) -> bool:
        return self._find(key) is not ABSENT

    def __missing__(self, key: str) -> Any:
        if (value := self._find(key)) is ABSENT:
            raise KeyError(key)
        return _entry(value)


def _entry(view: Any) -> Any:
    if not isinstance(view, View):
        return metadata.BytesStorageMetadata()
    size = torch.Size(view.shape)
    whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return metadata.TensorStorageMetadata(metadata.TensorProperties(getattr(torch, view.dtype)), size, [whole])
