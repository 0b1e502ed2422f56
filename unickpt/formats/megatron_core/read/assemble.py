"""Makes the index, from the model and the optimizer that either of Megatron-Core's containers holds."""

from dataclasses import replace
from typing import Any

from unickpt.core.dtypes import to_numeric
from unickpt.core.index import Index
from unickpt.core.objects import Inert, StoredTensor, as_count, fields
from unickpt.core.optimizer_state import STEP
from unickpt.core.placement import MASTER, VALUE
from unickpt.core.report import Issue
from unickpt.core.tensor import Role, Tensor
from unickpt.core.training import Group, RankState
from unickpt.core.view import View
from unickpt.errors import (
    RESTORE,
    DamagedCheckpointError,
    StorageFailure,
    UnsupportedCheckpointError,
    as_problem,
    listed,
)
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState
from unickpt.formats.megatron_core.read.states import Matcher
from unickpt.formats.megatron_core.read.unflattening import States
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read.indexing import build_index
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.deepspeed import loss_scaler
from unickpt.frameworks.megatron.args import read_settings_files
from unickpt.frameworks.megatron.dist_checkpoint import COUNTERS, LEGACY, TRAIN_STATE, CoreInfo, read_layout
from unickpt.models import core_groups
from unickpt.models.catalog import Catalog, get_built_in
from unickpt.models.core_keys import is_buffer
from unickpt.transfer.values import read_values


def with_train_state(common: dict[Any, Any], train_state: dict[str, Any]) -> dict[Any, Any]:
    """With the counters in `args`, where they were before 0.21."""
    counters = {key: count for key in COUNTERS if (count := as_count(train_state.get(key))) is not None}
    if isinstance(args := common.get("args"), Inert):
        common = common | {"args": replace(args, state=args.attributes | counters)}
    return common | {"train_state": train_state}


