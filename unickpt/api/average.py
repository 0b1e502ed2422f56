"""`unickpt.average`."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from unickpt.api.convert import make_write_options
from unickpt.api.names import Names
from unickpt.api.writing import Planned, Result, Writing, omit_training_state
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.checkpoint.saves import list_saves
from unickpt.core.edits import without_wrappers
from unickpt.core.index import Index
from unickpt.errors import CheckpointNotFoundError, UsageError, counted, listed
from unickpt.export.base_model import with_files
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.formats.writers import WRITERS
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models.averaging import average_indexes, read_config_values
from unickpt.models.compare import bring_to_one_scheme
from unickpt.models.family_loading import load_families
from unickpt.models.quantised import decode
from unickpt.storage.source import PathLike, absolute

FORMATS = ("safetensors", "hf", "torch")


def average(
    sources: PathLike | Iterable[PathLike],
    dst: PathLike,
    *,
    to: str = "safetensors",
    weights: Sequence[float] | None = None,
    last: int | None = None,
    base: PathLike | None = None,
    family: PathLike | None = None,
    rules: PathLike | None = None,
    dtype: str | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    strict: bool = True,
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
) -> Result:
    """Write the average of several checkpoints' weights, from their fp32 masters, rounded once.

        unickpt.average(["run/step-1000", "run/step-2000"], "soup", to="hf")

    Args:
        sources: Checkpoints of one model, in any formats and layouts. With `last`, one run's folder. Any may be a URL.
        dst: The output.
        to: "safetensors", "hf" or "torch". With "hf" a LoRA run is merged before it is averaged.
        weights: One for each source; with `last`, the oldest first. They need not add up to 1.
        last: Take the run's newest N finished saves.
        base: A Hugging Face folder with what the sources lack: config.json, the tokenizer or frozen weights.
        family: A TOML file that describes a model of none of the built-in families.
        rules: A TOML file that says how TP shards the tensors, where a checkpoint does not.
        dtype: "fp32", which is the default, "bf16" or "fp16".
        max_shard_size: Of each safetensors file, in bytes or as "5GB".
        force: Replace an earlier output, if it holds only files that unickpt wrote.
        strict: False only warns where files do not seem to belong together.
        workers: The number of threads.
        progress: Show a progress bar.
        dry_run: Plan and check, and write nothing.

    Returns:
        A `Result`, as of `convert`. Its `source` is the newest, which supplies integer buffers and the tokenizer.

    Raises:
        ModelMismatchError: The sources are of different models.
        UnsupportedCheckpointError: They hold LoRA's factors, or codes that cannot be decoded.
        UnickptError: Any other that `convert` raises.
    """
    given = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    shares = _check_counts(len(given), last, weights)
    if to not in FORMATS:
        raise UsageError(f"An average has only weights, so it cannot be {to!r}. Choose one of: {', '.join(FORMATS)}.")
    options = make_write_options(to, {"dtype": dtype or "fp32", "max_shard_size": max_shard_size})
    naming, writer, notes = Names(to, base=base, family=family if to == "hf" else None), WRITERS[to], list[str]()

    def open_sources(first: str) -> Index:
        reading = replace(make_read_options(rules), weights_only=True)
        located = [locate(path) for path in (_list_last(first, last) if last else map(absolute, given))]
        if len({each.path for each in located}) < len(located):
            raise UsageError(f"{listed([each.path for each in located])}: one is given twice. Use --weights for that.")
        opened = [open_index(each, reading, strict, workers).with_origin(given_path=each.path) for each in located]
        steps = [index.progress.recorded_step or 0 for index in opened]
        order = sorted(range(len(opened)), key=steps.__getitem__)
        notes[:] = [
            f"It is the average of {', '.join(f'{opened[at].path} x {shares[at] / sum(shares):.3g}' for at in order)}."
        ]
        indexes = [naming.apply(opened[at], strict) if naming.are_given else decode(opened[at]) for at in order]
        configs = [
            folder.config if (folder := each.detail(HubFolder)) else read_config_values(each) for each in indexes
        ]
        result = average_indexes(_name_alike(indexes, family), [shares[at] for at in order], configs)
        for index in indexes:
            result = with_files(result, (), index)
        return result

    def plan(index: Index) -> Planned:
        path = options.destination(absolute(dst), index)
        planned = writer.plan(index, options, path)
        omissions = omit_training_state("no place", "an average holds only the weights")
        return Planned(path, replace(planned, notes=[*notes, *planned.notes]), writer.is_output, omissions=omissions)

    writing = Writing(
        force=force,
        strict=strict,
        dry_run=dry_run,
        workers=workers,
        progress="Averaging" if progress else None,
        distributed=False,
        source=given[0],
        also=(),
        beside=[dst, base, *given[1:]],
    )
    return writing.run(to, open_sources, plan, ("average", to, options, naming, shares, [*map(str, given)]))


def _check_counts(count: int, last: int | None, weights: Sequence[float] | None) -> list[float]:
    if last is not None and (count != 1 or type(last) is not int or last < 1):
        raise UsageError("--last takes a number from 1 up, and one source: the run's folder.")
    if last is None and count < 2:
        raise UsageError("An average takes at least two checkpoints, or a run's folder and --last N.")
    count = last or count
    shares = [1.0] * count if weights is None else list(weights)
    if len(shares) != count or not all(isinstance(each, (int, float)) and 0 < each < math.inf for each in shares):
        raise UsageError(f"--weights takes a number above 0 for each of the {count} checkpoints, not {weights}.")
    return shares


def _list_last(folder: str, count: int) -> list[str]:
    """The oldest comes first."""
    run = list_saves(folder)
    whole = list(islice((save for save in run.saves if not run.explain_unfinished(save)), count))
    if len(whole) < count:
        raise CheckpointNotFoundError(
            f"{folder}: holds {counted(len(whole), 'finished save')} of one run, and --last asks for {count}. "
            "`unickpt inspect --all` lists them."
        )
    return whole[::-1]


def _name_alike(indexes: list[Index], family: PathLike | None) -> list[Index]:
    """Under one scheme of names, where they differ. Bringing two together may change either."""
    indexes, families = list(map(without_wrappers, indexes)), load_families(family)
    for _ in range(2):
        for at in range(len(indexes) - 1):
            if indexes[at].tensors.keys() != indexes[-1].tensors.keys() or get_megatron(indexes[at]):
                indexes[at], indexes[-1] = bring_to_one_scheme(indexes[at], indexes[-1], families)
    return indexes
