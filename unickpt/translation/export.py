"""What `--to hf` writes: a model under the names of `save_pretrained`, with its configuration and its tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import replace

from unickpt.core.index import Index
from unickpt.core.names import is_parameter_name
from unickpt.core.placement import VALUE
from unickpt.core.tensor import Tensor
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, interpreting, listed
from unickpt.formats.pytorch.write import hub_files, state_dicts
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.frameworks.huggingface import hub_names
from unickpt.frameworks.huggingface.config import (
    CONFIG,
    EMBEDDING,
    HEAD,
    Config,
    contradictions,
    is_vocabulary,
)
from unickpt.frameworks.megatron.schemes import Naming
from unickpt.storage import source
from unickpt.transfer.samples import are_equal
from unickpt.transforms import tables
from unickpt.transforms.renaming import without_wrappers
from unickpt.translation import huggingface, merging
from unickpt.translation.adapter import adapter_of, has_adapter, with_only
from unickpt.translation.base import Base, with_files
from unickpt.translation.common import HF, StatedConfig, Target, Translated, without_constants
from unickpt.translation.family import Family
from unickpt.translation.translate import saved_config, saved_naming, translated

TOKENIZER, _TOKEN_ID = "tokenizer.json", re.compile(rb'"id":\s*([0-9]{1,9})')


def as_hf(index: Index, base: Base | None, families: Sequence[Family], rows: int | None) -> Index:
    companions = _companions(index, base)
    with interpreting(index.path, "a transformers model"):
        if saved_naming(index).scheme == HF:
            index, config, notes = _Export(index, base, families).run()
        else:
            index = translated(index, Target(Naming(HF), rows=rows, config=base.config if base else None), families)
            translation = index.detail(Translated)
            assert translation and translation.config
            config, notes = translation.config, []
    if not any(map(hub_files.is_of_a_tokenizer, companions)):
        notes.append("There is no tokenizer beside the source, nor in a --base. Add the model's.")
    elif TOKENIZER in companions:
        notes += _tokens_without_rows(companions[TOKENIZER], config)
    if "quantization_config" in config and not any(map(state_dicts.is_quantised, index.tensors.values())):
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        notes.append(f"{CONFIG} no longer has a quantization_config, since no tensor is quantised.")
    return with_files(index, companions.values()).with_detail(HubFolder(config, companions, notes))


def _tokens_without_rows(path: str, config: Config) -> list[str]:
    """Under ZeRO-3, nothing saves an embedding that was resized and then frozen."""
    with source.open_binary(path) as file:  # the added tokens come first, before megabytes of vocabulary
        head = file.read(1 << 20).partition(b'"normalizer"')[0]
    tokens, rows = max(map(int, _TOKEN_ID.findall(head)), default=-1) + 1, config.get("vocab_size")
    return [f"The tokenizer has {tokens} tokens, but the saved embedding only {rows} rows."] * (
        tokens > (rows or tokens)
    )


def _companions(index: Index, base: Base | None) -> dict[str, str]:
    """The run's own win. A tokenizer comes whole from one side, since the files of two do not go together."""
    own, others = hub_files.find(index), base.companions if base else {}
    if any(map(hub_files.is_of_a_tokenizer, own)):
        others = {name: path for name, path in others.items() if not hub_files.is_of_a_tokenizer(name)}
    return others | own


