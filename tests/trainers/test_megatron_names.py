"""Real Megatron-DeepSpeed, to and from other names. In fp32, the oracle is the other implementation's logits."""

import pytest
from torch.nn.functional import cross_entropy

import unickpt
from tests.support import hub
from tests.support.megatron import LLAMA, PADDED, ROTARY_GQA, assert_goes_on
from tests.support.paths import CONFIGS
from tests.trainers.megatron_server import BATCH, SAMPLES, SAVED_AT, STEPS
from tools.ranks import launch, torch

NO_PIPELINE = "--no-pipeline-parallel"
CONSTANT_RATE = "--lr-decay-style=constant"


def family(megatron, kind):
    """Megatron's flags, and the same model's settings in transformers."""
    if kind == "gpt2":
        return "", {"n_layer": 4, "activation_function": "gelu"}
    if not megatron.is_old:
        pytest.skip("this checkout's rotary embeddings are no other implementation's")
    settings = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    return f"{LLAMA} {ROTARY_GQA}", settings


def logits_at(reports, step, tp):
    """Of the first two samples. The last stage's first DP rank has them."""
    parts = [found for report in reports if (found := report[str(step)]["logits"])][:tp]
    return torch.cat([torch.tensor(part) for part in parts], dim=-1).transpose(0, 1)


