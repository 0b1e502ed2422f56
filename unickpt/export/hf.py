"""What `--to hf` writes: a model under the names of `save_pretrained`, with its configuration and its tokenizer."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from unickpt.core.edits import without_wrappers
from unickpt.core.index import Index
from unickpt.core.names import is_parameter_name
from unickpt.core.placement import VALUE
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, interpreting, listed
from unickpt.export import lora
from unickpt.export.base_model import Base, with_files
from unickpt.export.class_check import check_class
from unickpt.export.lora import has_adapter, read_lora_run, require_lora, with_only
from unickpt.formats.pytorch.names import has_model_file
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.frameworks.huggingface.config import (
    CAUSAL_ENDINGS,
    CONFIG,
    EMBEDDING,
    HEAD,
    Config,
    get_architecture,
    is_vocabulary,
)
from unickpt.models import hub_files, hub_names, huggingface, tables
from unickpt.models.canonical import HF, StatedConfig, Target, Translated, without_constants
from unickpt.models.family import Family
from unickpt.models.hub_config import correct_config
from unickpt.models.schemes import Naming
from unickpt.models.translate import detect_saved_naming, find_saved_config, require_known_names, translate_index
from unickpt.storage import source

TOKENIZER, _TOKEN_ID = "tokenizer.json", re.compile(rb'"id":\s*([0-9]{1,9})')


def as_hf(index: Index, base: Base | None, families: Sequence[Family], rows: int | None, strict: bool) -> Index:
    companions, report = _companions(index, base), Report(strict)
    require_known_names(index)
    if modules := _list_further_modules(index):
        problem = f"{index.path}: also has the trained modules {listed(modules)}, for which its class has no place."
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "the backbone alone will do")
    with interpreting(index.path, "a transformers model"):
        if detect_saved_naming(index).scheme == HF:
            index, config = _Export(index, base, families, report).run()
        else:
            target = Target(Naming(HF), rows=rows, config=base.config if base else None, strict=strict)
            index = translate_index(index, target, families)
            translation = index.detail(Translated)
            assert translation and translation.config
            config = translation.config
    if not any(map(hub_files.is_of_a_tokenizer, companions)):
        report.note("There is no tokenizer beside the source, nor in a --base. Add the model's.")
    index = with_files(index, companions.values()).with_omissions(report.omissions)
    return index.with_detail(HubFolder(config, companions, report.notes))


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


class _Export:
    """The steps for a source that is a transformers model already."""

    def __init__(self, index: Index, base: Base | None, families: Sequence[Family], report: Report) -> None:
        self._index, self._base, self._report = without_wrappers(index), base, report
        require_lora(self._index)
        given = base.config if base and (base.has_config or not find_saved_config(index)) else None
        if not (stated := find_saved_config(index, given)):
            lacking = "the frozen weights and config.json" if has_adapter(index) else "a config.json"
            raise UsageError(
                f"{index.path}: lacks {lacking} that from_pretrained needs. Give --base, the folder of the model that "
                "the run began with. If the run changed the configuration, that folder has to have the run's."
            )
        self._stated: StatedConfig = stated
        self._may_resize = stated is not given or has_adapter(index)
        self._config: Config = dict(stated.values)
        self._family = huggingface.find_family(families, self._config)
        if given and given.values["model_type"] != stated.values["model_type"]:
            raise self._mismatch(given.origin, [f"its model_type is {given.values['model_type']!r}"])

    def run(self) -> tuple[Index, Config]:
        index = self._index
        if has_adapter(index):
            index = self._merged()
        elif index.model.frozen_excluded or any(map(is_parameter_name, index.model.absent)):
            index = self._completed()
        else:
            index = self._as_on_the_hub(index, self._report)
        tensors = state_dicts.list_weights(index)
        self._check_vocabulary(tensors)
        config = correct_config(self._config, tensors, self._report)
        if "quantization_config" in config and not any(map(state_dicts.is_quantised, index.tensors.values())):
            del config["quantization_config"]
            self._report.note(f"{CONFIG} no longer has a quantization_config, since no tensor is quantised.")
        architecture = check_class(index, self._stated._replace(values=config), self._family, self._base)
        return index, config | {"architectures": [architecture]}

    def _as_on_the_hub(self, index: Index, report: Report) -> Index:
        if self._family and self._is_language_model:
            index = without_constants(huggingface.with_prefix(index, self._family), self._family.ignored, report)
        return huggingface.with_hub_names(index, self._config)

    @property
    def _is_language_model(self) -> bool:
        return (get_architecture(self._config) or "CausalLM").endswith(CAUSAL_ENDINGS)

    @property
    def _has_other_head(self) -> bool:
        return not (get_architecture(self._config) or "").endswith(("Classification", "QuestionAnswering"))

    def _on_base(self, run: Index) -> dict[str, Tensor]:
        """The run's tensors, and the base's for the rest. The run's have to be the base's kind."""
        own = state_dicts.list_weights(self._as_on_the_hub(run, self._report))
        if not self._base or not (base := self._base.weights()):
            return own
        self._index = with_files(self._index, (), base)
        if "quantization_config" in self._base.config.values:
            raise UnsupportedCheckpointError(f"{base.path}: is quantised. Give --base the model's full weights.")
        theirs = state_dicts.list_weights(self._with_frozen_head(self._as_on_the_hub(base, Report())))
        own = {hub_names.name_among(theirs, name): tensor for name, tensor in own.items()}
        shared = {id(own[name]) for name in own if name in theirs}  # files have a tied tensor under one name
        own = {name: tensor for name, tensor in own.items() if name in theirs or id(tensor) not in shared}
        problems = [f"it has no {name}" for name in own if name not in theirs and own[name].role != "buffer"]
        problems += [
            f"it has {name} as {list(theirs[name].shape)}, and the run as {list(tensor.shape)}"
            for name, tensor in own.items()
            if name in theirs and tensor.shape[is_vocabulary(name) :] != theirs[name].shape[is_vocabulary(name) :]
        ]
        if problems:
            raise self._mismatch(base.path, problems)
        if not any(map(EMBEDDING.fullmatch, own)):
            self._check_added_tokens(self._base)
        return theirs | own

    def _check_added_tokens(self, base: Base) -> None:
        """Under ZeRO-3, nothing saves an embedding that was resized and then frozen."""
        tokens, rows = _count_tokens(hub_files.find(self._index).paths), self._config.get("vocab_size")
        if type(rows) is int and tokens > max(rows, _count_tokens(base.companions)):
            problem = (
                f"{self._index.path}: its tokenizer has {tokens} tokens, but it did not save its embedding, and the "
                f"base's has {rows} rows."
            )
            self._report.refuse_if_strict(ModelMismatchError, problem, "the run did not resize it")

    def _with_frozen_head(self, base: Index) -> Index:
        """A tied head has no tensor of its own in the files, but an adapter can give it one."""
        tensors = {name: _frozen(tensor) for name, tensor in base.tensors.items()}
        embeddings, aliases = list(filter(EMBEDDING.fullmatch, tensors)), dict(base.model.aliases)
        if len(embeddings) == 1 and self._is_language_model and not any(map(HEAD.fullmatch, base.model.names)):
            aliases[self._family.head if self._family else "lm_head.weight"] = embeddings[0]
        return base.with_model(tensors=tensors, aliases=aliases)

    def _completed(self) -> Index:
        tensors, absent = self._on_base(self._index), self._as_on_the_hub(self._index, Report()).model.absent
        if lacking := [name for name in absent if is_parameter_name(name) and name not in tensors]:
            raise UsageError(
                f"{self._index.path}: was saved without its frozen parameters ({listed(lacking, 3)}). Give --base, the "
                "folder of the model that the run began with."
            )
        return with_only(self._index, self._as_tied_in_the_run(tensors))

    def _as_tied_in_the_run(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Training a tied embedding changes the head too, though the base still has its old one under that name."""
        heads = [name for name in tensors if HEAD.fullmatch(name) and tensors[name].name != name]
        return tensors | {name: tensors.get(tensors[name].name, tensors[name]) for name in heads}

    def _merged(self) -> Index:
        adapter = read_lora_run(self._index, self._base, self._report)
        self._index = adapter.index
        if adapter.others:
            problem = (
                f"{adapter.index.path}: also has the frozen adapter {listed(adapter.others)}, which is not merged."
            )
            self._report.refuse_if_strict(UnsupportedCheckpointError, problem, "it was not active in the run")
        if (task := adapter.config.get("task_type")) in (
            "SEQ_CLS",
            "TOKEN_CLS",
            "QUESTION_ANS",
        ) and self._has_other_head:
            raise lora.make_merge_error(adapter, [f"its task {task}, for which {self._stated.origin} has no head"])
        tensors = self._on_base(with_only(self._index, lora.list_plain_tensors(adapter)))
        if not any(EMBEDDING.fullmatch(name) for name in adapter.copies):
            tensors = self._as_tied_in_the_run(tensors)
        rows = [row for row in hub_names.TABLES.get(self._config["model_type"], []) if row.only_renames]

        def name_of(name: str) -> str:
            found = tables.find_first_match([row.whole for row in rows], name)
            return rows[found[0]].parts[0].format(**found[1]) if found else hub_names.name_among(tensors, name)

        return with_only(self._index, tensors | lora.merge_lora(adapter, tensors, name_of, self._is_transposed))

    def _is_transposed(self, name: str) -> bool | None:
        rows = self._family.tensors if self._family else ()
        return next((row.transposed for row in rows if tables.find_first_match(row.parts, name)), None)

    def _check_vocabulary(self, tensors: dict[str, Tensor]) -> None:
        """A run can add tokens, which its own configuration, or a LoRA run's base, does not know of."""
        rows = {tensor.shape[0] for name, tensor in tensors.items() if is_vocabulary(name) and tensor.shape}
        stated = self._config.get("vocab_size")
        if not any(map(EMBEDDING.fullmatch, tensors)) and has_adapter(self._index) and not self._base:
            raise UsageError(
                f"{self._index.path}: lacks the frozen weights. Give --base, the model that the run began with."
            )
        is_fixed = stated is not None and not self._may_resize and not self._config.get("is_encoder_decoder")
        if is_fixed and rows and stated not in rows:
            raise self._mismatch(self._stated.origin, [f"vocab_size is {stated}, not {listed(sorted(rows))}"])

    def _mismatch(self, origin: str, problems: list[str]) -> ModelMismatchError:
        return ModelMismatchError(
            f"{origin}: is not of the model in {self._index.path}: {listed(problems, 3)}. Give --base the folder of "
            "the model that the run began with."
        )


def _frozen(tensor: Tensor) -> Tensor:
    return replace(tensor, role="frozen", states={VALUE: tensor.weight}) if tensor.role == "trained" else tensor
