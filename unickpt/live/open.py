"""Open the checkpoint for a live job, which can tell what the files leave open, and translate its names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from unickpt.checkpoint.resume_point import choose
from unickpt.containers import torch_load
from unickpt.core.account import check_transform
from unickpt.core.edits import make_renamer
from unickpt.core.geometry import Shape
from unickpt.core.index import Framework, Index
from unickpt.core.names import strip_wrappers, to_state_dict_key
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import VALUE
from unickpt.core.view import View
from unickpt.distributed.communicator import Communicator
from unickpt.errors import PlacementError, UnsupportedCheckpointError, raise_all
from unickpt.formats.options import GroupNames, ReadOptions
from unickpt.formats.pytorch.details import OptimizerInfo
from unickpt.frameworks.huggingface.trainer_folder import find_scheduler_file
from unickpt.live.adapters.base import Adapter
from unickpt.live.adapters.megatron import find_running_job
from unickpt.live.hub_names import decode_for_job, for_transformers
from unickpt.live.model.hooks import HookEffects, rehearse
from unickpt.live.model.match import match
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.positions import with_named_positions, without_entry
from unickpt.live.plan import Shapes, add_same_tp_rules
from unickpt.live.request import Request
from unickpt.live.torchtitan import describe_stage, join_stages
from unickpt.models import huggingface, megatron
from unickpt.models.canonical import HF, Target, Translated
from unickpt.models.family import Family
from unickpt.models.family_loading import load_families
from unickpt.models.schemes import Naming, detect_naming
from unickpt.models.torchtitan.forms import list_forms_in
from unickpt.models.torchtitan.fused_optimizer import FusedOptimizer
from unickpt.models.torchtitan.job import TitanJob
from unickpt.models.torchtitan.translate import with_optimizer
from unickpt.models.translate import detect_other_trainer, detect_saved_naming, translate_for_titan, translate_index
from unickpt.sharding.rules import Rules
from unickpt.training import moving_average
from unickpt.training.scheduler import find_schedulers
from unickpt.transfer.reader import ViewReader


def translate_for_job(index: Index, adapter: Adapter, request: Request, titan: TitanJob | None) -> Index:
    """Rank 0 calls it. A `rename` or a `custom_load_fn` says that the user has seen to the names."""
    if not index.errors and titan and titan.heads:
        index = with_optimizer(index, None, (), titan)
    if index.errors or request.custom_load_fn:
        return index
    index = adapter.adapt_index(decode_for_job(index, adapter))
    if request.rename:
        return index
    names = {strip_wrappers(name) for tensor in adapter.live.tensors.values() for name in tensor.names}
    if naming := detect_naming(names):
        result = _for_megatron(index, naming, adapter, request)
    elif titan:
        result = _for_titan(index, titan, request)
    elif hasattr(getattr(adapter.live.root, "config", None), "to_dict"):
        result = for_transformers(index, adapter.live.root, names, request)
    else:
        return index
    check_transform(index, result)
    has_optimizer = request.optimizer and adapter.optimizer.partitions
    if result.tensors is not index.tensors and index.training.is_by_position and has_optimizer:
        raise UnsupportedCheckpointError(
            f"{index.path}: was saved without ZeRO, so its optimizer goes by position, and this job's model has other "
            "parameters. Resume it once under ZeRO-1 with its own model, and save; or load with "
            "load_optimizer_states=False."
        )
    return result


def is_same_model(index: Index) -> bool:
    """Whether the job that saved it had the parameters that the index has now. The hub's names lie only on disk."""
    return (translation := index.detail(Translated)) is None or translation.keeps_model


def _is_a_model(index: Index, families: Sequence[Family]) -> bool:
    """Whether its names are those of any scheme."""
    is_known = detect_saved_naming(index).scheme != HF or detect_other_trainer(index)
    return bool(is_known or huggingface.is_a_model(index, families))


def _for_titan(index: Index, job: TitanJob, request: Request) -> Index:
    has_same_forms = detect_other_trainer(index) and {*list_forms_in(index.model.names)} == {*job.list_forms(index)}
    if has_same_forms and job.library != "torchtitan":
        return index
    if not _is_a_model(index, families := load_families(request.family)):
        return index
    return translate_for_titan(index, job, Target(Naming(HF), is_live=True, strict=request.strict), families)


