"""`unickpt.reshape`."""

import json
import os
from collections.abc import Sequence
from typing import Any

from unickpt.api import opening
from unickpt.api.destination import check_tag_name
from unickpt.api.opening import PathLike
from unickpt.api.writing import Output, Result, Writing
from unickpt.errors import OutputError, UnickptError, UsageError, expecting
from unickpt.files import source
from unickpt.fp8 import growth
from unickpt.model.index import Index
from unickpt.readers.locate import absolute
from unickpt.writers.native import framework_folder, tag_folder
from unickpt.writers.native.target import Target, Wanted, resolve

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
    tag: str | None = None,
    rules: PathLike | None = None,
    force: bool = False,
    strict: bool = True,
    extra_state: growth.Treatment = "keep",
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> Result:
    """Write an ordinary DeepSpeed checkpoint for another layout to the tag folder `dst`, then `latest` beside it.

    What is not given stays as in the source. The arguments are the command's flags; see docs/reshape.md.
    """
    growth.check_treatment(extra_state)
    wanted = Wanted(dp, tp, pp, ep, zero_stage, _read_config(ds_config), padded_vocab_size, pp_cuts)

    def open_source() -> Index:
        index = opening.open_index(src, tag, rules, strict, False, workers)
        growth.treat(index, extra_state, keep_keys=True)
        return index

    def plan(index: Index) -> Output:
        with expecting(index.path, "a checkpoint that can be reshaped"):
            return _output(index, resolve(index, wanted), absolute(dst), keep_layout)

    writing = Writing(force, strict, dry_run, workers, "Reshaping" if progress else None, distributed)
    return writing.run("framework folder" if keep_layout else "deepspeed", open_source, plan, (wanted, extra_state))


def _output(index: Index, target: Target, destination: str, keep_layout: bool) -> Output:
    layout = target.layout
    if not keep_layout:
        check_tag_name(destination)
        plan = tag_folder.plan(index, target, os.path.basename(destination))
        return Output(destination, plan, tag_folder.is_output, layout)
    _check_outside(destination, os.path.dirname(index.path))
    plan = tag_folder.plan(index, target, framework_folder.tag_of(index))
    plan = framework_folder.around(index, plan, layout.tp * layout.pp * layout.dp)
    return Output(destination, plan, framework_folder.is_output, layout)


def _check_outside(destination: str, folder: str) -> None:
    if (os.path.realpath(destination) + os.sep).startswith(os.path.realpath(folder) + os.sep):
        raise OutputError(f"{destination}: lies in {folder}, which --keep-layout copies. Choose a folder beside it.")


def _read_config(config: PathLike | dict[str, Any] | None) -> dict[str, Any] | None:
    if config is None:
        return None
    import hjson  # DeepSpeed's own parser, which allows comments and trailing commas

    try:
        if isinstance(config, dict):
            return dict(json.loads(json.dumps(config, default=str)))
        text = source.read_text(os.fspath(config), _LARGEST_CONFIG)
        parsed = hjson.loads(text, object_pairs_hook=dict)
    except UnickptError as error:
        raise UsageError(f"--ds-config: {error.problems[0].partition('. ')[0]}.") from error
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(f"{config}: is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict) or not text.strip():
        raise UsageError(f"{config}: is no DeepSpeed configuration, which is one JSON object.")
    return parsed
