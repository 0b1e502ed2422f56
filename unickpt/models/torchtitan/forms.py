"""How each release names and fuses its tensors, as a table to and from the plain names of 0.2, which are Meta's."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from unickpt.core.edits import rename_tensors, replace_tensors
from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import permute, stack, unstack
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.models import tables

SCHEME = "torchtitan"
EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
LAYER = "layers.{layer}."
_NORMS = (f"{LAYER}attention_norm.weight", f"{LAYER}sa_norm.scale")
_QKV = ("attention.wq.{kind}", "attention.wk.{kind}", "attention.wv.{kind}")


class Heads(NamedTuple):
    """What the order of the fused rows depends on. No file of torchtitan's says it."""

    size: int
    per_kv: int  # queries for each KV head


class Form(NamedTuple):
    """A tensor under another name than the plain one, or fused from several."""

    name: str
    parts: tuple[str, ...]
    releases: tuple[str, ...] = ()  # whose stock models have it
    dim: int | None = None  # along which it stacks its parts. Without one, several are Q, K and V, by KV head

    @property
    def needs_heads(self) -> bool:
        return len(self.parts) > 1 and self.dim is None

    def take_apart(self, view: View, heads: Heads | None) -> list[View]:
        """Raises ValueError if the view is not of this form."""
        if self.dim is not None:
            if view.shape[self.dim : self.dim + 1] != (len(self.parts),):
                raise ValueError(f"{view.name} does not stack {len(self.parts)} parts")
            return unstack(permute(view, (self.dim, *(dim for dim in range(len(view.shape)) if dim != self.dim))))
        assert heads
        shares = [heads.per_kv * heads.size, heads.size, heads.size]
        if not view.shape or view.shape[0] % sum(shares):
            raise ValueError(f"{view.name} has no whole number of KV heads")
        return tables.take_apart(view, shares, view.shape[0] // sum(shares))

    def put_together(self, views: list[View], heads: Heads | None) -> View:
        """Raises ValueError if they do not fit each other."""
        if self.dim is not None:
            rest = range(1, len(views[0].shape) + 1)
            return permute(stack(views), (*rest[: self.dim], 0, *rest[self.dim :]))
        assert heads
        rows = views[1].shape[0]
        if rows % heads.size or [view.shape[0] for view in views] != [heads.per_kv * rows, rows, rows]:
            raise ValueError(f"{views[0].name} and its fellows have other heads")
        return tables.put_together(views, rows // heads.size)


def _in_layer(name: str, parts: str | Sequence[str], *releases: str, dim: int | None = None) -> Form:
    return Form(
        LAYER + name, tuple(LAYER + part for part in ([parts] if isinstance(parts, str) else parts)), releases, dim
    )


def _gate_and_up(owner: str, suffix: str = ".weight") -> tuple[str, str]:
    return f"{owner}.w1{suffix}", f"{owner}.w3{suffix}"


_STACKS = "moe.routed_experts.inner_experts"
FORMS = (
    Form("lm_head.weight", (HEAD,), ("0.3", "0.4")),
    _in_layer("attention.qkv_linear.wqkv.{kind}", _QKV, "0.3", "0.4"),
    *(_in_layer(name.replace("attention.", "attention.qkv_linear."), name) for name in _QKV),
    _in_layer(f"{_STACKS}.w1_EFD", "moe.experts.w1", "0.3"),
    _in_layer(f"{_STACKS}.w3_EFD", "moe.experts.w3", "0.3"),
    _in_layer(f"{_STACKS}.w2_EDF", "moe.experts.w2", "0.3"),
    _in_layer("moe.expert_bias_E", "moe.expert_bias", "0.3"),
    # 0.3 with its override for a fused SwiGLU.
    _in_layer("feed_forward.w13", _gate_and_up("feed_forward"), dim=1),
    _in_layer("moe.shared_experts.w13", _gate_and_up("moe.shared_experts"), dim=1),
    _in_layer(f"{_STACKS}.w13", _gate_and_up("moe.experts", ""), dim=2),
    _in_layer("attention.inner_attention.wkv_b.weight", "attention.wkv_b.weight", "0.4"),
    _in_layer("feed_forward.w13.weight", _gate_and_up("feed_forward"), "0.4", dim=0),
    _in_layer("feed_forward.shared_experts.w13.weight", _gate_and_up("moe.shared_experts"), "0.4", dim=0),
    _in_layer("feed_forward.shared_experts.w2.weight", "moe.shared_experts.w2.weight", "0.4"),
    _in_layer("feed_forward.routed_experts.w13.weight", _gate_and_up("moe.experts", ""), "0.4", dim=1),
    _in_layer("feed_forward.routed_experts.w2.weight", "moe.experts.w2", "0.4"),
    _in_layer("feed_forward.router.gate.{kind}", "moe.router.gate.{kind}", "0.4"),
    _in_layer("feed_forward.expert_bias_E", "moe.expert_bias", "0.4"),
    # torchtune.
    Form("norm.scale", ("norm.weight",)),
    _in_layer("sa_norm.scale", "attention_norm.weight"),
    _in_layer("mlp_norm.scale", "ffn_norm.weight"),
    _in_layer("attn.output_proj.weight", "attention.wo.weight"),
    *(_in_layer(f"attn.{letter}_proj.weight", f"attention.w{letter}.weight") for letter in "qkv"),
    *(_in_layer(f"mlp.w{number}.weight", f"feed_forward.w{number}.weight") for number in (1, 2, 3)),
)
_NAMES = tuple(form.name for form in FORMS)


def are_its_names(names: Collection[str]) -> bool:
    """Of a whole model, or of a pipeline stage that has a layer."""
    return any(tables.find_first_match(_NORMS, name) for name in names if name.startswith("layers."))


def is_latent(names: Collection[str]) -> bool:
    return any(name.endswith(".attention.wkv_a.weight") for name in names)


def find_form(name: str) -> tuple[Form, list[str]] | None:
    """With the plain names of the tensor's parts."""
    if not (found := tables.find_first_match(_NAMES, name)):
        return None
    return FORMS[found[0]], [part.format(**found[1]) for part in FORMS[found[0]].parts]


def list_forms_in(names: Collection[str]) -> list[Form]:
    return list(dict.fromkeys(found[0] for found in map(find_form, names) if found))


def list_stock_forms(release: str, names: Collection[str]) -> list[Form]:
    """Latent attention has a `wq` too, which is never fused."""
    return [form for form in FORMS if release in form.releases and not (form.needs_heads and is_latent(names))]


def split_tensor(tensor: Tensor, form: Form, names: Sequence[str], heads: Heads | None) -> list[Tensor]:
    parts = {state: form.take_apart(view, heads) for state, view in tensor.states.items()}
    return [
        replace(tensor, name=name, states={state: replace(views[at], name=name) for state, views in parts.items()})
        for at, name in enumerate(names)
    ]


def to_plain(index: Index, get_heads: Callable[[], Heads], kept: Collection[Form] = ()) -> Index:
    """Only a fused QKV asks for the heads."""
    forms = {name: found for name in index.model.names if (found := find_form(name)) and found[0] not in kept}
    parts = {}
    for name, (form, names) in forms.items():
        if len(names) > 1 and name in index.tensors:
            heads = get_heads() if form.needs_heads else None
            try:
                parts[name] = split_tensor(index.tensors[name], form, names, heads)
            except ValueError as error:
                raise make_misfit_error(index, error) from None
    return _change(index, {name: names[0] for name, (_, names) in forms.items() if len(names) == 1}, parts)


def from_plain(index: Index, forms: Sequence[Form], get_heads: Callable[[], Heads]) -> Index:
    renamed, fused = dict[str, str](), dict[str, list[Tensor]]()
    settings = tables.list_group_settings(index)
    for name, form, names in _list_wholes(index, forms):
        if len(names) == 1:
            renamed[names[0]] = name
            continue
        parts = [index.tensors[each] for each in names]
        like, heads = tables.require_alike(index, parts, settings), get_heads() if form.needs_heads else None
        try:
            views = {
                key: tables.to_one_type([each.states.get(key, each.weight) for each in parts]) for key in like.states
            }
            states = {key: replace(form.put_together(own, heads), name=name) for key, own in views.items()}
        except ValueError as error:
            raise make_misfit_error(index, error) from None
        fused |= {each: [] for each in names} | {names[0]: [replace(like, name=name, states=states)]}
    return _change(index, renamed, fused)


def _list_wholes(index: Index, forms: Sequence[Form]) -> Iterator[tuple[str, Form, list[str]]]:
    firsts = tuple(form.parts[0] for form in forms)
    for name in index.model.names:
        if found := tables.find_first_match(firsts, name):
            form, values = forms[found[0]], found[1]
            names = [part.format(**values) for part in form.parts]
            if len(names) == 1 or all(each in index.tensors for each in names):
                yield form.name.format(**values), form, names


def _change(index: Index, names: Mapping[str, str], replacements: Mapping[str, list[Tensor]]) -> Index:
    new = [*names.values(), *(tensor.name for tensors in replacements.values() for tensor in tensors)]
    if twice := sorted(set(new).intersection(index.model.names)):
        raise UnsupportedCheckpointError(
            f"{index.path}: holds {listed(twice, 3)} twice, under the names of two releases. Keep one of them."
        )
    index = replace_tensors(index, replacements) if replacements else index
    return rename_tensors(index, lambda name: names.get(name, name))


def make_misfit_error(index: Index, cause: object) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{index.path}: {cause}. Give the configuration of the model that was trained.")