def _for_megatron(index: Index, naming: Naming, adapter: Adapter, request: Request) -> Index:
    if not (job := find_running_job()):
        return index
    families, scheduler = load_families(request.family), adapter.scheduler and adapter.scheduler.state_dict()
    if not _is_a_model(index, families):
        return index
    order = megatron.get_qkv_order(naming, job)
    target = Target(
        naming=naming,
        qkv=order,
        rows=job.padded_vocab_size,
        tp=job.tp,
        config=None,
        is_live=True,
        job=job,
        scheduler=scheduler,
        strict=request.strict,
    )
    return translate_index(index, target, families)


@dataclass
class Opened:
    """A checkpoint, and what this rank has learnt on the way."""

    index: Index
    rules: Rules
    tp_shapes: Shapes  # of this rank's stage
    hooks: HookEffects


def open_for_job(adapter: Adapter, request: Request, rules: Rules, comm: Communicator) -> Opened | None:
    """The checkpoint, perhaps with errors; None if there is none yet. Every rank calls it."""
    tp_shapes, options = _survey(adapter, request, rules, comm)
    titan = join_stages(comm.collect(comm.on_all_ranks(lambda: describe_stage(adapter.live))))
    index, options = comm.on_rank0(lambda: _read(adapter, request, options, rules, tp_shapes, titan))
    if index is None:
        return None
    hooks = comm.on_all_ranks(partial(_rehearse, index, adapter, request))
    if index.training.is_by_position and not options.weights_only:
        index = _with_named_optimizer(index, adapter, request, options, hooks, comm)
    if index.detail(OptimizerInfo) and not index.errors:
        index = comm.on_all_ranks(partial(_with_positions, index, adapter, request, options, hooks))
    index = comm.on_all_ranks(partial(_with_own_values, index, adapter))
    return Opened(index, options.rules, tp_shapes[adapter.rank.stage], hooks)


def _survey(adapter: Adapter, request: Request, rules: Rules, comm: Communicator) -> tuple[list[Shapes], ReadOptions]:
    """The shapes on each stage's TP ranks, and a pipeline's names for its tied parameters."""
    shapes = {tensor.local_name: tensor.shape for tensor in adapter.live.tensors.values() if adapter.layout.tp > 1}
    own = (adapter.rank.stage, adapter.rank.tp), (shapes, adapter.live.tied_names)
    places = dict(filter(None, comm.gather(own if adapter.rank.dp == 0 else None)))
    weights_only = not (request.optimizer and any(adapter.group_members))
    options = ReadOptions(
        rules.make_optional(),  # they may be for the job's names
        weights_only,
        salvage=weights_only,
        without_shards=request.without_shards,
        keeps_client_state=not request.module_only,
        live_names_positions=not weights_only,
        read_by_caller=request.read_by_caller,
        with_named_adapters=hasattr(adapter.live.root, "peft_config"),
        keeps_average=request.job_average is not None or request.is_of_average,
        catalog=load_families(request.family)[0].catalog if request.family else None,
        live_config=adapter.config,
        live_aliases={alias: name for _, tied in places.values() for alias, name in tied.items()},
    )
    stages = [[places[stage, tp][0] for tp in range(adapter.layout.tp)] for stage in range(adapter.layout.pp)]
    return [_by_name(ranks) for ranks in stages], options


def _by_name(ranks: list[dict[str, Shape]]) -> Shapes:
    return {name: [rank.get(name, shape) for rank in ranks] for own in ranks for name, shape in own.items()}


