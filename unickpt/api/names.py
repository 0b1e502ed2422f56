"""The flags with which `convert` and `reshape` write under another implementation's names."""

from dataclasses import dataclass
from typing import get_args

from unickpt.core.index import Index
from unickpt.core.issues import Issue
from unickpt.errors import UsageError, listed
from unickpt.formats.notices import Notices
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.megatron.schemes import CORE, Naming, naming_of
from unickpt.storage.source import PathLike
from unickpt.transforms.attention import QkvOrder
from unickpt.translation.common import HF, MEGATRON_DEEPSPEED, SCHEMES, Target
from unickpt.translation.megatron import repadded


@dataclass(frozen=True)
class Names:
    """What the user gave. The translations take long to import, so that waits until one is asked for."""

    to: str  # the output's format
    scheme: str | None
    qkv: QkvOrder | None
    base: PathLike | None
    family: PathLike | None
    padded_vocab_size: int | None

    def __post_init__(self) -> None:
        if self.scheme not in (None, *SCHEMES):
            raise UsageError(f"--names must be one of {listed(SCHEMES)}, not {self.scheme!r}.")
        if self.qkv not in (None, *get_args(QkvOrder)):
            raise UsageError(f"--qkv must be interleaved or blocks, not {self.qkv!r}.")
        if self.to in ("hf", "peft") and self.scheme not in (None, HF):
            raise UsageError(f"--to {self.to} has the names of transformers, so it contradicts --names {self.scheme}.")
        if self.to == CORE and self.scheme not in (None, CORE):
            raise UsageError(f"--to {CORE} has names of its own, so it contradicts --names {self.scheme}.")
        if self.qkv and self.scheme not in MEGATRON_DEEPSPEED and (self._target, self.qkv) != (CORE, "interleaved"):
            raise UsageError(f"--qkv applies only with --names {' or '.join(MEGATRON_DEEPSPEED)}.")
        if not self.are_given and (self.base or self.family):
            flag = "--base" if self.base else "--family"
            raise UsageError(f"{flag} applies only with --names, or with --to hf, peft or {CORE}.")
        if (rows := self.padded_vocab_size) is not None and not (type(rows) is int and 1 <= rows <= 2**31):
            raise UsageError(f"--padded-vocab-size must be a whole number from 1 up, not {rows!r}.")

    @property
    def are_given(self) -> bool:
        return self.scheme is not None or self.to in ("hf", "peft", CORE)

    @property
    def _target(self) -> str:
        return self.scheme or (CORE if self.to == CORE else HF)

    def apply(self, index: Index, strict: bool, tp: int | None = None) -> Index:
        if not self.are_given:
            return index
        if self._target == CORE and (CoreInfo in index.details or naming_of(index.tensors) == Naming(CORE)):
            return repadded(index, self.padded_vocab_size)
        from unickpt.translation import adapter, export, huggingface, translate
        from unickpt.translation.base import Base, with_files
        from unickpt.translation.family_files import load_families

        base, families = None if self.base is None else Base.at(self.base, strict), load_families(self.family)
        if self.to == "peft":
            return adapter.as_peft(index, base)
        if self.to == "hf":
            return export.as_hf(index, base, families, self.padded_vocab_size)
        target = Target(Naming(self._target), self.qkv, self.padded_vocab_size, tp or 1, base.config if base else None)
        if self._target == HF and not translate.needs_translation(index, target):
            warning = f"{index.path}: its names are not Megatron's, so --names hf takes them for transformers' own."
            Notices(strict).warn([warning])
            index = index.with_issues(Issue.each("warning", [warning]))
        index = translate.translated(with_files(index, [base.config.origin] if base else []), target, families)
        return huggingface.with_names_in_memory(index)
