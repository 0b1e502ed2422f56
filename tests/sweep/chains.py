"""Draws chains of commands from a seed."""

from copy import copy
from dataclasses import dataclass, replace

from deepspeed.runtime.utils import partition_uniform

from tests.support.jobs import Job
from tests.sweep.architectures import Hub
from tests.sweep.sample import CORE, HF, MEGATRON_DEEPSPEED, PRETRAINED, Sample

TORCH_FORMATS = ("dcp", "torch", "lightning", "safetensors")
TARGETS = ("deepspeed", "universal", *TORCH_FORMATS, HF, "peft", CORE, *MEGATRON_DEEPSPEED)
MOST_RANKS = 4


@dataclass(frozen=True)
class Step:
    """A command, and the job that its output is meant for."""

    to: str  # "deepspeed" is `reshape`
    scheme: str  # of the output
    job: Job
    options: dict
    has_optimizer: bool

    def __str__(self):
        options = {key: value for key, value in self.options.items() if key not in ("ds_config", "rules")}
        return f"{self.to} {options}{' with ds_config' * ('ds_config' in self.options)} for {self.job}"


@dataclass(frozen=True)
class Chain:
    sample: Sample
    steps: tuple = ()

    def __str__(self):
        return "\n  -> ".join([self.sample.name, *map(str, self.steps)])

    @property
    def last(self):
        sample = self.sample
        return (
            self.steps[-1] if self.steps else Step(sample.format, sample.scheme, sample.job, {}, sample.has_optimizer)
        )

    @property
    def is_deepspeeds(self):
        """Whether it has never left DeepSpeed's formats, nor its names."""
        return self.formats <= {"deepspeed", "universal"} and all(
            step.scheme == self.sample.scheme for step in self.steps
        )

    @property
    def formats(self):
        return {self.sample.format, *(step.to for step in self.steps)}

    @property
    def truth(self):
        """Without what a format on the way has no place for."""
        truth = self.sample.truth
        if "safetensors" in self.formats:
            truth = replace(truth, calls={})
        return replace(truth, samples=None, loss_scale=None) if "lightning" in self.formats else truth

    @property
    def architecture(self):
        own = Hub(None, self.sample.config) if self.is_merged else copy(self.sample.architecture)
        own.truth = self.truth
        return own

    @property
    def is_merged(self):
        return self.sample.scheme == "lora" and self.last.scheme not in ("lora", "adapter")


def _degrees(chain, to, scheme):
    """Those that the model can run on."""
    sample, config = chain.sample, chain.sample.config
    if scheme in (CORE, *MEGATRON_DEEPSPEED) and config:
        inner = getattr(config, "intermediate_size", None) or 4
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        has_experts = config.model_type in ("mixtral", "qwen3_moe")
        # Megatron-Core allows TP beside experts only with the GPU's norms.
        tps = [tp for tp in (1, 2, 4) if heads % tp == inner % tp == 0 and (tp == 1 or not has_experts)]
        return {"tp": tps, "pp": (1,) if scheme == "megatron" else (1, 2), "ep": (1, 2, 4) if has_experts else (1,)}
    is_as_saved = scheme == sample.scheme and (chain.is_deepspeeds or sample.job.rules)
    return {key: each for key, each in sample.degrees.items() if key == "ep" or is_as_saved}


def _draw_job(chain, to, scheme, has_optimizer, pick):
    own, degrees = chain.sample.job, _degrees(chain, to, scheme)
    if scheme in (CORE, *MEGATRON_DEEPSPEED):
        own = Job(dtype=own.dtype)
    while True:
        job = own.but(dp=pick.choice((1, 2, 2, 3)), tp=1, pp=1, ep=1)
        job = job.but(**{key: pick.choice(each) for key, each in degrees.items()})
        if job.world <= MOST_RANKS and (to != CORE or job.dp != 3):
            break
    if to == "universal":  # `convert` answers for a job with the source's stage
        stage = chain.last.job.stage if chain.last.to in ("deepspeed", "universal") else 1
        # DeepSpeed's universal loader fails, on any folder, where a rank holds only a group's padding.
        job = job.but(dp=1) if "tiny group" in chain.sample.traits else job
        job = job.but(zero={}) if "lightning" in chain.formats else job  # which keeps no DeepSpeed configuration
    elif "pp" in chain.sample.degrees or scheme == "megatron-pipeline" or own.dtype == "bf16opt":
        stage = 1
    else:
        takes_three = has_optimizer and job.tp == 1 and own.model != "moe" and scheme != "megatron"
        stage = pick.choice((1, 2, 3) if takes_three else (1, 2))
    return job.but(dp=job.dp if job.ep == 1 else job.ep, stage=stage)


