"""Into and out of torchtitan, with the training state. Other implementations come and go by transformers' names."""

from collections.abc import Callable, Sequence

from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.errors import ModelMismatchError, UsageError
from unickpt.frameworks.huggingface.config import Config
from unickpt.frameworks.torchtitan.state import DATA_LOADER, TRAIN_STATE, TitanKeys, get_step, make_train_state
from unickpt.models.canonical import StatedConfig, make_translation_error
from unickpt.models.convert_progress import with_client_state
from unickpt.models.family import Family
from unickpt.models.huggingface import GIVE_BASE
from unickpt.models.torchtitan import forms, fused_optimizer, hub
from unickpt.models.torchtitan.forms import Heads
from unickpt.models.torchtitan.fused_optimizer import FusedOptimizer
from unickpt.models.torchtitan.job import TitanJob


def with_optimizer(
    index: Index, config: StatedConfig | None, families: Sequence[Family], job: TitanJob | None
) -> Index:
    """With the state of a fused QKV given to its parts. Raises if nothing tells how."""
    if FusedOptimizer not in index.details:
        return index
    return fused_optimizer.settle(index, make_heads_getter(index, config, families, job)())


def make_heads_getter(
    index: Index, config: StatedConfig | None, families: Sequence[Family], job: TitanJob | None
) -> Callable[[], Heads]:
    def get_heads() -> Heads:
        if heads := (job and job.heads) or fused_optimizer.find_heads(index):
            return heads
        return hub.Model.of_config(index, _require(index, config), families).heads

    return get_heads


def _require(index: Index, config: StatedConfig | None) -> StatedConfig:
    if not config:
        raise UsageError(f"{index.path}: nothing tells its heads and its rotary embeddings. {GIVE_BASE}.")
    return config


def out_of_titan(
    index: Index, config: StatedConfig | None, families: Sequence[Family], report: Report
) -> tuple[Index, Config]:
    """Under the names in transformers' files."""
    model = hub.Model.of_config(index, _require(index, config), families)
    if any(".lora_" in name for name in index.tensors):
        raise make_translation_error(index, "it has torchtitan's LoRA layers, which no table has")
    order = "neighbouring rows" if model.rotates_pairs or model.is_latent else "the halves of each head"
    report.note(f"Its files do not describe the model, which is taken to be the stock one that rotates {order}.")
    index, written = hub.to_hub(forms.to_plain(index, lambda: model.heads), model, report)
    return index.without_detail(TitanKeys), written


def into_titan(
    index: Index, config: StatedConfig | None, families: Sequence[Family], job: TitanJob, report: Report
) -> Index:
    """From torchtitan's own names, in any form, or from transformers'."""
    get_heads, wanted = make_heads_getter(index, config, families, job), job.list_forms
    if forms.are_its_names(index.tensors):
        kept = [] if job.release else [form for form in wanted(index) if form.needs_heads or form.dim is not None]
        index = forms.to_plain(index, get_heads, kept)
    else:
        model = _find_model(index, config, families, job, report)
        if job.rotates_pairs is None and not job.library:
            problem = f"{index.path}: the job has torchtitan's names, but nothing shows which rows its model rotates."
            report.refuse_if_strict(ModelMismatchError, problem, "it rotates those that torchtitan's does")
        rotates_pairs = model.rotates_pairs if job.rotates_pairs is None or model.is_latent else job.rotates_pairs
        index = hub.from_hub(index, model, rotates_pairs, report)
    if (has_bias := job.has_router_bias(index)) is not None:
        index = hub.with_router_bias(index) if has_bias else hub.without_router_bias(index, "the job's model", report)
    own = wanted(index)
    index = forms.from_plain(index, own, get_heads)
    index = _with_train_state(index, report) if job.library == "torchtitan" else index
    has_split_weights = job.release == "0.3" and any(".wqkv." in name for name in index.tensors)
    return index.with_detail(TitanKeys(get_heads() if has_split_weights else None))


def _find_model(
    index: Index, config: StatedConfig | None, families: Sequence[Family], job: TitanJob, report: Report
) -> hub.Model:
    if not config and (job.heads or forms.is_latent(job.names)):
        report.note("It has no config.json, so the model is taken to have the job's heads and rotary embeddings.")
        return hub.Model.of_names(index, job.heads or Heads(0, 0), families)  # latent attention needs none
    model = hub.Model.of_config(index, config := _require(index, config), families)
    job.check(index, model, config.values, report)
    return model


def _with_train_state(index: Index, report: Report) -> Index:
    """A run that has continued in another trainer may still have an earlier step's."""
    client, step = dict(index.training.client_state), index.progress.step
    if not step or get_step(client) == step:
        return index
    stale = [key for key in (TRAIN_STATE, DATA_LOADER) if key in client]
    report.omit("client state", "no place", "it is of an earlier step", stale)
    client = {key: value for key, value in client.items() if key not in stale}
    return with_client_state(index, client | {TRAIN_STATE: make_train_state(step)})
