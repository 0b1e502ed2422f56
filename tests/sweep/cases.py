"""Runs a chain as a user would, and says what came of it. A wrong result raises."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import unickpt
from tests.sweep import chains, in_core, in_deepspeed, in_megatron, in_torch, refusals
from tests.sweep.produced import PRODUCED
from tests.sweep.sample import CORE, MEGATRON_DEEPSPEED, PRETRAINED
from tests.sweep.stored import STORED
from tests.sweep.stored_by_megatron import MEGATRONS

SAMPLES = STORED | MEGATRONS | PRODUCED  # each takes a folder of its own, and returns the sample
MEGATRON_CORE = Path(sys.prefix) / "megatron-core"
_WITHOUT_CONSUMER = ("megatron-moe", "mcore-torchdist")
# A chain through names has more to get wrong, and the corpus would crowd those samples out.
_PLAIN = [name for name in STORED if "autotp" not in name]
_RICH = [name for name in SAMPLES if name not in _PLAIN and not name.startswith(_WITHOUT_CONSUMER)]


def direct(name, to, samples):
    return chains.direct(samples(name), to, random.Random(f"{name} {to}"))


def drawn(seed, samples):
    pick = random.Random(seed)
    name = pick.choice(_PLAIN if seed % 4 == 3 else _RICH)
    return chains.draw(samples(name), pick.choice((2, 3)), pick, bool(in_megatron.BY_ORDER))


def _answers(sample):
    """What the user can add when a refusal asks for it."""
    known = {"base": sample.base, "rules": sample.job.rules, "global_batch_size": 4}
    return {key: value for key, value in known.items() if value}


def run_step(sample, step, source, folder):
    """Starts with no more flags than the layout needs, so that a guess would show. Raises the last refusal."""
    options, answers = dict(step.options), _answers(sample)
    command = unickpt.reshape if step.to == "deepspeed" else unickpt.convert
    name = {"torch": "model.pt", "lightning": "model.ckpt"}.get(step.to, "step")
    while True:
        try:
            return command(source, folder / name, **options)
        except unickpt.UnickptError as error:
            assert not folder.exists() or not any(folder.iterdir()), f"a refusal left {list(folder.rglob('*'))}"
            asked = [key for key in answers if f"--{key.replace('_', '-')}" in str(error) and key not in options]
            if not asked:
                raise
            options[asked[0]] = answers[asked[0]]
            print(f"  {step.to} asked for {asked[0]}")


def judge(chain, results, servers):
    """Returns the consumer's name, or None if there is none."""
    step, result = chain.last, results[-1]
    if step.to == CORE and chain.sample.config and MEGATRON_CORE.exists():
        in_core.judge(chain, results, servers("core_server", MEGATRON_CORE))
        return "Megatron-Core"
    if chain.sample.config and (checkout := in_megatron.BY_ORDER.get(step.options.get("qkv"))):
        in_megatron.judge(chain, results, servers("megatron_server", checkout))
        return "Megatron-DeepSpeed"
    if step.scheme in (CORE, *MEGATRON_DEEPSPEED):
        return None
    if step.scheme == PRETRAINED:
        in_torch.judge_pretrained(chain, result)
        return "transformers"
    consumer, check = {
        "peft": ("PEFT", in_torch.judge_adapter),
        "deepspeed": ("DeepSpeed", in_deepspeed.judge),
        "universal": ("DeepSpeed", in_deepspeed.judge),
    }.get(step.to, ("torch", in_torch.judge))
    check(chain, result)
    return consumer


def outcome_of(chain, folder, servers):
    print(chain)
    results = []
    for at, step in enumerate(chain.steps):
        try:
            results.append(run_step(chain.sample, step, [chain.sample.path, *results][-1], folder / str(at)))
        except unickpt.UnickptError as error:
            reason = refusals.reason_for(error, replace(chain, steps=chain.steps[: at + 1]))
            assert reason, f"command {at + 1} was refused for no listed reason: {error}"
            return f"refused: {reason}"
    consumer = judge(chain, results, servers)
    return f"right: {consumer}" if consumer else "not judged"
