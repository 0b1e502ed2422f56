"""`unickpt.convert`."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.api.names import Names
from unickpt.api.writing import Planned, Result, Writing, omit_training_state
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index, retry_without_damaged_shards
from unickpt.checkpoint.session import Also
from unickpt.core.index import Index
from unickpt.errors import UsageError
from unickpt.formats.deepspeed.universal import stock_loader
from unickpt.formats.options import WriteOptions
from unickpt.formats.registry import list_writers
from unickpt.frameworks.transformer_engine import growth
from unickpt.models.qkv import QkvOrder
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute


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
    names: str | None = None,
    qkv: QkvOrder | None = None,
    base: PathLike | None = None,
    family: PathLike | None = None,
    padded_vocab_size: int | None = None,
    global_batch_size: int | None = None,
    ep: int | None = None,
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
    also: Also = (),
) -> Result:
    """Write `src` in another format: by default DeepSpeed's universal one, with `latest_universal` beside `dst`.

    The arguments are the command's flags; see docs/commands.md.
    """
    is_default, to = to is None, "universal" if to is None else to
    flags = {"for_deepspeed": for_deepspeed, "max_shard_size": max_shard_size, "dtype": dtype, "ep": ep}
    options = _options_for(
        to, flags | {"with_optimizer": with_optimizer or None, "exclude_frozen": exclude_frozen or None}
    )
    growth.check_treatment(extra_state)
    if with_optimizer and weights_only:
        raise UsageError("--with-optimizer and --weights-only contradict each other.")
    writer, naming = (
        list_writers()[to],
        Names(
            to=to,
            scheme=names,
            qkv=qkv,
            base=base,
            family=family,
            padded_vocab_size=padded_vocab_size,
            global_batch_size=global_batch_size,
        ),
    )
    if padded_vocab_size is not None and not naming.are_given:
        raise UsageError("--padded-vocab-size applies only with --names, --to hf or --to megatron-core.")

    def open_source(without_shards: bool, path: str) -> Index:
        reading = make_read_options(
            rules, weights_only, transforms=[partial(growth.apply_treatment, treatment=extra_state)]
        )
        reading = replace(
            reading, weights_only=weights_only or not options.needs_optimizer, without_shards=without_shards
        )
        index = open_index(locate(path, tag), reading, strict, workers).with_origin(given_path=absolute(path))
        index = options.prepare(naming.apply(index, strict))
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
        beside=[dst, base],
    )
    recipe = to, options, weights_only, extra_state, *([naming] if naming.are_given else [])
    return retry_without_damaged_shards(
        lambda skip: writing.run(to, partial(open_source, skip), plan, recipe), weights_only
    )


def _options_for(to: str, flags: dict[str, Any]) -> WriteOptions:
    """A flag that was not given is None."""
    if to not in list(list_writers()):
        raise UsageError(f"Cannot convert to {to!r}. Choose one of: {', '.join(list_writers())}.")
    given = {flag: value for flag, value in flags.items() if value is not None}
    for flag in given:
        takers = [name for name, writer in list_writers().items() if flag in writer.options.__dataclass_fields__]
        if to not in takers:
            raise UsageError(f"--{flag.replace('_', '-')} applies only with --to {' or '.join(takers)}.")
    return list_writers()[to].options(**given)
