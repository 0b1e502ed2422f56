"""What real DeepSpeed saves, against the live job's own state."""

import numpy as np
import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import Job, assert_reads_as
from tools.ranks import deepspeed, launch, torch

STATEFUL = ("frozen", "extra")
JOBS = [
    Job(dp=4, stage=3, dtype="bf16", features=STATEFUL, zero={"zero_hpz_partition_size": 2}),
    Job(
        dp=3,
        stage=2,
        dtype="bf16",
        features=STATEFUL,
        zero={"round_robin_gradients": True, "parameter_alignment": True},
    ),
    Job(stage=2, dtype="bf16", features=STATEFUL, config={"checkpoint": {"checkpoint_serialization": False}}),
    Job(stage=3, dtype="fp16", optimizer="nadam"),
    Job(optimizer="rmsprop"),
    Job(optimizer="plain sgd"),
    Job("gpt", tp=2, pp=2, dp=2, dtype="bf16opt", features=("frozen",)),
    Job("gpt", tp=2, pp=2, dp=2, stage=0, dtype="bf16"),
    Job("moe", dp=4, ep=2, stage=2, features=("frozen",)),
    Job("moe", dp=4, ep=2, dtype="bf16opt"),
    Job("moe", dp=4, ep=2, stage=2, config={"use_data_before_expert_parallelism": True}),
    Job("moe", dp=4, ep=2, stage=2, zero={"elastic_checkpoint": True}),
    Job("llama", tp=2, stage=3),
    Job("mixtral", dp=4, ep=2, stage=2),
    Job("mixtral", dp=4, ep=2, stage=3),
    Job("mixtral", dp=2, tp=2, ep=2, stage=1),
]


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_source_and_output_hold_the_jobs_state(job, original, tmp_path):
    run = original(job)
    output = unickpt.convert(run.folder, tmp_path / "out", to="universal", rules=job.rules)
    for checkpoint in (unickpt.open(run.folder, rules=job.rules), unickpt.open(output)):
        assert_reads_as(checkpoint, run.before)
        assert (checkpoint.layout.tp, checkpoint.layout.pp, checkpoint.layout.dp, checkpoint.layout.ep) == (
            job.tp,
            job.pp,
            job.dp,
            job.ep,
        )
        assert checkpoint.client_state == jobs.CLIENT_STATE
        assert [checkpoint.optimizer_step] == run.before.state["steps"]
        if "extra" in job.features:
            assert checkpoint.extra_state["first._extra_state"]["history"].tolist() == [0, 1, 2]
    assert unickpt.diff(run.folder, output, rules=job.rules).same
    assert unickpt.verify(run.folder, rules=job.rules).problems == []


def test_each_zero3_rank_keeps_its_own_client_state(tmp_path):
    jobs.uninterrupted(Job(stage=3), tmp_path, client_state=lambda: {"rank": torch.distributed.get_rank()})
    output = unickpt.convert(tmp_path, to="universal")
    assert torch.load(f"{output.destination}/ranks/mp_0_dp_1.pt") == {"rank": 1}


def test_frozen_parameters_that_were_left_out_are_reported(tmp_path, cli):
    jobs.uninterrupted(Job(stage=3, features=("frozen",)), tmp_path, exclude_frozen_parameters=True)
    assert "middle.weight" not in unickpt.open(tmp_path)
    assert "exclude_frozen_parameters" in cli("inspect", tmp_path)[1]


class Factored(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            self.state[group["params"][0]]["row_means"] = torch.ones(5)
        super().step()


class Quantised(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            self.state[group["params"][0]]["codes"] = torch.ones_like(group["params"][0], dtype=torch.uint8)
        super().step()


@pytest.mark.parametrize(("optimizer", "state"), [(Factored, "row_means"), (Quantised, "codes")])
def test_states_that_are_not_element_wise_are_refused_but_the_weights_can_be_had(
    optimizer, state, tmp_path, monkeypatch
):
    monkeypatch.setitem(jobs.OPTIMIZERS, "odd", optimizer)
    run = jobs.uninterrupted(Job(optimizer="odd"), tmp_path / "saved")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=f"{state}.*--weights-only"):
        unickpt.convert(run.folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    output = unickpt.open(unickpt.convert(run.folder, tmp_path / "out", weights_only=True))
    np.testing.assert_array_equal(output.read("last.weight"), run.before.tensors["last.weight", "fp32"])


class TiedWithBias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(torch.randn(9, 6)), torch.nn.Parameter(torch.zeros(9))

    def forward(self, x):
        return x @ self.weight.T + self.bias if x.is_floating_point() else self.weight[x]


def test_a_tied_modules_own_bias_is_taken_from_the_stage_that_trains_it(tmp_path):
    """The frozen layer has the tied module's shapes, and must not be taken for it."""

    def work():
        from deepspeed.pipe import PipelineModule, TiedLayerSpec

        tied, frozen = TiedLayerSpec("embed", TiedWithBias), torch.nn.Linear(6, 9).requires_grad_(False)
        layers = [tied, frozen, torch.relu, torch.nn.Linear(9, 6), torch.nn.Linear(6, 6), tied]
        model = PipelineModule(layers, num_stages=2, loss_fn=torch.nn.CrossEntropyLoss(), partition_method="uniform")
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=Job().ds_config())[0]
        engine.train_batch(iter([(torch.arange(4), torch.arange(4))]))
        engine.save_checkpoint(str(tmp_path))
        return model.tied_modules.embed.bias.detach().numpy(), frozen.weight.numpy()

    (untrained, frozen), (trained, _) = launch(2, work)
    assert trained.all() and not untrained.any()
    checkpoint = unickpt.open(tmp_path)
    np.testing.assert_array_equal(checkpoint.read("tied_modules.embed.bias"), trained)
    np.testing.assert_array_equal(checkpoint.read("1.weight"), frozen)
    assert checkpoint.aliases["5.weight"] == checkpoint.aliases["0.weight"] == "tied_modules.embed.weight"
