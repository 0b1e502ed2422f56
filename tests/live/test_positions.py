"""Optimizers that were saved by position get their names from the model's file or the job's groups, or not at all."""

import numpy as np
import pytest
from safetensors.torch import save_file

import unickpt
from tools.ranks import launch, torch
from unickpt import UnsupportedCheckpointError

nn = torch.nn


def twins():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def stepped(model, groups):
    optimizer = torch.optim.AdamW(groups)
    model(torch.randn(5, 4)).square().mean().backward()
    optimizer.step()
    return optimizer


def by_layer(model, order=(0, 1, 2)):
    return [{"params": list(model[at].parameters()), "lr": 0.1 * (1 + at)} for at in order]


def moments(model, optimizer):
    return {name: optimizer.state[p]["exp_avg"].numpy() for name, p in model.named_parameters()}


def saved(folder, groups, as_safetensors=False):
    def work():
        optimizer = stepped(model := twins(), groups(model))
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        save_file(model.state_dict(), folder / "model.safetensors") if as_safetensors else torch.save(
            model.state_dict(), folder / "model.pt"
        )
        return moments(model, optimizer)

    return launch(1, work, join=False)[0]


def loaded(folder, groups):
    def work():
        optimizer = torch.optim.AdamW(groups(model := twins()))
        try:
            assert "optim" not in unickpt.load(model, folder, optimizer=optimizer)[1]
        except UnsupportedCheckpointError as error:
            return str(error)
        return moments(model, optimizer)

    return launch(1, work, join=False)[0]


def test_the_order_of_the_file_names_it_past_buffers_of_the_same_shape(tmp_path):
    expected = saved(tmp_path, nn.Module.parameters)
    checkpoint = unickpt.open(tmp_path)
    np.testing.assert_equal({name: checkpoint.read(name, "exp_avg") for name in expected}, expected)
    assert checkpoint.warnings == [] and checkpoint.info("1.running_mean").role == "buffer"


@pytest.mark.parametrize(
    ("groups", "as_safetensors", "cause"),
    [(by_layer, False, "more than one match"), (nn.Module.parameters, True, "keeps no order")],
)
def test_what_the_file_leaves_open_the_jobs_groups_tell(groups, as_safetensors, cause, tmp_path):
    expected = saved(tmp_path, groups, as_safetensors)
    checkpoint = unickpt.open(tmp_path)
    assert cause in checkpoint.warnings[0] and "exp_avg" not in checkpoint.info("0.weight").states
    np.testing.assert_equal(loaded(tmp_path, groups), expected)


def test_other_groups_go_by_the_order_of_the_module(tmp_path):
    def by_decay(model):
        return [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]

    expected = saved(tmp_path, by_decay, as_safetensors=True)
    np.testing.assert_equal(loaded(tmp_path, nn.Module.parameters), expected)


@pytest.mark.parametrize(
    ("groups", "others"),
    [
        (by_layer, nn.Module.parameters),
        (by_layer, lambda model: by_layer(model, (2, 1, 0))),
        (nn.Module.parameters, lambda model: [p for at in (2, 1, 0) for p in model[at].parameters()]),
    ],
)
def test_more_than_one_match_is_refused(groups, others, tmp_path):
    saved(tmp_path, groups)
    assert "more than one match fits" in loaded(tmp_path, others)


def test_another_models_optimizer_stays_in_the_client_state(tmp_path):
    def work():
        model, critic = twins(), nn.Linear(4, 3)
        optimizers = stepped(model, by_layer(model)), stepped(critic, critic.parameters())
        states = {"critic": critic.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}
        torch.save({"model": model.state_dict()} | states, tmp_path / "both.pt")
        optimizer = torch.optim.AdamW(by_layer(other := twins()))
        own, critics = unickpt.load(other, tmp_path / "both.pt", optimizer=optimizer)[1]["optimizers"]
        np.testing.assert_equal(moments(other, optimizer), moments(model, optimizers[0]))
        assert own is None and torch.equal(
            critics["state"][0]["exp_avg"], optimizers[1].state[critic.weight]["exp_avg"]
        )

    launch(1, work, join=False)
