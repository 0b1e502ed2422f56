"""The flags with which `convert` and `reshape` write under another implementation's names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

from unickpt.core.account import check_transform
from unickpt.core.edits import apply_transforms
from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.errors import UsageError, listed
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.frameworks.huggingface.config import is_vocabulary
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.models.canonical import HF, MEGATRON_DEEPSPEED, SCHEMES, TITAN, Target, Translated
from unickpt.models.core_layers import Layers
from unickpt.models.megatron import repad_vocabulary
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import CORE, Naming, detect_naming
from unickpt.storage.source import PathLike

if TYPE_CHECKING:
    from unickpt.export.base_model import Base
    from unickpt.models.family import Family


@dataclass(frozen=True)
class Names:
    """What the user gave. The translations take long to import, so that waits until one is asked for."""

    to: str  # the output's format
    scheme: str | None = None
    qkv: QkvOrder | None = None
    base: PathLike | None = None
    family: PathLike | None = None
    padded_vocab_size: int | None = None
    global_batch_size: int | None = None
    layers: Layers | None = None

    def __post_init__(self) -> None:
        if self.scheme not in (None, *SCHEMES):
            raise UsageError(f"--names must be one of {listed(SCHEMES)}, not {self.scheme!r}.")
        if self.layers not in (None, *get_args(Layers)):
            raise UsageError(f"--layers must be one of {listed(get_args(Layers))}, not {self.layers!r}.")
        if self.layers and self._target != CORE:
            raise UsageError(f"--layers applies only with --to {CORE}.")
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
        if self.global_batch_size is not None and self._target in (HF, *TITAN):
            raise UsageError(f"--global-batch-size applies only with --to {CORE}, or with Megatron's --names.")
        counts = {"padded-vocab-size": self.padded_vocab_size, "global-batch-size": self.global_batch_size}
        for flag, count in counts.items():
            if count is not None and not (type(count) is int and 1 <= count <= 2**31):
                raise UsageError(f"--{flag} must be a whole number from 1 up, not {count!r}.")

    @property
    def are_given(self) -> bool:
        return self.scheme is not None or self.to in ("hf", "peft", CORE)

    @property
    def _target(self) -> str:
        return self.scheme or (CORE if self.to == CORE else HF)

    def apply(self, index: Index, strict: bool, tp: int | None = None) -> Index:
        """The index under the wanted names. Raises if that loses an item, or if a flag has had no effect."""
        if not self.are_given:
            return index
        model_type = None
        naming = detect_naming(index.tensors) if self._target == CORE else None
        is_core = naming.scheme == CORE if naming else self._target == CORE and CoreInfo in index.details
        if is_core and self.layers and not naming:
            raise UsageError(f"{index.path}: is not a GPT, so --layers does not apply.")
        if is_core and self.layers in (None, naming and naming.layers):
            result = repad_vocabulary(index, self.padded_vocab_size)
        else:
            from unickpt.export.base_model import Base
            from unickpt.models.family_loading import load_families

            base, families = None if self.base is None else Base.at(self.base, strict), load_families(self.family)
            padded = repad_vocabulary(index, self.padded_vocab_size) if is_core else index
            result = self._translate(padded, base, families, strict, tp)
            model_type = families[0].model_type
        check_transform(index, result)
        self._check_effects(result, model_type, is_core)
        return result

    def _translate(
        self, index: Index, base: "Base | None", families: Sequence["Family"], strict: bool, tp: int | None
    ) -> Index:
        from unickpt.export import hf, peft
        from unickpt.export.base_model import with_files
        from unickpt.models import translate
        from unickpt.models.quantised import decode
        from unickpt.models.torchtitan.job import TitanJob

        if self.to == "peft":
            return peft.as_peft(index, base, families, strict)
        index = decode(index)
        if self.to == "hf":
            return hf.as_hf(index, base, families, self.padded_vocab_size, strict)
        target = Target(
            Naming(self._target, layers=self.layers),
            self.qkv,
            self.padded_vocab_size,
            tp or 1,
            config=base.config if base else None,
            strict=strict,
            batch_size=self.global_batch_size,
        )
        if self._target in TITAN:
            job = TitanJob(_choose_release(self._target))
            index = with_files(index, [base.config.origin] if base else [])
            return translate.translate_for_titan(index, job, replace(target, naming=Naming(HF), rows=None), families)
        if self._target == HF and not translate.needs_translation(index, target):
            folder = hf.as_hf(index, base, families, None, strict).detail(HubFolder)  # it proves the names
            assert folder
            config = folder.config
            index = index.with_detail(
                Translated("", "", index.saved_layout, [], family=config.get("model_type", "diffusers"))
            )
            return apply_transforms(index, [lambda index: hf.as_in_memory(index, config, families)])
        index = translate.translate_index(with_files(index, [base.config.origin] if base else []), target, families)
        translation = index.detail(Translated)
        if translation and translation.config:
            return hf.as_in_memory(index, translation.config, families, is_translated=True)
        return index

    def _check_effects(self, index: Index, model_type: str | None, stays_in_core: bool) -> None:
        """`model_type` is that of the family that goes first. In Megatron-Core its modules alone may count."""
        translation, folder = index.detail(Translated), index.detail(HubFolder)
        used = folder.config.get("model_type") if folder else translation and translation.family
        rows = {tensor.weight.shape[0] for name, tensor in index.tensors.items() if _has_vocabulary(name, tensor)}
        if self.base and not (folder or used):
            flag, cause = "--base", "neither side is a transformers model"
        elif self.family and not stays_in_core and (not used or used != model_type):
            flag, cause = "--family", f"the result is made without the table of {model_type or 'any family'}"
        elif self.global_batch_size and not (translation and translation.changes_trainer):
            flag, cause = "--global-batch-size", "the run stays with its trainer"
        elif self.padded_vocab_size and self.to != "deepspeed" and rows != {self.padded_vocab_size}:
            flag, cause = "--padded-vocab-size", "only `reshape` and the way into or out of Megatron change the rows"
        else:
            return
        raise UsageError(f"{index.path}: {flag} would have no effect, since {cause}. Leave it out.")


def _choose_release(scheme: str) -> str:
    """Without a number, that of the installed torchtitan, or else the newest."""
    from importlib.metadata import distributions

    installed = [f"torchtitan-{each.version[:3]}" for each in distributions(name="torchtitan")]
    return next(name for name in (scheme, *installed, TITAN[-1]) if name in TITAN[1:]).partition("-")[2]


def _has_vocabulary(name: str, tensor: Tensor) -> bool:
    return bool(tensor.shape) and bool(is_vocabulary(name) or tensor.placement.vocab_size)