def assert_starts_as(reports, model, tp):
    found, expected = logits_at(reports, 1, tp), hub.logits(model, SAMPLES[:2, :-1])
    torch.testing.assert_close(found[..., : hub.VOCABULARY], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(found[..., -1], expected.mean(dim=-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("route", ["reshape", "plugin"])
@pytest.mark.parametrize(("layout", "flag"), [((2, 2, 1), ""), ((2, 1, 2), NO_PIPELINE)], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_job_starts_from_a_hugging_face_folder(megatron, kind, layout, flag, route, tmp_path):
    flags, settings = family(megatron, kind)
    folder = source = hub.saved(tmp_path / "hf", kind, **settings)
    if route == "reshape":
        folder, (tp, pp, _) = tmp_path / "new", layout
        options = {
            "names": "megatron" if flag else "megatron-pipeline",
            "tp": tp,
            "pp": pp,
            "padded_vocab_size": PADDED,
        }
        result = unickpt.reshape(source, folder / "step", qkv="interleaved" if megatron.is_old else "blocks", **options)
        flags = result.advice[0].partition(": ")[2]
    reports = megatron.resume(
        f"{flags} {flag}", layout, folder, "--finetune", with_plugin=route == "plugin", bf16=False
    )
    assert_starts_as(reports, hub.load(source), layout[0])


def test_a_family_of_ones_own(megatron, tmp_path):
    family(megatron, "llama")
    rope = {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "rope_type": "default"}
    source = hub.saved(tmp_path / "hf", "gpt_neox", use_parallel_residual=False, rope_parameters=rope)
    options = {"names": "megatron", "qkv": "interleaved", "tp": 2, "family": CONFIGS / "gpt-neox-family.toml"}
    flags = unickpt.reshape(source, tmp_path / "new/step", padded_vocab_size=PADDED, **options).advice[0]
    reports = megatron.resume(flags.partition(": ")[2], (2, 1, 1), tmp_path / "new", "--finetune", bf16=False)
    assert_starts_as(reports, hub.load(source), 2)


def test_a_job_with_other_heads_is_told_the_models_flags(megatron, tmp_path):
    source = hub.saved(tmp_path, "gpt2", n_layer=4, n_head=2)
    error = megatron.resume("", (1, 1, 1), source, "--finetune", with_plugin=True, may_fail=True)
    assert "num_attention_heads is 4, and the model's 2" in error and "--num-attention-heads 2" in error


@pytest.mark.parametrize("route", ["plugin", "reshape", "convert"])
@pytest.mark.parametrize("to_pipeline", [False, True])
@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_a_run_goes_on_with_or_without_a_pipeline(megatron, model, to_pipeline, route, tmp_path):
    sides = [(megatron.models[model], (2, 2, 1)), (f"{megatron.models[model]} {NO_PIPELINE}", (1, 1, 2))]
    (source, before), (target, after) = sides[::-1] if to_pipeline else sides
    folder, original = megatron.original(source, before)
    names = "megatron-pipeline" if to_pipeline else "megatron"
    if route == "reshape":
        tp, pp, dp = after
        unickpt.reshape(folder, tmp_path / "step", names=names, tp=tp, pp=pp, dp=dp, padded_vocab_size=PADDED)
    elif route == "convert":
        unickpt.convert(folder, tmp_path / "step", names=names)
    flags = [] if route == "reshape" else ["--universal-checkpoint"]
    resumed = megatron.resume(
        target, after, folder if route == "plugin" else tmp_path, *flags, with_plugin=route == "plugin"
    )
    assert_goes_on(resumed, original, after)


def go_on(engine, steps):
    """As Megatron does: on its batches, with its clipping, and with the padding in the softmax."""
    losses = []
    for _ in range(steps):
        batch = SAMPLES[engine.global_steps * BATCH :][:BATCH]
        engine.backward(loss := cross_entropy(engine(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()))
        engine.step()
        losses.append(loss.item())
    return losses


def transformers_job(kind, settings, seed):
    """One rank with Megatron's batch. Its optimizer is the one that Megatron takes on a CPU."""
    model = hub.build(kind, seed, vocab_size=PADDED, **settings)
    constant = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)  # noqa: E731
    return hub.engine(
        model, 1, constant, torch.optim.Adam, {"train_micro_batch_size_per_gpu": BATCH, "gradient_clipping": 1.0}
    )


def losses_of(reports):
    return [step["loss"] for number, step in reports[-1].items() if int(number) > SAVED_AT]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_megatron_run_goes_on_in_transformers(megatron, kind):
    flags, settings = family(megatron, kind)
    folder, original = megatron.original(flags, (2, 2, 1), CONSTANT_RATE, bf16=False)

    def work():
        unickpt.load(engine := transformers_job(kind, settings, seed=3), folder)
        return hub.logits(engine, SAMPLES[SAVED_AT * BATCH :][:2, :-1]).numpy(), go_on(engine, STEPS - SAVED_AT)

    hub.build(kind)
    logits, losses = launch(1, work)[0]
    torch.testing.assert_close(torch.from_numpy(logits), logits_at(original, SAVED_AT + 1, 2), atol=1e-4, rtol=0)
    assert losses == pytest.approx(losses_of(original), abs=1e-4)


@pytest.mark.parametrize("route", ["plugin", "reshape"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_transformers_run_goes_on_in_megatron(megatron, kind, route, tmp_path):
    flags, settings = family(megatron, kind)

    def work():
        go_on(engine := transformers_job(kind, settings, seed=1), SAVED_AT)
        engine.save_checkpoint(tmp_path / "run")
        return go_on(engine, STEPS - SAVED_AT)

    base = hub.saved(tmp_path / "base", kind, vocab_size=PADDED, **settings)
    expected, folder, more = launch(1, work)[0], tmp_path / "run", []
    if route == "reshape":
        options = {"names": "megatron-pipeline", "base": base, "tp": 2, "pp": 2, "padded_vocab_size": PADDED}
        result = unickpt.reshape(
            folder, tmp_path / "new/step", qkv="interleaved" if megatron.is_old else "blocks", **options
        )
        folder, more = tmp_path / "new", ["--no-load-rng", "--override-opt_param-scheduler"]
        assert all(flag in result.advice[-1] for flag in more)
    resumed = megatron.resume(flags, (2, 2, 1), folder, CONSTANT_RATE, *more, with_plugin=route == "plugin", bf16=False)
    assert resumed[-1][str(SAVED_AT + 1)]["samples"] == SAVED_AT * BATCH
    assert losses_of(resumed) == pytest.approx(expected, abs=1e-4)
