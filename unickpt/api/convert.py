"""`unickpt.convert`."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.api.names import Names
from unickpt.api.writing import Planned, Result, Writing, omit_training_state
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index, retry_without_damaged_shards
from unickpt.checkpoint.session import Also, storage_session
from unickpt.core.index import Index
from unickpt.errors import UsageError
from unickpt.formats.deepspeed.universal import stock_loader
from unickpt.formats.options import WriteOptions
from unickpt.formats.writers import WRITERS
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.transformer_engine import growth
from unickpt.models.core_layers import Layers
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import EMBEDDING, detect_naming
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute
from unickpt.training import moving_average


def convert(
    src: PathLike,
    dst: PathLike | None = None,
    *,
    to: str | None = None,
    tag: str | None = None,
    rules: PathLike | None = None,
    force: bool = False,
    strict: bool = True,
    weights_only: bool = False,
    extra_state: growth.Treatment = "keep",
    for_deepspeed: str | None = None,
    dtype: str | None = None,
    max_shard_size: int | str | None = None,
    exclude_frozen: bool = False,
    with_optimizer: bool = False,
    ema: bool = False,
    names: str | None = None,
    qkv: QkvOrder | None = None,
    base: PathLike | None = None,
    family: PathLike | None = None,
    padded_vocab_size: int | None = None,
    global_batch_size: int | None = None,
    ep: int | None = None,
    layers: Layers | None = None,
    like: PathLike | None = None,
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
    also: Also = (),
) -> Result:
    """Write a checkpoint in another format.

    Args:
        src: The checkpoint, or a folder above it. Any path may be a URL.
        dst: The output. By default `<tag>_<to>` beside the source.
        to: "universal", "safetensors", "dcp", "torch", "lightning", "megatron-core", "hf" or "peft". The default is
            "universal", unless DeepSpeed's own loader would resume wrongly from that.
        tag: Which checkpoint of a save directory. By default the one that `latest` names.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        strict: False only warns where files do not seem to belong together, and of changes that you may mean.
        weights_only: Leave out the training state, and take what there is of a checkpoint that has lost shards.
        for_deepspeed: The release whose universal loader it is for. By default the installed one, or else the newest.
        dtype: "fp32", "bf16" or "fp16", for the weights of an export.
        max_shard_size: Of each safetensors file, in bytes or as "5GB".
        exclude_frozen: Leave out frozen parameters.
        with_optimizer: For "torch", write the optimizer's file too.
        ema: Export the average of the weights that the run saved beside its model, in place of the model's.
        names: Translate to this scheme of names: "hf", "megatron-pipeline", "megatron", "megatron-core",
            "torchtitan", or one of its releases such as "torchtitan-0.3".
        qkv: The order of the QKV rows in the target's Megatron-DeepSpeed: "interleaved" or "blocks".
        base: A Hugging Face folder with what the source lacks: config.json, the tokenizer or frozen weights.
        family: A TOML file that describes a model of none of the built-in families.
        global_batch_size: The run's, for Megatron, if the source counts no samples.
        padded_vocab_size: The rows of the vocabulary, on the way into or out of Megatron.
        ep: For "megatron-core", the new job's EP.
        layers: For "megatron-core", how the job holds its layers: "stacked", "separate" or "hybrid".
        like: For "megatron-core", a save of the new job. The output gets its layout, buckets and kind of optimizer.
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
    is_default, to = to is None, "universal" if to is None else to
    flags: dict[str, Any] = {"for_deepspeed": for_deepspeed, "max_shard_size": max_shard_size, "dtype": dtype, "ep": ep}
    if like is not None:
        flags["like"], rows, own_layers = _describe_template(like)
        padded_vocab_size, layers = padded_vocab_size or rows, layers or own_layers
    options = make_write_options(
        to, flags | {"with_optimizer": with_optimizer or None, "exclude_frozen": exclude_frozen or None}
    )
    growth.check_treatment(extra_state)
    if with_optimizer and weights_only:
        raise UsageError("--with-optimizer and --weights-only contradict each other.")
    if ema and options.needs_optimizer and not weights_only:
        raise UsageError("The optimizer's state is not that of the average, so --ema takes --weights-only here.")
    writer = WRITERS[to]
    naming = Names(
        to=to,
        scheme=names,
        qkv=qkv,
        base=base,
        family=family,
        padded_vocab_size=padded_vocab_size,
        global_batch_size=global_batch_size,
        layers=layers,
    )
    if padded_vocab_size is not None and not naming.are_given:
        raise UsageError("--padded-vocab-size applies only with --names, --to hf or --to megatron-core.")

    def open_source(without_shards: bool, path: str) -> Index:
        reading = make_read_options(
            rules, weights_only, family, transforms=[partial(growth.apply_treatment, treatment=extra_state)]
        )
        reading = replace(
            reading,
            weights_only=weights_only or not options.needs_optimizer,
            without_shards=without_shards,
            keeps_average=ema,
        )
        index = open_index(locate(path, tag), reading, strict, workers).with_origin(given_path=absolute(path))
        index = moving_average.as_the_model(index) if ema else index
        if dtype and to != "peft":  # codes cannot be cast
            from unickpt.models.quantised import decode

            index = decode(index)
        index = options.prepare(naming.apply(index, strict))
        if like is not None:
            from unickpt.formats.megatron_core.read.template import read_template

            index = index.with_detail(read_template(flags["like"]))
        if is_default:
            stock_loader.refuse_wrong_resume(index)
        return index

    omissions = omit_training_state("asked", "--weights-only") if weights_only else []
    if not options.needs_optimizer:
        omissions = omit_training_state("no place", f"--to {to} holds only the weights")

    def plan(index: Index) -> Planned:
        stem = index.path if source.is_folder(index.path) else os.path.splitext(index.path)[0]
        path = options.destination(f"{stem}_{to}{writer.suffix}" if dst is None else absolute(dst), index)
        return Planned(path, writer.plan(index, options, path), writer.is_output, omissions=omissions)

    writing = Writing(
        force=force,
        strict=strict,
        dry_run=dry_run,
        workers=workers,
        progress="Converting" if progress else None,
        distributed=distributed,
        source=src,
        also=also,
        beside=[dst, base, like],
    )
    recipe = to, options, weights_only, extra_state, ema, *([naming] if naming.are_given else [])
    return retry_without_damaged_shards(
        lambda skip: writing.run(to, partial(open_source, skip), plan, recipe), weights_only
    )


def _describe_template(like: PathLike) -> tuple[str, int, Layers]:
    """Its iteration's folder, the rows of its vocabulary, and its layers."""
    with storage_session(like) as folder:
        index = locate(folder).read(make_read_options(None, weights_only=True, peek=False))
    info, naming = index.detail(CoreInfo), detect_naming(index.tensors)
    if not (info and naming and naming.layers) or info.is_legacy:
        raise UsageError(f"{index.path}: is not a language model in torch_dist, so it cannot serve as --like.")
    return index.path, index.tensors[EMBEDDING].shape[0], naming.layers


def make_write_options(to: str, flags: dict[str, Any]) -> WriteOptions:
    """A flag that was not given is None."""
    if to not in list(WRITERS):
        raise UsageError(f"Cannot convert to {to!r}. Choose one of: {', '.join(WRITERS)}.")
    given = {flag: value for flag, value in flags.items() if value is not None}
    for flag in given:
        takers = [name for name, writer in WRITERS.items() if flag in writer.options.__dataclass_fields__]
        if to not in takers:
            raise UsageError(f"--{flag.replace('_', '-')} applies only with --to {' or '.join(takers)}.")
    return WRITERS[to].options(**given)
