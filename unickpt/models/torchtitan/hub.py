"""Between torchtitan's plain names and those in the files of a transformers class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unickpt.core.details import NeverRounded
from unickpt.core.edits import replace_tensors, without
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import VALUE, Placement
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, listed
from unickpt.frameworks.huggingface.config import Config
from unickpt.models import huggingface, mtp, tables
from unickpt.models.autoep import from_autoep
from unickpt.models.canonical import StatedConfig, make_translation_error, without_constants
from unickpt.models.expert_stacks import unstack_experts
from unickpt.models.family import Family
from unickpt.models.tables import Row
from unickpt.models.torchtitan.forms import EMBEDDING, HEAD, LAYER, Heads, find_form, make_misfit_error
from unickpt.transfer.compare import are_equal

# Whether the stock model rotates neighbouring rows of a head. transformers rotates its halves.
ROTATES_PAIRS = {"llama": True, "qwen3": False, "qwen3_moe": False, "deepseek_v3": False, "kimi_k2": False}
_SOFTMAX_FLAVOURS: dict[tuple[object, ...], str] = {
    (256, 6, 8): "debugmodel",
    (2048, 27, 64): "16B",
    (5120, 60, 160): "236B",
}
_MLP = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "attention.k_norm": "self_attn.k_norm",
    "attention.wq_a": "self_attn.q_a_proj",
    "attention.wq_b": "self_attn.q_b_proj",
    "attention.wkv_a": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_b": "self_attn.kv_b_proj",
    "moe.router.gate": "mlp.gate",
    **{f"feed_forward.{own}": f"mlp.{theirs}" for own, theirs in _MLP.items()},
    **{f"moe.shared_experts.{own}": f"mlp.shared_experts.{theirs}" for own, theirs in _MLP.items()},
}
_BIAS, _ROUTER = f"{LAYER}moe.expert_bias", f"{LAYER}moe.router.gate.weight"
_ROTATED = (f"{LAYER}attention.wq.{{kind}}", f"{LAYER}attention.wk.{{kind}}")


class Model(NamedTuple):
    """A model of one of the families that torchtitan has too."""

    family: Family
    heads: Heads
    is_latent: bool
    is_tied: bool
    config: StatedConfig | None = None  # without one, only a running job checks the tensors

    @classmethod
    def of_config(cls, index: Index, config: StatedConfig, families: Sequence[Family]) -> "Model":
        family = huggingface.find_family(families, config.values)
        if not family or family.model_type not in ROTATES_PAIRS:
            raise make_translation_error(
                index,
                f"{config.origin} has the model_type {config.values.get('model_type')!r}, and torchtitan's names are "
                f"translated for {listed(list(ROTATES_PAIRS))}",
            )
        settings = huggingface.read_settings(family, config)
        if (is_latent := bool(settings.get("kv_lora_rank"))) and not config.values.get("rope_interleave", True):
            raise make_translation_error(index, f"{config.origin} has rope_interleave=false, which torchtitan has not")
        if (activation := config.values.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise make_translation_error(index, f"{config.origin} has hidden_act={activation!r}, and torchtitan SiLU")
        if "sliding_attention" in (config.values.get("layer_types") or ()) or config.values.get("use_sliding_window"):
            raise make_translation_error(index, f"{config.origin} has a sliding window, which torchtitan has not")
        heads = Heads(settings["kv_channels"], settings["num_attention_heads"] // settings["num_key_value_heads"])
        return cls(family, heads, is_latent, settings["tied"], config)

    @classmethod
    def of_names(cls, index: Index, heads: Heads, families: Sequence[Family]) -> "Model":
        """For a source under transformers' names, which tell the four apart."""
        marks = {".kv_b_proj.": "deepseek_v3", ".experts.": "qwen3_moe", ".k_norm.": "qwen3", "": "llama"}
        kind = next(kind for mark, kind in marks.items() if any(mark in name for name in index.tensors))
        family = next(family for family in families if family.model_type == kind)
        is_tied = sum(name.endswith(("embed_tokens.weight", family.head)) for name in index.tensors) == 1
        return cls(family, heads, kind == "deepseek_v3", is_tied)

    @property
    def rotates_pairs(self) -> bool:
        return ROTATES_PAIRS[self.family.model_type]

    def check_tensors(self, index: Index) -> None:
        if self.config:
            embedding = index.tensors.get(self.family.embedding)
            rows = embedding.shape[0] if embedding and embedding.shape else 1
            settings = huggingface.read_settings(self.family, self.config) | {"vocab_size": rows, "mtp_num_layers": 0}
            huggingface.check_tensors(index, self.family, settings, self.config.origin)


def _list_rows(is_latent: bool) -> list[Row]:
    modules = _MODULES | {"attention.q_norm": "self_attn.q_a_layernorm" if is_latent else "self_attn.q_norm"}
    names = {f"{own}.{{kind}}": f"{theirs}.{{kind}}" for own, theirs in modules.items()}
    names |= {f"moe.experts.{own}": f"mlp.experts.{{expert}}.{theirs}.weight" for own, theirs in _MLP.items()}
    names |= {"moe.expert_bias": "mlp.gate.e_score_correction_bias"}
    ends = {EMBEDDING: "model.embed_tokens.weight", "norm.weight": "model.norm.weight", HEAD: "lm_head.weight"}
    in_layers = {LAYER + own: f"model.{LAYER}{theirs}" for own, theirs in names.items()}
    return [Row(own, (theirs,)) for own, theirs in (ends | in_layers).items()]