def assemble(
    path: str,
    saved: StateDict,
    optimizer: DistributedOptimizerState,
    options: ReadOptions,
    has_shards: bool = True,
    counts_samples: bool = True,
) -> Index:
    """`saved` holds the model under its keys, and all the common state but a stock optimizer.

    With `has_shards`, the weights' pieces are those that the TP ranks held.
    """
    index, args = build_index(path, saved, options), fields(saved.tree.get("args")) or read_settings_files(saved.tree)
    layout, stages = read_layout(args, saved.ranks), args.get("virtual_pipeline_model_parallel_size") or 1
    catalog = options.catalog or get_built_in()
    if optimizer.is_stock:
        weights = {name: tensor.weight for name, tensor in index.tensors.items()}
        matcher = Matcher(path, weights, optimizer, args, options.peek, catalog, has_shards, options.weights_only)
        index = _with_optimizer(index, matcher, options)
        if (shown := matcher.degrees) and not args:
            dp = max(saved.ranks // (shown.tp * shown.pp), 1)
            layout, stages = replace(layout, tp=shown.tp, pp=shown.pp, dp=dp, ep=shown.ep), shown.virtual_stages
    else:
        buffers = {
            name: _tensor(t, None, True, catalog) for name, t in index.tensors.items() if is_buffer(name, catalog)
        }
        index = index.with_model(tensors={**index.tensors, **buffers}) if buffers else index
    index = _with_loss_scale(_with_counters(index, args), fields(optimizer.scaler), args)
    index = index.with_origin(job_layout=layout if args or optimizer.chain else None)
    if counts_samples and _has_lost_its_samples(index) and not options.weights_only:
        doubt = f"{path}/{TRAIN_STATE}: is missing. It has the consumed samples, so a job would start its data again."
        index = index.with_issues(Issue.each("suspect", [f"{doubt} {RESTORE}"]))
    return index.with_detail(CoreInfo(optimizer.sharding, saved.format == LEGACY, stages, TRAINING_STATE in saved.tree))


def _has_lost_its_samples(index: Index) -> bool:
    """The scheduler counts samples too."""
    training = index.training
    is_counted = "train_state" in training.client_state or training.value("global_samples")
    return not is_counted and bool(as_count(fields(training.scheduler).get("num_steps")))


def _with_optimizer(index: Index, matcher: Matcher, options: ReadOptions) -> Index:
    try:
        states = matcher.states()
    except StorageFailure:
        raise
    except (DamagedCheckpointError, UnsupportedCheckpointError) as error:
        is_damage = isinstance(error, DamagedCheckpointError)
        if options.salvage or (options.weights_only and (matcher.saved.chain or not is_damage)):
            cause = as_problem(error.problems[0]).cause
            return index.with_issues(Issue.each("warning", [f"{cause} The weights are the saved ones, not masters."]))
        if is_damage:
            raise
        return index.with_issues([Issue.unusable(error)])
    if strays := [key for key in matcher.saved.states if key not in index.model.names]:
        raise DamagedCheckpointError(f"{index.path}: has optimizer state for {listed(strays, 3)}, but no weights.")
    tensors = {
        name: _tensor(each, states.get(name), options.weights_only, matcher.catalog)
        for name, each in index.tensors.items()
    }
    index = index.with_model(tensors=tensors).with_issues(matcher.issues)
    return _with_groups(index, matcher, states, options.weights_only)


def _tensor(saved: Tensor, states: dict[str, View] | None, weights_only: bool, catalog: Catalog) -> Tensor:
    if not states:
        role: Role = "buffer" if is_buffer(saved.name, catalog) or saved.role == "buffer" else "frozen"
        return replace(saved, role=role, states={VALUE: saved.weight})
    kept = {name: replace(view, name=saved.name) for name, view in states.items() if name == MASTER or not weights_only}
    return replace(saved, role="trained", states=kept, working=saved.weight)


def _with_groups(index: Index, matcher: Matcher, states: States, weights_only: bool) -> Index:
    if len(steps := sorted({as_count(group.get(STEP)) or 0 for group in matcher.saved.groups} - {0})) > 1:
        message = f"{index.path}: its ranks' optimizers are at the steps {listed(steps)}, so of different saves."
        index = index.with_issues(Issue.each("suspect", [f"{message} {RESTORE}"]))
    options = core_groups.deduplicate_groups(matcher.saved.groups)
    shapes = {name: tensor.shape for name, tensor in index.tensors.items() if name in states}
    if (groups := core_groups.with_members(options, shapes, matcher.args)) is None:
        groups = [Group(each, []) for each in options]
        counted = {name: replace(index.tensors[name], scalars={STEP: steps[-1]}) for name in shapes if steps}
        warning = (
            f"{index.path}: its {len(groups)} parameter groups are not those of Megatron-Core's own rules, and it "
            "saves no members. Megatron-Core finds them again; any other trainer has to keep its own settings."
        )
        index = index.with_model(tensors={**index.tensors, **counted})
        index = index.with_issues(Issue.each("warning", ([warning] if not weights_only else [])))
    kind = f"DistributedOptimizer ({matcher.saved.sharding})" if matcher.saved.sharding else "Megatron's"
    return index.with_training(optimizer=kind, stage_groups=[groups])


def _with_counters(index: Index, args: dict[str, Any]) -> Index:
    engine, client = index.training.rank().engine, index.training.client_state
    train_state = fields(client.get("train_state"))
    found = {
        "global_steps": as_count(train_state.get("step", client.get("iteration"))),
        "global_samples": as_count(train_state.get(COUNTERS[0], args.get(COUNTERS[0]))),
        "lr_scheduler": client.get("opt_param_scheduler"),
    }
    known = {key: value for key, value in found.items() if value is not None}
    return index.with_training(ranks=[RankState(engine | known, client)])


def _with_loss_scale(index: Index, saved: dict[str, Any], args: dict[str, Any]) -> Index:
    """In DeepSpeed's form, which is the index's. The defaults are those of Megatron's flags."""
    if not isinstance(scale := saved.get("scale"), StoredTensor) or index.training.loss_scaler:
        return index
    steps, hysteresis = index.progress.step, args.get("hysteresis") or 2
    entries = loss_scaler.make_dynamic_scaler(
        scale=float(to_numeric(read_values(scale)).item()),
        steps=steps,
        since_rescaling=as_count(saved.get("growth_tracker")) or 0,
        window=args.get("loss_scale_window") or 1000,
        hysteresis=(saved.get("hysteresis_tracker", hysteresis), hysteresis),
        least=args.get("min_loss_scale") or 1.0,
    )
    return index.with_training(optimizer_state=entries)
