"""The steps of a load into Megatron-Core. If one fails on any rank, all raise the same error."""

import logging
import time
from dataclasses import replace
from enum import Enum
from typing import Any

import torch

from unickpt.checkpoint.resume_point import choose
from unickpt.core.account import describe_omissions, list_omissions
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import as_count, fields, number
from unickpt.core.payload import Payload
from unickpt.core.training import KEPT
from unickpt.core.view import View
from unickpt.distributed.communicator import Communicator
from unickpt.errors import (
    DamagedCheckpointError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    UsageError,
    raise_all,
)
from unickpt.formats.megatron_core.version import OWN_ITEM
from unickpt.formats.notices import refuse_suspects, without_checksums
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron
from unickpt.frameworks.megatron.dist_checkpoint import COUNTERS, CoreInfo
from unickpt.frameworks.transformer_engine.remainders import to_weight
from unickpt.live import restart
from unickpt.live.fill import Destination, fill, get_dtype_name
from unickpt.live.megatron_core import training
from unickpt.live.megatron_core.model import Entry, Model
from unickpt.live.megatron_core.optimizer import list_optimizers
from unickpt.live.megatron_core.source import adapt
from unickpt.live.objects import ObjectBuilder, untrusted_error
from unickpt.live.request import Loaded, Request
from unickpt.live.summary import marking_half_loaded, tell
from unickpt.models.canonical import Translated
from unickpt.models.family_loading import load_families
from unickpt.models.megatron_training import is_own_entry
from unickpt.sharding.rules import load_rules
from unickpt.storage import source
from unickpt.storage.stores import is_url
from unickpt.terminal import size
from unickpt.training import moving_average
from unickpt.transfer.checking import run_checks
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader

OPERATIONS = "num_floating_point_operations_so_far"
_DEGREES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor", "context")


class Other(Enum):
    """Why nothing was loaded here."""

    NO_CHECKPOINT = 1
    PLAIN_MODULE = 2  # the checkpoint has the module's own names, as any torch model's has
    OWN_LOADER = 3  # Megatron's does as well or better


def load_into_core(chunks: list[Any], request: Request, comm: Communicator, has_own_loader: bool) -> Loaded | Other:
    if request.custom_load_fn or request.job_average is not None or request.job_scaler is not None or request.grow:
        if len(chunks) == 1 and not has_own_loader and not hasattr(request.job_optimizer, "get_loss_scale"):
            return Other.PLAIN_MODULE
        raise UsageError("A Megatron-Core job takes no custom_load_fn, ema, scaler or grow.")
    load = comm.on_all_ranks(lambda: _Load(chunks, request, comm))
    index = comm.on_rank0(lambda: load.open(has_own_loader))
    if isinstance(index, Other):
        return index
    try:
        comm.on_all_ranks(load.require_supported)
    except UnsupportedEngineError:
        if has_own_loader and _is_megatrons(index):
            return Other.OWN_LOADER
        raise
    return load.run(index)


def _is_megatrons(index: Index) -> bool:
    return CoreInfo in index.details and not is_url(index.path)


