"""`unickpt.reshape`."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.api.names import Names
from unickpt.api.writing import Planned, Result, Writing, omit_training_state
from unickpt.checkpoint.find import list_other_engines, locate
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.checkpoint.session import Also
from unickpt.core.edits import with_job_names
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.errors import OutputError, UnickptError, UsageError, interpreting, raise_all
from unickpt.export import trainer_folder
from unickpt.export.trainer_folder import OtherEngines
from unickpt.formats import verl
from unickpt.formats.deepspeed.write import tag_folder
from unickpt.formats.deepspeed.write.target import ReshapeOptions, resolve
from unickpt.frameworks.deepspeed.names import check_tag_name
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.transformer_engine import growth
from unickpt.frameworks.verl.rank_state import DATA_FILE
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import CORE
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute
from unickpt.transfer.destination import is_inside

_LARGEST_CONFIG = 1 << 20


def reshape(
    src: PathLike,
    dst: PathLike,
    *,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    zero_stage: int | None = None,
    ds_config: PathLike | dict[str, Any] | None = None,
    padded_vocab_size: int | None = None,
    pp_cuts: Sequence[int] | None = None,
    keep_layout: bool = False,
    names: str | None = None,
    qkv: QkvOrder | None = None,
    base: PathLike | None = None,
    family: PathLike | None = None,
    global_batch_size: int | None = None,
    weights_only: bool = False,
    tag: str | None = None,
    rules: PathLike | None = None,
    force: bool = False,
    strict: bool = True,
    extra_state: growth.Treatment = "keep",
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
    also: Also = (),
) -> Result:
    """Reshard a checkpoint to another world size or layout, as ordinary DeepSpeed files that need no plugin.

    What is not given stays as in the source. verl's folder gives verl's, unless an argument asks for DeepSpeed's.

    Args:
        src: The checkpoint, or a folder above it. Any path may be a URL.
        dst: The new tag folder. `latest` is written beside it.
        dp, tp, pp, ep: The new degrees of parallelism. The world size is dp x tp x pp.
        zero_stage: 1, 2 or 3.
        ds_config: The new job's DeepSpeed configuration, as a path or a dict, if it differs from the old one's.
        padded_vocab_size: The rows of the padded vocabulary. By default Megatron's rule.
        pp_cuts: Each stage's first layer, then the number of layers: the new job's `PipelineModule.parts`.
        keep_layout: Make `dst` a whole Trainer, accelerate or Lightning folder.
        names: Translate to this scheme of names: "hf", "megatron-pipeline" or "megatron".
        qkv: The order of the QKV rows in the target's Megatron-DeepSpeed: "interleaved" or "blocks".
        base: A Hugging Face folder with what the source lacks: config.json, the tokenizer or frozen weights.
        family: A TOML file that describes a model of none of the built-in families.
        global_batch_size: The run's, for Megatron, if the source counts no samples.
        weights_only: Write no optimizer.
        tag: Which checkpoint of a save directory. By default the one that `latest` names.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        strict: False only warns where files do not seem to belong together, and of changes that you may mean.
        force: Replace an earlier output, if it holds only files that unickpt wrote.
        extra_state: "keep", "compact" or "drop" the modules' extra state, such as FP8 scales.
        dry_run: Plan and check, and write nothing.
        workers: The number of threads. By default from 4 to 8, or 24 for a bucket.
        progress: Show a progress bar.
        distributed: Share the work among the ranks of a torchrun or srun launch. Every rank has to make the call.
        also: Other nodes' folders with the rest of a checkpoint that was saved to node-local disks.

    Returns:
        A `Result`, which can be used as the output's path. Its `account` says what was carried and what was left out.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        DamagedCheckpointError: Files are missing or corrupt, or do not belong together.
        UnsupportedCheckpointError: The files are intact, but the result would not be right.
        PlacementError: A rule is wrong, or a tensor has no TP sharding rule.
        ModelMismatchError: The base or the configuration is not of this model.
        OutputError: The output exists, or cannot be written.
        UsageError: An argument is wrong, or would have no effect.

    All of these derive from `UnickptError`. After any of them the source is unchanged, and there is no new output.
    """
    growth.check_treatment(extra_state)
    wanted = ReshapeOptions(
        dp=dp,
        tp=tp,
        pp=pp,
        ep=ep,
        zero_stage=zero_stage,
        config=_read_config(ds_config),
        padded_vocab_size=padded_vocab_size,
        pp_cuts=pp_cuts,
    )
    naming = Names(
        to="deepspeed",
        scheme=names,
        qkv=qkv,
        base=base,
        family=family,
        padded_vocab_size=padded_vocab_size,
        global_batch_size=global_batch_size,
    )
    if names == CORE:
        raise UsageError(
            f"reshape writes DeepSpeed's files, which {CORE} does not load. Use `unickpt convert --to {CORE}`."
        )
    if keep_layout and (names or weights_only):
        raise UsageError(
            f"--keep-layout keeps the job as it is, so it contradicts --{'names' if names else 'weights-only'}."
        )

    is_as_saved = names is None and wanted == ReshapeOptions(dp)

    def open_engine(path: PathLike, tag: str | None = None) -> Index:
        reading = make_read_options(
            rules,
            weights_only,
            family,
            transforms=[partial(growth.apply_treatment, treatment=extra_state, keep_keys=True)],
            read_by_caller=DATA_FILE.pattern if is_as_saved else "",
        )
        index = open_index(locate(path, tag), reading, strict, workers).with_origin(given_path=absolute(path))
        return with_job_names(naming.apply(index, strict, tp or (index.layout.tp if get_megatron(index) else 1)))

    def open_source(folder: str) -> Index:
        if not keep_layout:
            return open_engine(folder, tag)
        index, others = open_engine(locate(folder, tag).path), OtherEngines()
        for path in list_other_engines(index.path):
            other = locate(path).read(make_read_options(rules, weights_only=True))
            others.append(other if trainer_folder.loads_as_it_is(other, wanted) else open_engine(path))
            raise_all(others[-1].refusals if others[-1] is not other else ())
        stamps = {path: stamp for each in (index, *others) for path, stamp in each.origin.stamps.items()}
        return index.with_detail(others).with_origin(stamps=stamps)

    def plan(index: Index) -> Planned:
        omissions = omit_training_state("asked", "--weights-only") if weights_only else []
        return plan_files(index)._replace(omissions=omissions)

    def plan_files(index: Index) -> Planned:
        with interpreting(index.path, "a checkpoint that can be reshaped"):
            if is_as_saved and verl.is_verls(index):
                return _verl_folder(index, index.layout.dp if dp is None else dp, weights_only, absolute(dst))
            has_optimizer = not weights_only and (names is None or any(group.names for group in index.training.groups))
            write = partial(_whole_folder, strict=strict) if keep_layout else _tag_folder
            return write(index, replace(wanted, has_optimizer=has_optimizer), absolute(dst))

    recipe = wanted, extra_state, naming, weights_only
    writing = Writing(
        force=force,
        strict=strict,
        dry_run=dry_run,
        workers=workers,
        progress="Reshaping" if progress else None,
        distributed=distributed,
        source=src,
        also=also,
        beside=[dst, base],
    )
    return writing.run("framework folder" if keep_layout else "deepspeed", open_source, plan, recipe)


def _verl_folder(index: Index, ranks: int, weights_only: bool, destination: str) -> Planned:
    _check_outside(destination, index.path)
    plan = verl.plan(index, ranks, not weights_only, destination)
    return Planned(destination, plan, verl.is_output, Layout(dp=ranks, zero_stage=None), "verl")


def _tag_folder(index: Index, wanted: ReshapeOptions, destination: str) -> Planned:
    target = resolve(index, wanted)
    check_tag_name(destination)
    plan = tag_folder.plan(index, target, os.path.basename(destination))
    plan.advice = tag_folder.resume_advice(index, os.path.dirname(destination), wanted.has_optimizer)
    return Planned(destination, plan, tag_folder.is_output, target.layout)


def _whole_folder(index: Index, wanted: ReshapeOptions, destination: str, strict: bool) -> Planned:
    layout = resolve(index, wanted).layout
    _check_outside(destination, os.path.dirname(index.path))
    plan = trainer_folder.plan(index, wanted, layout.tp * layout.pp * layout.dp, strict)
    plan.advice = tag_folder.resume_advice(index, destination)
    return Planned(destination, plan, trainer_folder.is_output, layout)


def _check_outside(destination: str, folder: str) -> None:
    if is_inside(absolute(destination, follow_links=True), absolute(folder, follow_links=True)):
        raise OutputError(f"{destination}: is in {folder}, which is copied. Choose a folder beside it.")


def _read_config(config: PathLike | dict[str, Any] | None) -> dict[str, Any] | None:
    if config is None:
        return None
    import hjson  # DeepSpeed's own parser, which allows comments and trailing commas

    try:
        if isinstance(config, dict):
            return dict(json.loads(json.dumps(config, default=str)))
        text = source.read_text(absolute(config), _LARGEST_CONFIG)
        parsed = hjson.loads(text, object_pairs_hook=dict)
    except UnickptError as error:
        raise UsageError(f"--ds-config: {error.problems[0].partition('. ')[0]}.") from error
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(f"{config}: is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict) or not text.strip():
        raise UsageError(f"{config}: is not a DeepSpeed configuration, which is one JSON object.")
    return parsed
