"""The refusals that can be defended; docs/sweep.md does. Each needs its words, and grounds that the sweep can see."""

import re

from tests.sweep.sample import MEGATRON_DEEPSPEED


def _stock_loader_is_wrong(chain):
    sample, job = chain.sample, chain.last.job
    is_untrained = sample.scheme == "lora" or any(state == "value" for _, state in sample.truth.tensors)
    is_misread = (
        job.stage in (0, 3)
        or not chain.last.has_optimizer
        or job.model == "moe"
        or job.zero.get("round_robin_gradients")
    )
    return "to" not in chain.last.options and (is_untrained or is_misread or sample.truth.calls)


def _megatron_lacks_a_setting(chain):
    truth, kind = chain.sample.truth, getattr(chain.sample.config, "model_type", None)
    decays_norms = any(
        each.get("weight_decay") and truth.weights[name].ndim == 1 for name, each in truth.options.items()
    )
    return decays_norms or (chain.last.scheme in MEGATRON_DEEPSPEED and kind not in ("gpt2", "llama", "mistral"))


REASONS = {
    "setting that the target lacks": ("has no flag for|decays the weights of biases", _megatron_lacks_a_setting),
    "no adapter": ("has no LoRA tensors", lambda chain: chain.last.to == "peft" and chain.sample.scheme != "lora"),
    "no such model": (
        "(lacks a|has no) config.json",
        lambda chain: chain.sample.config is None and chain.last.scheme != chain.sample.scheme,
    ),
    "unmerged adapter": ("it is a LoRA run", lambda chain: chain.sample.scheme == "lora" != chain.last.scheme),
    "stock universal loader": ("own universal loader would not resume", _stock_loader_is_wrong),
    "pipeline from an export": (
        "does not keep the list of the pipeline's layer files",
        lambda chain: "pp" in chain.sample.degrees and not chain.is_deepspeeds,
    ),
    "corrupt source": ("optimizer's state is corrupt", lambda chain: "corrupt" in chain.sample.traits),
    "optimizer without names": ("listed by position", lambda chain: "unnamed optimizer" in chain.sample.traits),
}


def reason_for(error, chain):
    """`chain` ends with the step that was refused."""
    text = str(error)
    return next((name for name, (words, holds) in REASONS.items() if re.search(words, text) and holds(chain)), None)
