"""What a sample's job held at its save, and the checks of a consumer's live state against it."""

from dataclasses import dataclass, field

import numpy as np

from tools.ranks import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "bf16opt": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Truth:
    """None is what the sample does not have. A model that transformers has goes by its names there."""

    tensors: dict  # by (name, state)
    options: dict = field(default_factory=dict)  # of each trained name's group
    optimizer_step: int | None = None
    steps: int | None = None
    samples: int | None = None
    schedule: int | None = None  # the scheduler's position
    loss_scale: float | None = None
    calls: dict = field(default_factory=dict)  # the counter in each extra state
    tokens: torch.Tensor | None = None
    logits: torch.Tensor | None = None

    @property
    def weights(self):
        return {name: values for (name, state), values in self.tensors.items() if state in ("fp32", "value")}

    @property
    def counts(self):
        """The steps and samples that a Megatron continues from. A run without counts is given a batch of 4."""
        steps = self.steps or self.optimizer_step
        return steps, self.samples or 4 * steps


def rounded(values, dtype):
    values = np.asarray(values)
    if values.dtype.kind in "biu":
        return values
    return torch.tensor(values.astype(np.float32)).to(DTYPES[dtype]).float().numpy()


def assert_weights(found, truth, dtype="fp32"):
    """The weights that the model computes with."""
    assert found.keys() == truth.weights.keys()
    for name, expected in truth.weights.items():
        # A buffer may stay in fp32 in a 16-bit model.
        np.testing.assert_array_equal(rounded(found[name], dtype), rounded(expected, dtype), err_msg=name, strict=True)


def assert_logits(found, truth, dtype="fp32"):
    tolerance = 1e-4 if dtype == "fp32" else 0.1 * float(truth.logits.abs().max())
    torch.testing.assert_close(torch.as_tensor(found), truth.logits, atol=tolerance, rtol=0)


def assert_states(found, truth):
    """Masters and moments, bit for bit."""
    expected = {key: values for key, values in truth.tensors.items() if key[1] != "value"}
    assert {key for key in found if key[1] != "value"} == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(found[key], values, err_msg=str(key), strict=True)


def assert_stepped(before, after, truth, speed=1):
    """The further step was Adam's next: from the loaded moments, with the saved betas and the count that follows."""
    for name, options in truth.options.items():
        if (name, "exp_avg_sq") not in before:
            assert not np.array_equal(after[name, "fp32"], before[name, "fp32"]), name
            continue
        (first, second), step, lr = options["betas"], truth.optimizer_step + 1, speed * options["lr"]
        old, new = (
            [side[name, state].astype(np.float64) for state in ("fp32", "exp_avg", "exp_avg_sq")]
            for side in (before, after)
        )
        gradient = (new[1] - first * old[1]) / (1 - first)
        square = second * old[2] + (1 - second) * gradient**2
        np.testing.assert_allclose(new[2], square, rtol=1e-3, atol=1e-20, err_msg=f"{name}: second moment")
        root = np.sqrt(after.get((name, "max_exp_avg_sq"), new[2]) / (1 - second**step))
        expected = old[0] - lr * new[1] / (1 - first**step) / (root + options["eps"])
        # Adam decays through the gradient, and AdamW beside it.
        decayed = expected - lr * options["weight_decay"] * old[0]
        gap = np.minimum(abs(new[0] - expected), abs(new[0] - decayed))
        assert (gap <= 1e-3 * lr + 3e-7 * abs(old[0])).all(), f"{name}: is off by {gap.max():.1e} after a step"


def assert_megatron_resumed(reports, before, after, truth, has_own_schedule):
    """A report has a rank's counts and loss scale, and its groups' (rate, decay, step) before and after the step."""
    assert_states(before, truth)
    assert reports[0]["counts"] == truth.counts, f"the counts: {reports[0]['counts']}, and were {truth.counts}"
    assert reports[0]["loss scale"] in (None, truth.loss_scale), "the loss scale"
    saved = {(each["lr"], each["weight_decay"] * each.get("wd_mult", 1)) for each in truth.options.values()}
    speeds = []
    for at, when in enumerate(("before", "after")):
        groups = {group for report in reports for group in report["groups"][at]}
        assert {step for *_, step in groups} == {truth.optimizer_step + at}, f"the optimizer's step {when}: {groups}"
        assert {decay for _, decay, _ in groups} == {decay for _, decay in saved}, f"the decay {when}: {groups}"
        # After another trainer the schedule is the job's own, which leaves the groups' rates in proportion.
        ratios = [rate / old for rate, decay, _ in groups for old, same in saved if same == decay]
        np.testing.assert_allclose(ratios, ratios[0], err_msg=f"the rates {when}: {groups}, and were {saved}")
        speeds.append(ratios[0])
    assert speeds[0] > 0.1 if has_own_schedule else abs(speeds[0] - 1) < 1e-6, "the rate"
    assert_stepped(before, after, truth, speeds[0])


def assert_resumed(before, after, truth):
    """Snapshots from just after the load, and after a further step."""
    assert_states(before.tensors, truth)
    for name, options in truth.options.items():
        for key in ("lr", "weight_decay"):
            assert before.options[name][key] == options[key], f"{name}: {key}"
    if truth.optimizer_step is not None:
        steps = before.state["steps"], after.state["steps"]
        assert steps == ([truth.optimizer_step], [truth.optimizer_step + 1]), f"the optimizer's step: {steps}"
    assert_stepped(before.tensors, after.tensors, truth)