def _is_gpt2(sample):
    return getattr(sample.config, "model_type", None) == "gpt2"


def extended(chain, to, names, pick, is_last):
    """`names` is the scheme to ask for, if any."""
    sample, last = chain.sample, chain.last
    scheme = {HF: PRETRAINED, CORE: CORE, "peft": "adapter"}.get(to) or names or last.scheme
    has_optimizer = last.has_optimizer and to not in ("safetensors", HF, "peft")
    job, options = _draw_job(chain, to, scheme, has_optimizer, pick), {"names": names} if names else {}
    if names in MEGATRON_DEEPSPEED and is_last and pick.random() < 0.5:
        job = job.but(dtype="fp32")  # where the logits are exact
    if not has_optimizer and not is_last:
        job = job.but(dtype="fp32")  # without masters, a 16-bit job's files round the weights
    if names in MEGATRON_DEEPSPEED:
        options["qkv"] = pick.choice(("interleaved", "blocks")) if _is_gpt2(sample) else "interleaved"
    # Only a universal folder records how TP shards such a model.
    if sample.job.rules and (last.to == "deepspeed" or (last.to != "universal" == to)):
        options["rules"] = sample.job.rules
    if to == "deepspeed":
        options |= {"dp": job.dp, "tp": job.tp, "pp": job.pp, "ep": job.ep, "zero_stage": job.stage}
        if "pp" in sample.degrees and job.pp > 1:
            options["pp_cuts"] = partition_uniform(8, job.pp)
        if not chain.is_deepspeeds or names or not has_optimizer or pick.random() < 0.5:
            options["ds_config"] = job.ds_config()
        if sample.rows and chain.is_deepspeeds:
            options["padded_vocab_size"] = sample.rows
        if not has_optimizer and not names:
            options["weights_only"] = True
    elif to != "universal" or not is_last:  # the stock loader gets only what `convert` writes without --to
        options["to"] = to
    if to == "torch" and has_optimizer:
        options["with_optimizer"] = True
    if to == CORE:
        options |= {"ep": job.ep} if len(_degrees(chain, to, CORE).get("ep", ())) > 1 and has_optimizer else {}
        if is_last and (not has_optimizer or pick.random() < 0.5):
            options["dtype"], job = "fp32", job.but(dtype="fp32")
    return replace(chain, steps=(*chain.steps, Step(to, scheme, job, options, has_optimizer)))


def direct(sample, to, pick):
    """One command. It asks for transformers' names in memory, under which torch and DeepSpeed can run the model."""
    if to in MEGATRON_DEEPSPEED:
        return extended(Chain(sample), "deepspeed", to, pick, is_last=True)
    has_other_names = sample.scheme in (CORE, *MEGATRON_DEEPSPEED, PRETRAINED)
    names = HF if has_other_names and to not in (HF, CORE, "peft") else None
    return extended(Chain(sample), to, names, pick, is_last=True)


def _moves(chain, is_last, with_megatron):
    """The targets and names that make sense next. The last one has to have a consumer."""
    scheme, has_class = chain.last.scheme, chain.sample.config is not None
    plain = [("deepspeed", None)] * 3 + [(to, None) for to in ("universal", *TORCH_FORMATS)]
    if scheme == "adapter":
        return [(HF, None)]
    if scheme == "lora":
        return [*plain, *[(HF, None), ("peft", None)] * 2]
    if not has_class:
        return plain
    moves = [(HF, None)] * 2 + [(CORE, None)] * 5
    moves += plain if scheme == HF else [(to, HF) for to, _ in plain]
    moves += [("safetensors", None)] * (scheme == PRETRAINED)
    if chain.sample.config.model_type in ("gpt2", "llama", "mistral") and (with_megatron or not is_last):
        moves += [("deepspeed", names) for names in MEGATRON_DEEPSPEED] * 3
    if not is_last:
        moves += [(to, names) for to in ("universal", "dcp") for names in (None, CORE)]
        moves += [("torch", None), ("deepspeed", None)] if scheme in MEGATRON_DEEPSPEED else []
    return moves


def draw(sample, length, pick, with_megatron=False):
    chain = Chain(sample)
    for at in range(length):
        is_last = at == length - 1
        chain = extended(chain, *pick.choice(_moves(chain, is_last, with_megatron)), pick, is_last)
    return chain
