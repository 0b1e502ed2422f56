"""The job that a checkpoint is translated for, and whether it computes what the run did."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import isclose, log
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.report import Report
from unickpt.errors import ModelMismatchError, listed
from unickpt.frameworks.huggingface.config import Config, flatten_config
from unickpt.models.torchtitan import forms, hub
from unickpt.models.torchtitan.forms import Heads

LLAMA_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_MAY_BE_MEANT = ("rms_norm_eps", "rope_theta", "rope_scaling", "softmax_scale")  # as when a context is extended


@dataclass(frozen=True)
class TitanJob:
    """A release's stock model, or a running one."""

    release: str | None = None
    names: Collection[str] = ()  # of a running one's tensors, in any layer
    library: str | None = "torchtitan"  # None for a model of the user's own that has such names
    heads: Heads | None = None
    rotates_pairs: bool | None = None
    settings: Config = field(default_factory=dict)  # those that it shows, mostly by the keys of a configuration

    def list_forms(self, index: Index) -> list[forms.Form]:
        return forms.list_stock_forms(self.release, index.tensors) if self.release else forms.list_forms_in(self.names)

    def has_router_bias(self, index: Index) -> bool | None:
        """None if nothing tells. Since 0.4 Qwen3 has none."""
        if self.release:
            return self.release != "0.4" or forms.is_latent(index.tensors)
        return any("expert_bias" in name for name in self.names) if self.names else None

    def check(self, index: Index, model: hub.Model, config: Config, report: Report) -> None:
        own = _describe_class(model, model.family.defaults | flatten_config(config))
        found = {
            key: f"{key} is {value!r}, and the run's {own[key]!r}"
            for key, value in self.settings.items()
            if not _agree(value, own.get(key, value))
        }
        if not found:
            return
        problem = f"{index.path}: is not this job's model: its {listed(list(found.values()), 8)}."
        if not found.keys() <= {*_MAY_BE_MEANT}:
            raise ModelMismatchError(f"{problem} Give it the run's values.")
        report.refuse_if_strict(ModelMismatchError, problem, "you mean to change that")


def _agree(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return bool(one) == bool(other) and all(_agree(value, other.get(key)) for key, value in one.items())
    return isclose(one, other, rel_tol=1e-6) if {type(one), type(other)} <= {int, float} else bool(one == other)


def _describe_class(model: hub.Model, config: Config) -> Config:
    """What transformers computes for this configuration, under the keys of `TitanJob.settings`."""
    scaling = fields(config.get("rope_scaling"))
    scale, everywhere = scaling.get("mscale"), scaling.get("mscale_all_dim")

    def magnify(weight: float) -> float:
        return 0.1 * weight * log(scaling["factor"]) + 1 if scaling.get("rope_type") == "yarn" else 1.0

    if scaling.get("rope_type") == "yarn":
        usual = {"beta_fast": 32, "beta_slow": 1}
        usual_factor = magnify(scale) / magnify(everywhere) if scale and everywhere else magnify(1)
        scaling = usual | {"attention_factor": usual_factor} | {k: v for k, v in scaling.items() if v is not None}
    groups, chosen = config.get("n_group") or 1, config.get("topk_group") or 1
    own = {"routed_scaling_factor": 1.0} | config | {"rope_scaling": scaling, "score_before_experts": False}
    own |= {"scoring_func": "sigmoid" if model.is_latent else "softmax"}
    own |= {"expert_groups": (groups, chosen) if chosen < groups else None}
    if not model.is_latent:
        return own | {"head_dim": model.heads.size}
    size = config.get("qk_nope_head_dim", 128) + config.get("qk_rope_head_dim", 64)
    return own | {"softmax_scale": size**-0.5 * magnify(everywhere or 0) ** 2}
