"""Small facts that a resume rests on, each from reader to writer."""

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

import unickpt
from tests.support.paths import sample
from tools.ranks import launch, torch


def saved_by_torch(path, steps, change=lambda state: None):
    """Equal layers, each stepped as often as given. One that is never stepped is frozen."""
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False).requires_grad_(count > 0) for count in steps))
    optimizer = torch.optim.AdamW([pair for pair in model.named_parameters() if pair[1].requires_grad])
    for step in range(max(steps)):
        for layer, count in zip(model, steps, strict=True):
            layer.weight.grad = torch.ones(3, 3) if step < count else None
        optimizer.step()
    state = {"model": {name: torch.ones(3, 3) for name in model.state_dict()}, "optim": optimizer.state_dict()}
    change(state)
    torch.save(state, path)
    return path


@pytest.mark.parametrize(("steps", "aliases"), [((2, 0), {"1.weight": "0.weight"}), ((2, 2, 0), {})], ids=str)
def test_a_frozen_matrix_is_tied_only_to_the_one_that_equals_it(steps, aliases, tmp_path):
    assert unickpt.open(saved_by_torch(tmp_path / "run.pt", steps)).aliases == aliases


@pytest.mark.parametrize(("in_group", "expected"), [(1, 4), (9, 9)])
def test_of_a_step_in_the_group_and_one_in_the_state_the_larger_holds(in_group, expected, tmp_path):
    path = saved_by_torch(
        tmp_path / "run.pt", (4, 4), lambda state: state["optim"]["param_groups"][0].update(step=in_group)
    )
    assert unickpt.open(path).optimizer_step == expected


def test_a_run_without_counters_gets_its_optimizers_latest_step(tmp_path):
    path = saved_by_torch(tmp_path / "run.pt", (2, 5))
    assert unickpt.open(unickpt.reshape(path, tmp_path / "new/step", zero_stage=2)).global_steps == 5
    unickpt.convert(path, tmp_path / "universal", for_deepspeed="0.20.3")
    for_zero3 = torch.load(tmp_path / "universal/zero/optimizer_state.pt")["optimizer_state_dict"]
    assert for_zero3["state"][0]["step"] == 5


def test_a_job_that_moves_to_fp16_starts_at_its_own_loss_scale(tmp_path):
    config = {"fp16": {"enabled": True, "initial_scale_power": 9, "loss_scale_window": 70}}
    scaler = unickpt.open(
        unickpt.reshape(sample("ds0.20-zero1-bf16-dp11"), tmp_path / "step", ds_config=config)
    ).loss_scaler
    assert (scaler["cur_scale"], scaler["scale_window"], scaler["dynamic"]) == (512, 70, True)


def test_exported_moments_lose_their_padding_as_the_weights_do(tmp_path):
    unickpt.convert(sample("megatron-gpt-bf16-tp2pp2dp2"), tmp_path / "run.pt", to="torch", with_optimizer=True)
    model, optimizer = (torch.load(tmp_path / name, weights_only=False) for name in ("run.pt", "run_optimizer.pt"))
    for group in optimizer["param_groups"]:
        for number, name in zip(group["params"], group["param_names"], strict=True):
            assert optimizer["state"][number]["exp_avg"].shape == model[name].shape


def test_replicas_in_several_ranks_files_count_once(tmp_path):
    def work():
        weight = distribute_tensor(torch.arange(6.0).view(2, 3), init_device_mesh("cpu", (2,)), [Replicate()])
        torch.save({"weight": weight}, tmp_path / f"rank{torch.distributed.get_rank()}.pt")

    launch(2, work)
    assert unickpt.open(tmp_path).read("weight").tolist() == [[0, 1, 2], [3, 4, 5]]
