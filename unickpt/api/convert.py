"""`unickpt.convert`."""

import os
from dataclasses import dataclass

from unickpt.api.writing import Output, Result, Writing
from unickpt.core.index import Index
from unickpt.errors import UsageError
from unickpt.formats import opening
from unickpt.formats.deepspeed.universal import write as universal
from unickpt.formats.deepspeed.universal.stock_loader import Version, parse_version
from unickpt.formats.locate import absolute
from unickpt.formats.opening import PathLike
from unickpt.formats.pytorch.write import dcp, safetensors, torch_file
from unickpt.frameworks.transformer_engine import growth
from unickpt.storage import source
from unickpt.transfer.destination import check_tag_name, is_universal_output
from unickpt.transforms.renaming import with_job_names, without_wrappers

TARGETS = ("universal", "safetensors", "dcp", "torch")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DEFAULT_SHARD_SIZE = "5GB"
_APPLIES_TO = {
    "for_deepspeed": ("universal",),
    "max_shard_size": ("safetensors",),
    "with_optimizer": ("torch",),
    "dtype": TARGETS[1:],
    "exclude_frozen": TARGETS[1:],
}


def convert(
    src: PathLike,
    dst: PathLike | None = None,
    *,
    to: str = "universal",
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
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> Result:
    """Write `src` in another format: by default DeepSpeed's universal one, with `latest_universal` beside `dst`.

    The arguments are the command's flags; see docs/commands.md.
    """
    given = {"for_deepspeed": for_deepspeed, "max_shard_size": max_shard_size, "dtype": dtype}
    _check_options(to, given | {"with_optimizer": with_optimizer or None, "exclude_frozen": exclude_frozen or None})
    growth.check_treatment(extra_state)
    if with_optimizer and weights_only:
        raise UsageError("--with-optimizer and --weights-only contradict each other.")
    target = _Target(
        to,
        None if for_deepspeed is None else parse_version(for_deepspeed),
        None if dtype is None else DTYPES.get(dtype, dtype),
        safetensors.parse_size(_DEFAULT_SHARD_SIZE if max_shard_size is None else max_shard_size),
        exclude_frozen,
        with_optimizer,
        weights_only,
        extra_state,
    )
    needs_optimizer = to in ("universal", "dcp") or with_optimizer

    def open_source() -> Index:
        index = opening.open_index(src, tag, rules, strict, weights_only, workers, needs_optimizer)
        growth.treat(index, extra_state)
        return with_job_names(index) if to == "universal" else without_wrappers(index)

    def plan(index: Index) -> Output:
        return target.output(index, target.default_path(index) if dst is None else absolute(dst))

    writing = Writing(force, strict, dry_run, workers, "Converting" if progress else None, distributed)
    return writing.run(to, open_source, plan, target)


def _check_options(to: str, given: dict[str, object]) -> None:
    if to not in TARGETS:
        raise UsageError(f"Cannot convert to {to!r}. Choose one of: {', '.join(TARGETS)}.")
    if given["dtype"] not in (None, *DTYPES, *DTYPES.values()):
        raise UsageError(f"{given['dtype']!r} is no type for the weights. Choose one of: {', '.join(DTYPES)}.")
    for option, value in given.items():
        if value is not None and to not in _APPLIES_TO[option]:
            raise UsageError(f"--{option.replace('_', '-')} applies only with --to {' or '.join(_APPLIES_TO[option])}.")


@dataclass(frozen=True)
class _Target:
    """All that decides the output's bytes, beside the source."""

    format: str
    version: Version | None
    dtype: str | None
    largest_shard: int
    exclude_frozen: bool
    with_optimizer: bool
    weights_only: bool
    extra_state: str

    def default_path(self, index: Index) -> str:
        stem = index.path if source.is_folder(index.path) else os.path.splitext(index.path)[0]
        return f"{stem}_{self.format}{'.pt' if self.format == 'torch' else ''}"

    def output(self, index: Index, path: str) -> Output:
        if self.format == "universal":
            check_tag_name(path)
            return Output(path, universal.plan(index, os.path.basename(path), self.version), is_universal_output)
        if self.format == "safetensors":
            plan = safetensors.plan(index, self.dtype or "float32", self.largest_shard, self.exclude_frozen)
            return Output(path, plan, safetensors.is_output)
        if self.format == "dcp":
            same_keys = bool(index.dcp_items) and not (self.dtype or self.exclude_frozen or self.weights_only)
            return Output(path, dcp.plan(index, self.dtype, self.exclude_frozen, same_keys), dcp.is_output)
        path = os.path.join(path, "model.pt") if source.is_folder(path) else path
        plan = torch_file.plan(index, path, self.dtype, self.exclude_frozen, self.with_optimizer)
        return Output(path, plan, torch_file.is_output)
