"""Where the names that `save_pretrained` writes are not those of transformers 5's modules."""

from collections.abc import Container

from unickpt.models.tables import Row


def _experts(block: str, gate: str, up: str, down: str) -> list[Row]:
    """The wholes have the names in memory: transformers' first, then those that DeepSpeed's AutoEP gives them."""
    gate, up, down = (f"{{path}}.{block}.experts.{{expert}}.{name}.weight" for name in (gate, up, down))
    stacks = {"gate_up_proj": (gate, up), "down_proj": (down,), "w1": (gate,), "w3": (up,), "w2": (down,)}
    routers = [Row(f"{{path}}.mlp.{own}{{rest}}", (f"{{path}}.{block}.gate.{{rest}}",)) for own in _ROUTERS]
    return [*(Row(f"{{path}}.mlp.experts.{name}", parts) for name, parts in stacks.items()), *routers]


_ROUTERS = ("gate.", "router.gate.", "router.")
_MIXTRAL = _experts("block_sparse_moe", "w1", "w3", "w2")
_EXPERT_LISTS = _experts("mlp", "gate_proj", "up_proj", "down_proj")
_QWEN = [
    *_EXPERT_LISTS,
    Row("{path}.mlp.shared_expert.{rest}", ("{path}.mlp.shared_expert.{rest}",)),
    Row("{path}.mlp.shared_expert_gate.{kind}", ("{path}.mlp.shared_expert_gate.{kind}",)),
    Row("{path}.mlp.shared_experts.{rest}", ("{path}.mlp.shared_expert.{rest}",)),
    Row("{path}.mlp.shared_experts_gate.{kind}", ("{path}.mlp.shared_expert_gate.{kind}",)),
]
TABLES = {  # by model_type
    **dict.fromkeys(("mixtral", "minimax"), _MIXTRAL),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next"), _QWEN),
    **dict.fromkeys(("olmoe", "deepseek_v2", "deepseek_v3", "glm4_moe"), _EXPERT_LISTS),
    "gpt_neox": [Row("lm_head.weight", ("embed_out.weight",))],
}
AUTOEP_ROUTER = "{path}.mlp.router.{rest}"  # AutoEP also lists it under a second name, which no class has
# Where a model's files and its modules disagree in a prefix: those with several modalities, and the hub's oldest.
_MOVED = (
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.", ""),
    ("transformer.", ""),
)


def name_among(saved: Container[str], name: str) -> str:
    """What the files that have the `saved` names call a module's tensor."""
    moved = (new + name.removeprefix(old) for old, new in _MOVED if name.startswith(old))
    return next((each for each in (name, *moved) if each in saved), name)