class _Load:
    def __init__(self, chunks: list[Any], request: Request, comm: Communicator) -> None:
        self._started, self._request, self._comm = time.monotonic(), request, comm
        self._model, self._optimizers = Model(chunks), list_optimizers(request.job_optimizer)
        self._entries = {id(entry.tensor): entry for entry in self._model.entries}
        self._families, self._notes = load_families(request.family), list[str]()
        self._wants_state = request.optimizer and request.job_optimizer is not None

    def open(self, has_own_loader: bool) -> Index | Other:
        request, is_bare = self._request, not self._wants_state
        options = ReadOptions(load_rules(request.rules), is_bare, salvage=is_bare, catalog=self._families[0].catalog)
        options = replace(options, keeps_client_state=not request.module_only, without_shards=request.without_shards)
        if (index := choose(request.load_dir, request.tag, options)) is None:
            return Other.NO_CHECKPOINT
        is_unreadable = bool(index.errors) and all(type(each) is UnsupportedCheckpointError for each in index.errors)
        if (
            has_own_loader
            and _is_megatrons(index)
            and (is_unreadable or (not index.errors and self._is_as_saved(index)))
        ):
            return Other.OWN_LOADER
        chunk, *others = self._model.chunks
        if not (
            others or has_own_loader or CoreInfo in index.details or hasattr(request.job_optimizer, "get_loss_scale")
        ):
            if {name for name, _ in chunk.named_parameters()} <= set(index.model.names):
                return Other.PLAIN_MODULE
        raise_all(index.refusals if self._wants_state else index.errors)
        if self._wants_state and index.messages("unread"):
            raise UnsupportedCheckpointError(
                f"{index.path}: its optimizer's state has no names, and a Megatron-Core job cannot tell them. Resume "
                "it once under DeepSpeed or FSDP, whose saves have names, or reset the optimizer with "
                "load_optimizer_states=False (--no-load-optim)."
            )
        return moving_average.set_aside(index)

    def _is_as_saved(self, index: Index) -> bool:
        """Then Megatron's own loader also restores the random states."""
        saved, job = get_megatron(index), self._model.describe()
        if not saved or not job or not (info := index.detail(CoreInfo)) or info.is_converted:
            return False
        keys = (*(f"{kind}_parallel_size" for kind in _DEGREES), "world_size", "hybrid_layer_pattern")
        return all((saved.args.get(key) or 1) == (job.args.get(key) or 1) for key in keys)

    def require_supported(self) -> None:
        self._model.require_supported()
        for optimizer in self._optimizers if self._wants_state else ():
            optimizer.require_adam()
            if any(id(share.parameter) not in self._entries for share in optimizer.list_shares()):
                raise UnsupportedEngineError("The optimizer has parameters that are in none of the model chunks given.")

    def run(self, index: Index) -> Loaded:
        comm, pool = self._comm, Pool(comm=self._comm, checksums=self._request.verify)
        shapes = comm.collect(self._model.shapes)
        index, self._notes = comm.on_rank0(lambda: self._adapt(index, {k: v for own in shapes for k, v in own.items()}))
        self._check_files(index)
        client = comm.on_all_ranks(lambda: self._plan(index))
        with marking_half_loaded():
            comm.on_all_ranks(lambda: self._fill(index, pool))
            pool.check()
            comm.on_rank0(lambda: source.require_unchanged(index.origin.stamps))
            self._doubt(sorted(pool.suspects.values()))
            comm.on_all_ranks(lambda: self._finish(index))
        self._notes += without_checksums(pool.tracker.unchecked_files())
        restart.job.step = index.progress.step
        self._report(index, pool)
        return index.path, client

    def _adapt(self, index: Index, shapes: dict[str, Shape]) -> tuple[Index, list[str]]:
        request, job = self._request, self._model.describe()
        is_counted = request.job_scheduler is not None and request.scheduler and not request.module_only
        self._batch_size = (job and job.args.get("global_batch_size")) or training.find_global_batch_size()
        if is_counted and index.progress.step and index.progress.samples is None and not self._batch_size:
            if "start_wd" not in fields(index.training.scheduler):
                raise UsageError(
                    f"{index.path}: counts no samples, by which Megatron's schedule goes. Call Megatron's "
                    "init_num_microbatches_calculator with the run's global batch size first, or give no lr_scheduler."
                )
        job = job and MegatronInfo(job.args | {"global_batch_size": self._batch_size})
        return adapt(index, shapes, job, self._families, request)

    def _check_files(self, index: Index) -> None:
        comm, checks = self._comm, list(index.origin.checks.values())
        reports = comm.gather(comm.on_all_ranks(lambda: run_checks(checks[comm.rank :: comm.size])))
        if damage := sorted({problem for report in reports for problem in report.damage}):
            raise DamagedCheckpointError(*damage)
        index = index.with_issues(sorted({issue for report in reports for issue in report.issues}))
        raise_all(index.refusals if self._wants_state else [])
        self._doubt(index.messages("suspect"))

    def _doubt(self, suspects: list[str]) -> None:
        if self._request.strict:
            refuse_suspects(suspects)
        self._notes += suspects

    def _plan(self, index: Index) -> dict[Any, Any]:
        """Changes nothing. Returns the client state."""
        request, progress = self._request, index.progress
        self._has_state = self._wants_state and bool(index.state_names or progress.step)
        self._options = []
        for optimizer in self._optimizers if self._has_state else ():
            members: list[list[str]] = [[] for _ in optimizer.groups]
            for share in optimizer.list_shares():
                members[share.group] += [part.key for part in self._entries[id(share.parameter)].parts]
            self._step = training.find_step(index, [key for keys in members for key in keys])
            self._options.append(training.plan_options(index, members, optimizer, request, self._notes))
        has_schedule = request.job_scheduler is not None and request.scheduler and not request.module_only
        self._schedule = training.plan_schedule(index, request.job_scheduler) if has_schedule else None
        saved = {} if request.module_only else index.training.client_state
        with ViewReader(request.verify) as reader:
            builder, held = ObjectBuilder(index.path, request.trust, reader), index.model.extra_state
            keys = [each.unique_key for each in self._model.list_objects() if held.get(each.unique_key)]
            self._extra_state = {key: builder.build(held[key][0], key)[0] for key in keys if held[key][0] != [None]}
            own = {key: value for key, value in saved.items() if not is_own_entry(key) and key not in (KEPT, OWN_ITEM)}
            client = {key: builder.build(value, str(key)) for key, value in own.items() if "/shard_" not in str(key)}
        if builder.untrusted:
            raise untrusted_error(index.path, builder.untrusted)
        return {} if request.module_only else client | _list_counters(index)

    def _cut(self, index: Index, entry: Entry, state: str | None) -> View:
        """A state of the entry, or else its weight as the model is to hold it."""
        tensors = [index.tensors[part.key] for part in entry.parts]
        if state:
            return entry.cut([tensor.states[state] for tensor in tensors])
        if self._has_state and any(each.keeps_remainders(entry.tensor) for each in self._optimizers):
            return to_weight(entry.cut([tensor.weight for tensor in tensors]))
        own = [each.working for each in tensors if each.working and each.working.dtype == get_dtype_name(entry.tensor)]
        return entry.cut(own if len(own) == len(tensors) else [tensor.weight for tensor in tensors])

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _fill(self, index: Index, pool: Pool) -> None:
        entries = [each for each in self._entries.values() if all(part.key in index.tensors for part in each.parts)]
        payloads = [Payload.of(self._cut(index, each, None), get_dtype_name(each.tensor)) for each in entries]
        fill([Destination(each.tensor.detach(), own) for each, own in zip(entries, payloads, strict=True)], pool)
        for optimizer, options in zip(self._optimizers, self._options, strict=False):
            optimizer.allocate(self._step, options)
            optimizer.fill(lambda parameter, state: self._cut(index, self._entries[id(parameter)], state), pool)

    def _finish(self, index: Index) -> None:
        self._model.finish(self._extra_state)
        for optimizer in self._optimizers:
            if self._has_state:
                training.set_loss_scale(index, optimizer.scaler)
                optimizer.publish_masters()
            else:
                optimizer.adopt_weights()
        if self._schedule:
            training.set_schedule(self._request.job_scheduler, self._schedule)

    def _report(self, index: Index, pool: Pool) -> None:
        if not (results := self._comm.collect((self._notes, pool.bytes_read))):
            return
        translation, config = index.detail(Translated), self._model.config
        notes = [
            *index.messages("warning"),
            *(f"Left out: {line}." for line in describe_omissions(list_omissions(index))),
        ]
        notes = list(dict.fromkeys([*notes, *(note for own, _ in results for note in own)]))
        step = 0 if self._request.module_only else index.progress.step
        degrees = (getattr(config, f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))
        summary = (
            f"loaded {f'step {step} from' if step else 'the weights of'} {index.path} "
            f"({translation.layout if translation else index.saved_layout}) into Megatron-Core on "
            f"{'TP{} x PP{} x EP{}'.format(*degrees)}"
            f"{f', translated from {translation.source} names' if translation else ''}"
            f"{', without the optimizer' if step and not self._has_state else ''}. "
            f"Read {size(sum(amount for _, amount in results))} in {time.monotonic() - self._started:.1f} s."
        )
        tell(self._comm, logging.WARNING if notes else logging.INFO, [summary, *notes])


def _list_counters(index: Index) -> dict[str, Any]:
    client, progress = index.training.client_state, index.progress
    saved = fields(client.get("args")) | fields(client.get("train_state"))
    counters = {key: as_count(saved.get(key)) or 0 for key in COUNTERS} | {COUNTERS[0]: progress.samples or 0}
    operations = number(saved.get(OPERATIONS.removeprefix("num_"), client.get(OPERATIONS))) or 0
    return counters | {"iteration": progress.step, OPERATIONS: operations}