class _Export:
    """The steps for a source that is a transformers model already."""

    def __init__(self, index: Index, base: Base | None, families: Sequence[Family]) -> None:
        self._index, self._base, self._notes = without_wrappers(index), base, list[str]()
        own = saved_config(index)
        if not (stated := own or (base and base.config)):
            lacking = "the frozen weights and config.json" if has_adapter(index) else "a config.json"
            raise UsageError(
                f"{index.path}: lacks {lacking} that from_pretrained needs. Give --base, the folder of the model that "
                "the run began with."
            )
        self._stated: StatedConfig = stated
        self._may_resize = own is not None or has_adapter(index)
        self._config: Config = dict(stated.values)
        self._family = huggingface.family_of(families, self._config)
        if base and own and base.config.values["model_type"] != own.values["model_type"]:
            raise self._mismatch(base.config.origin, [f"its model_type is {base.config.values['model_type']!r}"])

    def run(self) -> tuple[Index, Config, list[str]]:
        index = self._index
        if has_adapter(index):
            index = self._merged()
        elif index.model.frozen_excluded or any(map(is_parameter_name, index.model.absent)):
            index = self._completed()
        else:
            index = self._as_on_the_hub(index)
        index = self._with_ties_settled(index)
        self._fit_vocabulary(index)
        self._check(index)
        return index, self._config, self._notes

    def _as_on_the_hub(self, index: Index) -> Index:
        if self._family and self._is_language_model:
            index = without_constants(huggingface.with_prefix(index, self._family), self._family.ignored, self._notes)
        return huggingface.with_hub_names(index, self._config)

    @property
    def _is_language_model(self) -> bool:
        classes = self._config.get("architectures") or ["CausalLM"]
        return any(str(name).endswith(("CausalLM", "LMHeadModel")) for name in classes)

    @property
    def _has_other_head(self) -> bool:
        classes = map(str, self._config.get("architectures") or ())
        return not any(name.endswith(("Classification", "QuestionAnswering")) for name in classes)

    def _on_base(self, run: Index) -> dict[str, Tensor]:
        """The run's tensors, and the base's for the rest. The run's have to be the base's kind."""
        own = state_dicts.weights(self._as_on_the_hub(run), exclude_frozen=False)
        if not self._base or not (base := self._base.weights()):
            return own
        self._index = with_files(self._index, (), base)
        if "quantization_config" in self._base.config.values:
            raise UnsupportedCheckpointError(f"{base.path}: is quantised. Give --base the model's full weights.")
        theirs = state_dicts.weights(self._with_frozen_head(self._as_on_the_hub(base)), exclude_frozen=False)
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
        return theirs | own

    def _with_frozen_head(self, base: Index) -> Index:
        """A tied head has no tensor of its own in the files, but an adapter can give it one."""
        tensors = {name: _frozen(tensor) for name, tensor in base.tensors.items()}
        embeddings, aliases = list(filter(EMBEDDING.fullmatch, tensors)), dict(base.model.aliases)
        if len(embeddings) == 1 and self._is_language_model and not any(map(HEAD.fullmatch, base.model.names)):
            aliases[self._family.head if self._family else "lm_head.weight"] = embeddings[0]
        return base.with_model(tensors=tensors, aliases=aliases)

    def _completed(self) -> Index:
        tensors, absent = self._on_base(self._index), self._as_on_the_hub(self._index).model.absent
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
        adapter = adapter_of(self._index, self._base)
        self._index = adapter.index
        self._notes += adapter.notes
        if (task := adapter.config.get("task_type")) in (
            "SEQ_CLS",
            "TOKEN_CLS",
            "QUESTION_ANS",
        ) and self._has_other_head:
            raise merging.unmergeable(adapter, [f"its task {task}, for which {self._stated.origin} has no head"])
        tensors = self._on_base(with_only(self._index, merging.plain_tensors(adapter)))
        if not any(EMBEDDING.fullmatch(name) for name in adapter.copies):
            tensors = self._as_tied_in_the_run(tensors)
        rows = [row for row in hub_names.TABLES.get(self._config["model_type"], []) if row.only_renames]

        def name_of(name: str) -> str:
            found = tables.first_match([row.whole for row in rows], name)
            return rows[found[0]].parts[0].format(**found[1]) if found else hub_names.name_among(tensors, name)

        return with_only(self._index, tensors | merging.merged(adapter, tensors, name_of, self._is_transposed))

    def _is_transposed(self, name: str) -> bool | None:
        rows = self._family.tensors if self._family else ()
        return next((row.transposed for row in rows if tables.first_match(row.parts, name)), None)

    def _with_ties_settled(self, index: Index) -> Index:
        """`from_pretrained` ties by the configuration, whatever the files hold."""
        names = [*index.tensors, *index.model.aliases]
        embeddings, heads = (list(filter(kind.fullmatch, names)) for kind in (EMBEDDING, HEAD))
        if len(embeddings) != 1 or len(heads) != 1:
            return index
        was_tied = self._config.get(
            "tie_word_embeddings", self._family and self._family.defaults.get("tie_word_embeddings")
        )
        index = huggingface.without_tied_head(index, embeddings[0], heads[0], bool(was_tied))
        is_tied = heads[0] not in index.tensors
        if was_tied and not is_tied:
            self._notes.append(f"{CONFIG} no longer ties the word embeddings, since the head has weights of its own.")
        if is_tied != was_tied and (
            is_tied or not are_equal(*(index.tensors[n].weight for n in (*embeddings, *heads)))
        ):
            self._config["tie_word_embeddings"] = is_tied
        return index.with_model(aliases={**index.model.aliases, heads[0]: embeddings[0]}) if is_tied else index

    def _fit_vocabulary(self, index: Index) -> None:
        """A run can add tokens, which its own configuration, or a LoRA run's base, does not know of."""
        rows = {tensor.shape[0] for name, tensor in index.tensors.items() if is_vocabulary(name) and tensor.shape}
        stated = self._config.get("vocab_size")
        if stated is None or rows in (set(), {stated}) or self._config.get("is_encoder_decoder"):
            return
        if len(rows) > 1 or not self._may_resize:
            raise self._mismatch(self._stated.origin, [f"vocab_size is {stated}, not {listed(sorted(rows))}"])
        self._config["vocab_size"] = rows.pop()
        self._notes.append(f"{CONFIG} now has the embedding's vocab_size {self._config['vocab_size']}, not {stated}.")

    def _check(self, index: Index) -> None:
        shapes, family = {name: tensor.shape for name, tensor in index.tensors.items()}, self._family
        if not any(map(EMBEDDING.fullmatch, shapes)) and has_adapter(self._index) and not self._base:
            raise UsageError(f"{index.path}: lacks the frozen weights. Give --base, the model that the run began with.")
        if family and self._is_language_model and not any(family.unlike_megatron(self._config)):
            stated = StatedConfig(self._config, self._stated.origin)
            huggingface.check_tensors(index, family, huggingface.settings_in(family, stated), stated.origin)
        elif problems := list(contradictions(self._config, shapes)):
            raise self._mismatch(self._stated.origin, problems)
        if stacked := tables.matching(hub_names.STACKED_EXPERTS, shapes):
            self._notes.append(
                f"No table has the hub's names for a {self._config['model_type']}, so its experts "
                f"stay stacked as they are in memory ({listed(stacked, 2)}). Only transformers 5 may read them so."
            )

    def _mismatch(self, origin: str, problems: list[str]) -> ModelMismatchError:
        return ModelMismatchError(
            f"{origin}: is not of the model in {self._index.path}: {listed(problems, 3)}. Give --base the folder of "
            "the model that the run began with."
        )


def _frozen(tensor: Tensor) -> Tensor:
    return replace(tensor, role="frozen", states={VALUE: tensor.weight}) if tensor.role == "trained" else tensor