def _read(
    adapter: Adapter,
    request: Request,
    options: ReadOptions,
    rules: Rules,
    tp_shapes: list[Shapes],
    titan: TitanJob | None,
) -> tuple[Index | None, ReadOptions]:
    index = choose(request.load_dir, request.tag, options)
    if index is None:
        return None, options
    is_unplaced = any(isinstance(obstacle, PlacementError) for obstacle in index.errors)
    if is_unplaced and index.layout.tp == adapter.layout.tp > 1:
        shapes = {name: shapes for stage in tp_shapes for name, shapes in stage.items()}
        options = replace(options, rules=add_same_tp_rules(options.rules, shapes))
        index = choose(index.path, None, options) or index
    if request.is_of_average:
        return moving_average.only_average(index), options
    if request.job_average is not None and not index.errors:
        moving_average.require_average(index)
    index = moving_average.set_aside(index)
    translated = translate_for_job(_with_scheduler(index, adapter, request), adapter, request, titan)
    if (waiting := translated.detail(FusedOptimizer)) and not index.errors:
        raise UnsupportedCheckpointError(*waiting.issue.problems)
    if rules.origin and not index.errors:
        own = [name for stage in tp_shapes for name in stage]
        saved = [*index.model.names, *translated.model.names]
        names = [*saved, *map(make_renamer(request.rename, translated.model.names), translated.model.names), *own]
        raise_all([PlacementError(problem) for problem in rules.unmatched(names, {})])
    return translated, options


def _with_scheduler(index: Index, adapter: Adapter, request: Request) -> Index:
    """A scheduler that the saving engine did not hold is in its client state, or beside its folder."""
    if adapter.scheduler is None or not request.scheduler or index.training.scheduler is not None:
        return index
    live = adapter.scheduler.state_dict() if hasattr(adapter.scheduler, "state_dict") else None
    if found := find_schedulers(index.training.client_state, live):
        state = found[0] if len(found) == 1 else found
    elif index.origin.framework is Framework.DEEPSPEED and (path := find_scheduler_file(index.path)):
        state = torch_load.load(path).root
    else:
        return index
    return index.with_training(
        ranks=[replace(rank, engine=rank.engine | {"lr_scheduler": state}) for rank in index.training.ranks]
    )


def _with_positions(
    index: Index, adapter: Adapter, request: Request, options: ReadOptions, hooks: HookEffects
) -> Index:
    info = [each for each in index.detail(OptimizerInfo) or () if each.positional]
    if options.weights_only or not info:
        return reduce(without_entry, [each.root for each in info if each.has_own_file], index)
    saved = match(index, adapter.live, request.rename, hooks).tensors
    return with_named_positions(index, adapter, saved, is_same_model(index))


def _with_own_values(index: Index, adapter: Adapter) -> Index:
    """The buffers and the extra state that the DP rank in this one's place saved, where each saved its own."""
    read = index.training.dp_modules.get((adapter.mp_rank, adapter.rank.dp))
    if not read or not adapter.has_ranks_of(index.layout):
        return index
    own, tensors = read(), dict(index.tensors)
    for tensor in index.model.with_role("buffer"):
        if isinstance(value := own.get(to_state_dict_key(tensor.name)), StoredTensor) and value.shape == tensor.shape:
            tensors[tensor.name] = replace(tensor, states={VALUE: View.of(tensor.name, value.shard)})
    saved = index.model.extra_state
    extra_state = {name: [own[key]] * len(saved[name]) for name in saved if (key := to_state_dict_key(name)) in own}
    return index.with_model(tensors=tensors, extra_state={**saved, **extra_state})


def _rehearse(index: Index, adapter: Adapter, request: Request) -> HookEffects:
    if request.custom_load_fn:
        return HookEffects()
    with ViewReader(checksums=False) as reader:
        renamed = make_renamer(request.rename, index.model.names)
        return rehearse(index, adapter, renamed, ObjectBuilder(index.path, request.trust, reader))


def _with_named_optimizer(
    index: Index, adapter: Adapter, request: Request, options: ReadOptions, hooks: HookEffects, comm: Communicator
) -> Index:
    """Without ZeRO the state is saved by position, and the job's groups say whose it is."""

    def own_groups() -> list[GroupNames]:
        saved = match(index, adapter.live, request.rename, hooks).tensors
        tied = set(adapter.live.tied_names.values())
        names = {member: tensor.name for member, tensor in saved.items() if member.name not in tied}
        return [[(names.get(m, m.name), m.role == "trained") for m in members] for members in adapter.group_members]

    own = comm.on_all_ranks(
        lambda: adapter.rank.is_first_replica and ((adapter.rank.stage, adapter.rank.ep), own_groups())
    )
    live_groups = dict(filter(None, comm.collect(own)))
    return comm.on_rank0(lambda: choose(index.path, None, replace(options, live_groups=live_groups))) or index
