"""For each format: its input, its mutation, and what a user might then do."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import unickpt
from tests.support.files import plain, save
from tools.fuzz import changes, samples
from tools.fuzz.changes import extra_state
from tools.fuzz.samples import OTHER
from unickpt.api.describe import describe
from unickpt.checkpoint.find import locate
from unickpt.cli import reports
from unickpt.containers import torch_load
from unickpt.core.objects import fingerprint
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.transformer_engine.growth import compact_state, empty_state
from unickpt.frameworks.transformer_engine.merging import join_states
from unickpt.sharding.rules import load_rules

_RULE_WORDS = """[[rule]] [rule] match placement dim blocks vocab_size = ' " [ ] { } , \\ ( ) * + ? {9999} (?R) (?i)
    (?V1) (?a) (?L) (?u) {e} \\p{ \\N{ [[: -1 0 99999999999999 1e9 true nan 1979-05-27 'split' \ufeff \0""".split()


def _file_steps(path: Path) -> list[Callable[[], object]]:
    def root() -> Any:
        return torch_load.load(str(path)).root

    return [lambda: fingerprint(root()), lambda: plain(root()), lambda: save(root(), path.with_suffix(".copy"))]


def _rules_steps(path: Path) -> list[Callable[[], object]]:
    return [lambda: load_rules(path).unmatched(["2.attention.dense.weight", "tied_modules.vocabulary.weight"], {})]


def checkpoint_steps(path: Path) -> list[Callable[[], object]]:
    def inspect() -> object:
        found = describe(locate(path).read(ReadOptions(peek=False)), True)
        return json.dumps(found), list(reports.format_description(found))

    def export() -> object:
        """One format for each case, by the number of its folder."""
        to = ("dcp", "torch", "safetensors")[sum(path.parent.name.encode()) % 3]
        more: dict[str, Any] = {"with_optimizer": to == "torch" and path.is_dir(), "extra_state": "compact"}
        return unickpt.convert(path, path.parent / "export", to=to, **more, **options)

    output = path.parent / "output"
    options: dict[str, Any] = {"strict": False, "workers": 1}
    return [
        lambda: list(reports.format_result(unickpt.convert(path, output, to="universal", **options))),
        lambda: list(reports.format_verification(unickpt.verify(path, **options))),
        lambda: list(reports.format_comparison(unickpt.diff(path, output if output.exists() else OTHER, **options))),
        inspect,
        export,
    ]


def _fp8_steps(path: Path) -> list[Callable[[], object]]:
    def both() -> list[Any]:
        return [root[key] for root, key in map(extra_state, (path, path.with_suffix(".intact")))]

    def inspect() -> object:
        return list(reports.format_description(describe(locate(path).read(ReadOptions()), True)))

    return [
        inspect,
        lambda: join_states(both(), str(path)),
        lambda: join_states(both()[::-1], str(path)),
        lambda: [change(both()[0], str(path)) for change in (compact_state, empty_state)],
    ]


class Target(NamedTuple):
    sample: Callable[[Random, Path], Path]  # puts an intact input in the folder
    mutate: Callable[[Random, Path], None]
    steps: Callable[[Path], list[Callable[[], object]]]  # what a user might do with it


TARGETS = {
    "zip": Target(samples.any_torch_file, changes.change_bytes, _file_steps),
    "legacy": Target(samples.any_legacy_file, changes.change_bytes, _file_steps),
    "pickle": Target(samples.any_torch_file, changes.change_pickle, _file_steps),
    "rules": Target(
        samples.any_rules_file, partial(changes.change_bytes, words=[w.encode() for w in _RULE_WORDS]), _rules_steps
    ),
    "manifest": Target(samples.any_universal_folder, changes.change_manifest, checkpoint_steps),
    "deepspeed": Target(samples.any_deepspeed_folder, changes.change_folder, checkpoint_steps),
    "dcp": Target(samples.any_dcp_folder, changes.change_dcp, checkpoint_steps),
    "safetensors": Target(samples.any_safetensors_folder, changes.change_safetensors, checkpoint_steps),
    "ranks": Target(samples.any_rank_files, changes.change_rank_files, checkpoint_steps),
    "fp8": Target(samples.any_fp8_file, changes.change_fp8_state, _fp8_steps),
}