def is_titans_alone(name: str) -> bool:
    """Whether a tensor is called so in some release, and not in transformers."""
    return name != "lm_head.weight" and bool(find_form(name) or tables.find_first_match(_PLAIN_NAMES, name))


_PLAIN_NAMES = tuple(row.whole for row in _list_rows(is_latent=False))


def to_hub(index: Index, model: Model, report: Report) -> tuple[Index, Config]:
    """With the configuration to build it with."""
    family = model.family
    assert model.config
    sizes = tuple(model.config.values.get(key) for key in ("hidden_size", "num_hidden_layers", "n_routed_experts"))
    if flavour := _SOFTMAX_FLAVOURS.get(sizes):
        problem = (
            f"{index.path}: has the sizes of torchtitan's DeepSeek {flavour}, which routes by softmax. The class "
            "routes by sigmoid, so its logits would be others."
        )
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "your run's router had score_func sigmoid")
    index = without_constants(index, ("rope.freqs", "freqs_cis"), report)
    index = index if model.is_latent else without_router_bias(index, f"a {family.architecture}", report)
    index = _reorder_rotated(index, model.heads.size, to_pairs=False) if model.rotates_pairs else index
    index = tables.split(index, _list_rows(model.is_latent))
    index = huggingface.without_tied_head(index, family.embedding, family.head, model.is_tied, report)
    model.check_tensors(index)
    config, rows = model.config.values, index.tensors[family.embedding].shape[0]
    if config.get("vocab_size", rows) != rows:
        raise ModelMismatchError(
            f"{index.path}: has a vocabulary of {rows}, but {model.config.origin} a vocab_size of "
            f"{config['vocab_size']}. Give it the run's."
        )
    names = sorted(index.tensors, key=tables.make_sort_key(family.names))
    aliases = {family.head: family.embedding} if model.is_tied else {}
    index = index.with_model(tensors={name: index.tensors[name] for name in names}, aliases=aliases)
    biases = [name for name in names if name.endswith("e_score_correction_bias")]
    return index.with_detail(NeverRounded(biases)) if biases else index, config


def from_hub(index: Index, model: Model, rotates_pairs: bool, report: Report) -> Index:
    family = model.family
    depth = model.config and huggingface.read_settings(family, model.config)["num_layers"]
    index = without_constants(huggingface.with_prefix(from_autoep(index), family), family.ignored, report)
    if family.mtp and depth and (names := mtp.select_in_files(index, family, depth)):
        report.omit_tensors([index.tensors[name] for name in names], "no place", "MTP layers are not translated")
        index = without(index, names)
    index = unstack_experts(index, family)
    index = huggingface.without_tied_head(index, family.embedding, family.head, model.is_tied, report)
    model.check_tensors(index)
    index = index.with_model(aliases={family.head: family.embedding} if model.is_tied else {})
    index = tables.fuse(huggingface.drop_placements(index), _list_rows(model.is_latent))
    index = _reorder_rotated(index, model.heads.size, to_pairs=True) if rotates_pairs else index
    biases = (index.tensors[name] for name in tables.select_matching([_BIAS], index.tensors))
    return replace_tensors(index, {each.name: [_as_buffer(each.name, each.weight)] for each in biases})


def _as_buffer(name: str, view: View) -> Tensor:
    return Tensor(name, "buffer", {VALUE: view}, Placement(), "float32")


def _zeros(name: str, size: int) -> View:
    return View.of(name, StoredTensor.of(np.zeros(size, np.float32)).shard)


def is_zero(bias: Tensor) -> bool:
    return are_equal(bias.weight, _zeros("", bias.weight.numel))


def without_router_bias(index: Index, target: str, report: Report) -> Index:
    biases = [index.tensors[name] for name in tables.select_matching([_BIAS], index.tensors)]
    if used := [each.name for each in biases if not is_zero(each)]:
        problem = (
            f"{index.path}: balances its experts with a bias ({listed(used, 2)}), which {target} "
            "has no place for. Without it tokens go to other experts, and the logits change."
        )
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "you accept that")
    report.omit_tensors(biases, "no place", f"{target} has no router bias")
    return without(index, [each.name for each in biases])


def with_router_bias(index: Index) -> Index:
    """torchtitan gives every router one by default. At zero it routes as a model without one does."""
    added = {}
    for name in tables.select_matching([_ROUTER], index.tensors):
        if (bias := name.removesuffix("router.gate.weight") + "expert_bias") not in index.tensors:
            added[bias] = _as_buffer(bias, _zeros(bias, index.tensors[name].shape[0]))
    return index.with_model(tensors={**index.tensors, **added}) if added else index


def _reorder_rotated(index: Index, size: int, to_pairs: bool) -> Index:
    """A head's even rows are transformers' first half, and its odd rows the second."""

    def reorder(view: View) -> View:
        if not view.shape or size % 2 or view.shape[0] % size:
            raise make_misfit_error(index, f"{view.name} is {list(view.shape)}, which is no heads of {size} rows")
        pairs, heads = view.shape[0] // 2, view.shape[0] // size
        if to_pairs:
            return tables.put_together(tables.take_apart(view, [size // 2] * 2, heads), pairs)
        return tables.put_together(tables.take_apart(view, [1, 1], pairs), heads)

    tensors = (index.tensors[name] for name in tables.select_matching(_ROTATED, index.tensors))
    return replace_tensors(
        index,
        {t.name: [replace(t, states={state: reorder(view) for state, view in t.states.items()})] for t in tensors},
    )
