"""What `--to hf` writes: a model under the names of `save_pretrained`, with its configuration and its tokenizer."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from unickpt.core.edits import rename_tensors, with_only, without, without_wrappers
from unickpt.core.index import Index
from unickpt.core.names import is_parameter_name
from unickpt.core.placement import VALUE
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, counted, interpreting, listed
from unickpt.export import lora
from unickpt.export.adapted_class import find_adapted_class
from unickpt.export.base_model import Base, with_files
from unickpt.export.class_check import check_class
from unickpt.export.diffusers import as_diffusers, is_of_diffusers
from unickpt.export.lora import has_adapter, has_frozen_layers, read_lora_run, require_lora
from unickpt.export.merge import merge_lora
from unickpt.export.naming import FamilyNames, find_names
from unickpt.formats.pytorch.names import has_model_file
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.formats.pytorch.write.safetensors import without_quantiser
from unickpt.frameworks.huggingface.config import (
    EMBEDDING,
    Config,
    get_architecture,
    is_vocabulary,
)
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE
from unickpt.models import hub_files, huggingface, mtp, tables
from unickpt.models.autoep import from_autoep
from unickpt.models.canonical import HF, StatedConfig, Target, Translated
from unickpt.models.class_names import ClassNames, is_saved_pretrained, list_tensors
from unickpt.models.family import Family
from unickpt.models.hub_config import correct_config, fit_sizes
from unickpt.models.quantised import decode
from unickpt.models.schemes import Naming
from unickpt.models.torchtitan.hub import ROTATES_PAIRS
from unickpt.models.translate import (
    detect_other_trainer,
    detect_saved_naming,
    find_saved_config,
    require_known_names,
    translate_index,
)
from unickpt.storage import source

TOKENIZER, _TOKEN_ID = "tokenizer.json", re.compile(rb'"id":\s*([0-9]{1,9})')


def as_hf(index: Index, base: Base | None, families: Sequence[Family], rows: int | None, strict: bool) -> Index:
    own = Base(index.path, strict) if source.is_folder(index.path) else None
    if model := next(filter(is_of_diffusers, (base, own)), None):
        return as_diffusers(index, model)
    companions, report = _companions(index, base), Report(strict)
    require_known_names(index)
    if not (modules := _list_further_modules(index)):
        companions |= hub_files.find_sentence_modules(index.path)
    else:
        problem = f"{index.path}: also has the trained modules {listed(modules)}, for which its class has no place."
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "the backbone alone will do")
    with interpreting(index.path, "a transformers model"):
        if detect_other_trainer(index) and not _has_own_code(index, base):
            stated = base.config if base and base.has_config else None
            index = translate_index(index, Target(Naming(HF), config=stated, strict=strict), families)
        if detect_saved_naming(index).scheme == HF:
            index, config = (export := _Export(index, base, families, report)).run()
            is_as_saved = export.is_as_saved
        else:
            target = Target(Naming(HF), rows=rows, config=base.config if base else None, strict=strict, is_folder=True)
            index = translate_index(index, target, families)
            translation = index.detail(Translated)
            assert translation and translation.config
            index, config = _with_mtp_of_base(index, translation.config, base, families, report)
            config = without_quantiser(_without_absent_code(config, companions, report), index.tensors.values(), report)
            is_as_saved = False
    if not any(map(hub_files.is_of_a_tokenizer, companions)):
        report.note("There is no tokenizer beside the source, nor in a --base. Add the model's.")
    index = with_files(index, companions.values()).with_omissions(report.omissions)
    return index.with_detail(HubFolder(config, companions, report.notes, is_as_saved))


def _has_own_code(index: Index, base: Base | None) -> bool:
    """A publisher's class may have the names that Meta's Llama has."""
    config = find_saved_config(index, base.config if base and base.has_config else None)
    return bool(config and "auto_map" in config.values and config.values["model_type"] not in ROTATES_PAIRS)


def _without_absent_code(config: Config, companions: Collection[str], report: Report) -> Config:
    if "auto_map" not in config or any(name.endswith(".py") for name in companions):
        return config
    report.note("config.json no longer names the publisher's code, which is not in the source. --base supplies that.")
    return {key: value for key, value in config.items() if key != "auto_map"}


def _with_mtp_of_base(
    index: Index, config: Config, base: Base | None, families: Sequence[Family], report: Report
) -> tuple[Index, Config]:
    """A run without MTP layers gets those that its base was published with."""
    family = huggingface.find_family(families, config)
    count = family.mtp.get("count") if family else None
    if not (family and count and base) or config[count] or not (weights := base.weights()):
        return index, config
    weights, depth = decode(weights), family.settings_in(config)["num_layers"]
    if not (names := mtp.select_in_files(weights, family, depth)):
        return index, config
    report.note(f"The MTP layers of {base.folder} are carried. They were not trained, since the run has none.")
    layers = {count: mtp.from_files(weights, family, depth, Report(strict=False))[1]}
    tensors = state_dicts.list_weights(index) | {name: _frozen(weights.tensors[name]) for name in names}
    return with_files(with_only(index, tensors), (), weights), config | layers


def _list_further_modules(index: Index) -> list[str]:
    """sentence-transformers saves the layers after its backbone in folders of their own."""
    if not source.exists(os.path.join(index.path, "modules.json")):
        return []
    folders = {name: os.path.join(index.path, name) for name in source.list_folder(index.path).folders}
    return [name for name, path in folders.items() if name[0].isdigit() and has_model_file(source.list_folder(path))]


def _count_tokens(paths: dict[str, str]) -> int:
    """Up to the last added one; 0 if nothing tells."""
    if TOKENIZER not in paths:
        return 0
    with source.open_binary(paths[TOKENIZER]) as file:  # the added tokens come first, before megabytes of vocabulary
        head = file.read(1 << 20).partition(b'"normalizer"')[0]
    return max(map(int, _TOKEN_ID.findall(head)), default=-1) + 1


def _companions(index: Index, base: Base | None) -> dict[str, str]:
    """The run's own win over the base's, and those over any found near it.

    A tokenizer comes whole from one side, since the files of two do not go together.
    """
    found, given = hub_files.find(index), base.companions if base else {}
    first, second = (found.paths, given) if found.are_own else (given, found.paths)
    if any(map(hub_files.is_of_a_tokenizer, first)):
        second = {name: path for name, path in second.items() if not hub_files.is_of_a_tokenizer(name)}
    return second | first


def as_in_memory(index: Index, config: Config, families: Sequence[Family], is_translated: bool = False) -> Index:
    """Under the names that a transformers 5 job has, with its optimizer and the further names of tied tensors."""
    index, report = from_autoep(index), Report()
    family = huggingface.find_family(families, config) if is_translated else None
    names = FamilyNames(family) if family else find_names(config, families, index)
    return names.with_ties(names.to_memory(index, report)).with_omissions(report.omissions)


class _Export:
    """The steps for a source that is a transformers model already. Until the last, it has the names in memory."""

    is_as_saved = False

    def __init__(self, index: Index, base: Base | None, families: Sequence[Family], report: Report) -> None:
        self._base, self._report, self._families = base, report, families
        self._index, self._value_head = _split_value_head(from_autoep(without_wrappers(index)))
        require_lora(self._index)
        given = base.config if base and (base.has_config or not find_saved_config(index)) else None
        if not (stated := find_saved_config(index, given)):
            lacking = "the frozen weights and config.json" if has_adapter(index) else "a config.json"
            raise UsageError(
                f"{index.path}: lacks {lacking} that from_pretrained needs. Give --base, the folder of the model that "
                "the run began with. If the run changed the configuration, that folder has to have the run's."
            )
        self._stated: StatedConfig = stated
        # A Trainer saves no configuration with a sharded FSDP model, or with an adapter.
        self._may_resize = stated is not given or has_adapter(index) or source.exists(f"{index.path}/{TRAINER_STATE}")
        self._config: Config = dict(stated.values)
        self._names = find_names(self._config, families, self._index)
        if given and given.values["model_type"] != stated.values["model_type"]:
            raise self._mismatch(given.origin, [f"its model_type is {given.values['model_type']!r}"])
        self._is_bases_class = not given or get_architecture(given.values) == get_architecture(self._config)

    @cached_property
    def _base_weights(self) -> Index | None:
        if not self._base or not (weights := self._base.weights()):
            return None
        self._index = with_files(self._index, (), weights)
        return decode(weights)

    def run(self) -> tuple[Index, Config]:
        if has_adapter(self._index):
            index = self._merged()
        elif self._index.model.frozen_excluded or any(map(is_parameter_name, self._index.model.absent)):
            index = self._completed()
        else:
            index = self._names.to_memory(self._index, self._report)
        config = self._correct_config(index)
        if not isinstance(self._names, ClassNames):
            has_experts = any(".experts." in name for name in index.tensors)  # only they have several layouts
            index = self._names.to_files(index, self._base_weights if has_experts else None, self._report)
        elif "quantization_config" not in config:
            index = self._in_layout(index, config, self._names.model.name)
        cause, family = getattr(self._names, "cause", ""), huggingface.find_family(self._families, config)
        built = index
        if family and family.mtp and (depth := family.stated_in(config).get("num_layers")):
            built = without(index, mtp.select_in_files(index, family, depth))
            family = None if isinstance(self._names, ClassNames) else family  # the layout is transformers' then
        config["architectures"] = [check_class(built, self._stated._replace(values=config), family, self._base, cause)]
        if self._value_head:
            self._report.note(f"{listed(list(self._value_head))} are written too, where TRL's wrapper looks for them.")
            index = with_only(index, state_dicts.list_weights(index) | self._value_head)
        return with_files(index, (), self._index), config

    def _correct_config(self, index: Index) -> Config:
        tensors, names = state_dicts.list_weights(index), self._names
        config = without_quantiser(self._config, index.tensors.values(), self._report)
        if isinstance(names, ClassNames):
            config = config | {"architectures": [get_architecture(config) or names.model.name]}
            config = fit_sizes(config, names.list_other_sizes(index), self._may_resize, self._report)
        else:
            self._check_vocabulary(tensors)
        return dict(correct_config(config, tensors, self._report, resizes=not isinstance(names, ClassNames)))

    def _in_layout(self, index: Index, config: Config, architecture: str) -> Index:
        """That of the base's files, or else of the source's, with the tensors in them that the class does not use."""
        names, layout = ClassNames.of(config, architecture), self._base_weights
        if not layout or any(map(state_dicts.is_quantised, layout.tensors.values())):
            layout = self._index if is_saved_pretrained(self._index) else None
        index, self.is_as_saved = names.to_files(index, layout, self._report), True
        if not layout or not self._is_bases_class:
            return index
        if self._base and self._base.has_config and layout is self._base_weights:  # the run may have dropped layers
            names = ClassNames.of(self._base.config.values, architecture)
        own, used = state_dicts.list_weights(index), names.trace_load(layout).used
        unused = {
            name: _frozen(each) for name, each in list_tensors(layout).items() if name not in used and name not in own
        }
        if unused:
            self._report.note(
                f"{counted(len(unused), 'tensor')} of {layout.path} ({listed(list(unused), 3)}) are carried. "
                f"They were not trained, since {architecture} does not use them."
            )
            self._report.omissions[:] = [
                each for each in self._report.omissions if not {*(each.names or [""])} <= unused.keys()
            ]
        return with_only(index, own | unused) if unused else index

    def _read_base(self) -> dict[str, Tensor]:
        """Its tensors, under the names in memory of the run's class."""
        if not self._base or not (base := self._base_weights):
            return {}
        if "quantization_config" in self._base.config.values and any(
            map(state_dicts.is_quantised, base.tensors.values())
        ):
            raise UnsupportedCheckpointError(f"{base.path}: is quantised. Give --base the model's full weights.")
        base = self._names.with_ties(self._names.to_memory(base, Report()))
        base = base.with_model(tensors={name: _frozen(tensor) for name, tensor in base.tensors.items()})
        known = self._names.model.shapes if isinstance(self._names, ClassNames) else base.model.names
        return {name: tensor for name, tensor in state_dicts.list_weights(base).items() if name in known}

    def _on_base(self, run: Index, copies: Collection[str] = ()) -> dict[str, Tensor]:
        """The run's tensors, and the base's for the rest. The run's have to be the base's kind."""
        theirs = self._read_base()
        run = decode(run, lambda name: theirs[name].weight if name in theirs else None)
        self._report.omissions += run.omissions[len(self._index.omissions) :]
        own = state_dicts.list_weights(self._names.to_memory(run, self._report))
        if not self._base or not theirs:
            return own
        shared = {id(own[name]) for name in own if name in theirs}  # files have a tied tensor under one name
        own = {name: tensor for name, tensor in own.items() if name in theirs or id(tensor) not in shared}
        # A class that is known is held against the result, and may have a new head or more tokens.
        known = self._names.model.shapes if isinstance(self._names, ClassNames) else theirs
        problems = [f"it has no {name}" for name in own if name not in known and own[name].role != "buffer"]
        problems += [
            f"it has {name} as {list(theirs[name].shape)}, and the run as {list(tensor.shape)}"
            for name, tensor in own.items()
            if known is theirs and name in theirs
            if tensor.shape[is_vocabulary(name) :] != theirs[name].shape[is_vocabulary(name) :]
        ]
        if problems:
            raise self._mismatch(self._base.folder, problems)
        if not any(map(EMBEDDING.fullmatch, own)):
            self._check_added_tokens(self._base)
        # Training a tied tensor changes it under all its names, unless PEFT has trained a copy.
        trained = {id(theirs[name]): own[name] for name in own if name in theirs and name not in copies}
        return {name: trained.get(id(tensor), tensor) for name, tensor in theirs.items()} | own

    def _check_added_tokens(self, base: Base) -> None:
        """Under ZeRO-3, nothing saves an embedding that was resized and then frozen."""
        tokens, rows = _count_tokens(hub_files.find(self._index).paths), self._config.get("vocab_size")
        if type(rows) is int and tokens > max(rows, _count_tokens(base.companions)):
            problem = (
                f"{self._index.path}: its tokenizer has {tokens} tokens, but it did not save its embedding, and the "
                f"base's has {rows} rows."
            )
            self._report.refuse_if_strict(ModelMismatchError, problem, "the run did not resize it")

    def _completed(self) -> Index:
        tensors = self._on_base(self._index)
        absent = self._names.to_memory(self._index, Report()).model.absent
        if lacking := [name for name in absent if is_parameter_name(name) and name not in tensors]:
            raise UsageError(
                f"{self._index.path}: was saved without its frozen parameters ({listed(lacking, 3)}). Give --base, the "
                f"folder of the model that the run began with.{self._explain_names()}"
            )
        return with_only(self._index, tensors)

    def _merged(self) -> Index:
        base = self._base_weights
        adapter = read_lora_run(self._index, self._base, self._report)
        self._index = adapter.index
        if adapter.others:
            problem = (
                f"{adapter.index.path}: also has the frozen adapter {listed(adapter.others)}, which is not merged."
            )
            self._report.refuse_if_strict(UnsupportedCheckpointError, problem, "it was not active in the run")
        plain = lora.list_plain_tensors(adapter)
        self._names, self._config, is_new = find_adapted_class(adapter, plain, self._names, self._config, base)
        self._is_bases_class &= not is_new
        tensors = self._on_base(with_only(self._index, plain), adapter.copies)
        if not self._base and not any(map(EMBEDDING.fullmatch, tensors)) and not has_frozen_layers(adapter):
            raise UsageError(
                f"{self._index.path}: lacks the frozen weights. Give --base, the model that the run began with."
            )
        try:
            return with_only(self._index, tensors | merge_lora(adapter, tensors, self._is_transposed))
        except UsageError as error:
            raise UsageError(f"{error.problems[0]}{self._explain_names()}") from None

    def _is_transposed(self, name: str) -> bool | None:
        family = huggingface.find_family(self._families, self._config)
        rows = [entry.row for entry in family.tensors if not entry.is_join] if family else ()
        return next((row.transposed for row in rows if tables.find_first_match(row.parts, name)), None)

    def _check_vocabulary(self, tensors: dict[str, Tensor]) -> None:
        """A run can add tokens, which its own configuration, or a LoRA run's base, does not know of."""
        rows = {tensor.shape[0] for name, tensor in tensors.items() if is_vocabulary(name) and tensor.shape}
        stated = self._config.get("vocab_size")
        is_fixed = stated is not None and not self._may_resize and not self._config.get("is_encoder_decoder")
        if is_fixed and rows and stated not in rows:
            raise self._mismatch(self._stated.origin, [f"vocab_size is {stated}, not {listed(sorted(rows))}"])

    def _explain_names(self) -> str:
        cause = getattr(self._names, "cause", "")
        return cause and f" Its files may have other names than the model, which nothing tells, since {cause}."

    def _mismatch(self, origin: str, problems: list[str]) -> ModelMismatchError:
        return ModelMismatchError(
            f"{origin}: is not of the model in {self._index.path}: {listed(problems, 3)}. Give --base the folder of "
            f"the model that the run began with.{self._explain_names()}"
        )


def _split_value_head(index: Index) -> tuple[Index, dict[str, Tensor]]:
    """The model inside TRL's wrapper, and the head beside it."""
    head = {name: tensor for name, tensor in index.tensors.items() if name.startswith("v_head.summary.")}
    if not head:
        return index, head
    return rename_tensors(without(index, head), lambda name: name.removeprefix("pretrained_model.")), head


def _frozen(tensor: Tensor) -> Tensor:
    return replace(tensor, role="frozen", states={VALUE: tensor.weight}) if tensor.role == "trained" else tensor
