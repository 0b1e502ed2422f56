import numpy as np
import pytest

import unickpt
from tests.support.jobs import Job
from tools import synthetic
from tools.ranks import deepspeed, launch, torch

# At 130 ranks a partition has 10 elements: "across_9_to_11" is at 95 to 115, "across_99_to_101" at 995 to 1015.
SHAPES = {"a": (5, 19), "across_9_to_11": (4, 5), "b": (880,), "across_99_to_101": (20,), "c": (11, 25), "tiny": ()}


@pytest.mark.parametrize("stage", [1, 3])
def test_130_ranks_are_ordered_as_numbers(stage, tmp_path):
    values = synthetic.random_values(SHAPES)
    output = unickpt.convert(synthetic.write(tmp_path, SHAPES, values, dp=130, stage=stage))
    for name in SHAPES:
        for state in synthetic.STATES:
            assert torch.equal(
                torch.load(f"{output.destination}/zero/{name}/{state}.pt")["param"], values(name, state, 0)
            )


def test_more_than_100_model_parallel_ranks_are_ordered_as_numbers(tmp_path):
    values = synthetic.random_values({"w": (3, 2)})
    info = {"parameter_with_row_parallelism_patterns": ["w"]}
    checkpoint = unickpt.open(
        synthetic.write(tmp_path, {"w": (3, 2)}, values, dp=1, tp=102, universal_checkpoint_info=info)
    )
    np.testing.assert_array_equal(
        checkpoint.read("w"), torch.cat([values("w", "fp32", rank) for rank in range(102)], dim=1)
    )


@pytest.mark.parametrize("stage", [1, 3])
def test_synthetic_checkpoints_are_what_deepspeed_loads(stage, tmp_path):
    values = synthetic.random_values(SHAPES)
    synthetic.write(tmp_path, SHAPES, values, dp=3, stage=stage)

    def work():
        model = torch.nn.Module()
        for name, shape in SHAPES.items():
            model.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))
        config = Job(stage=stage, dtype="bf16").ds_config()
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        engine.load_checkpoint(str(tmp_path))
        for name, parameter in model.named_parameters():
            assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(parameter), values(name, "fp32", 0))

    launch(3, work)
