"""The refusals that docs/testing.md defends. Each needs its words, and grounds that the sweep itself can see."""

import re

from tests.sweep.sample import CORE, MEGATRON_DEEPSPEED, PRETRAINED


def _has_no_adapter(chain):
    return chain.last.to == "peft" and chain.sample.scheme != "lora"


def _is_unknown(chain):
    sample, scheme = chain.sample, chain.last.scheme
    lacks_context = "no context length" in sample.traits and scheme in MEGATRON_DEEPSPEED
    return (sample.config is None or lacks_context) and scheme != sample.scheme


def _is_unmerged(chain):
    return chain.sample.scheme == "lora" and chain.last.scheme not in ("lora", "adapter", PRETRAINED)


def _megatron_lacks_a_setting(chain):
    sample, scheme = chain.sample, chain.last.scheme
    groups = sample.truth.options if chain.last.has_optimizer else {}
    decays_norms = any(each.get("weight_decay") and sample.truth.weights[key].ndim == 1 for key, each in groups.items())
    has_two_rates = len({each.get("lr") for each in groups.values()}) > 1
    has_other_layers = getattr(sample.config, "model_type", None) not in ("gpt2", "llama", "mistral")
    return (scheme in MEGATRON_DEEPSPEED and has_other_layers) or (
        scheme in (CORE, *MEGATRON_DEEPSPEED) and (decays_norms or has_two_rates)
    )


def _stock_loader_is_wrong(chain):
    sample, job = chain.sample, chain.last.job
    has_untrained = sample.scheme == "lora" or sample.truth.calls or any(s == "value" for _, s in sample.truth.tensors)
    has_no_zero = job.stage == 0 or not chain.last.has_optimizer
    is_misread = job.stage == 3 or job.model == "moe" or job.zero.get("round_robin_gradients")
    lacks_moments = job.optimizer in ("adagrad", "rmsprop", "adamax")
    return "to" not in chain.last.options and (has_untrained or has_no_zero or is_misread or lacks_moments)


def _was_exported(chain):
    lost_args = any(step.to == "torch" and step.scheme in MEGATRON_DEEPSPEED for step in chain.steps[:-1])
    return lost_args or ("pp" in chain.sample.degrees and not chain.is_deepspeeds)


def _has_trait(trait):
    return lambda chain: trait in chain.sample.traits


REASONS = {
    "no adapter": ("has no LoRA tensors", _has_no_adapter),
    "unknown model": (
        "(lacks a|has no) config.json|(but not its|neither) `args`|settings do not tell|no table has .* experts",
        _is_unknown,
    ),
    "unmerged adapter": ("it is a LoRA run", _is_unmerged),
    "setting that Megatron lacks": (
        "has no flag for|decays the weights of biases|has one for all",
        _megatron_lacks_a_setting,
    ),
    "stock universal loader": ("own universal loader would not resume", _stock_loader_is_wrong),
    "lost in an export": (
        "does not keep the list of the pipeline's layer files|but not its `args`|has neither `args`",
        _was_exported,
    ),
    "incomplete optimizer": (
        "listed by position|lacks the groups' hyperparameters|one step for all parameters, and these have none",
        _has_trait("incomplete optimizer"),
    ),
    "corrupt source": ("optimizer's state is corrupt", _has_trait("corrupt")),
}


def reason_for(error, chain):
    """`chain` ends with the step that was refused."""
    text = str(error)
    return next((name for name, (words, holds) in REASONS.items() if re.search(words, text) and holds(chain)), None)
