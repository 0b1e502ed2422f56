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


def muon_beside_adamw(seed, reverse=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    matrices, vectors = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(vectors, lr=3e-4)][:: -1 if reverse else 1]
    return model, optimizers, [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 0.9**step) for each in optimizers]


def one_step(model, optimizers, schedulers):
    model.zero_grad()
    model(torch.ones(4)).square().sum().backward()
    for each in (*optimizers, *schedulers):
        each.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def save_as_lightning(path, model, optimizers, schedulers):
    states = [[each.state_dict() for each in kind] for kind in (optimizers, schedulers)]
    torch.save({"state_dict": model.state_dict(), "optimizer_states": states[0], "lr_schedulers": states[1]}, path)


def test_two_optimizers_of_square_matrices_and_their_schedulers_may_come_in_another_order(tmp_path):
    def work():
        one_step(*(old := muon_beside_adamw(1)))
        save_as_lightning(tmp_path / "run.ckpt", *old)
        new = model, optimizers, schedulers = muon_beside_adamw(2, reverse=True)
        unickpt.load(model, tmp_path / "run.ckpt", optimizer=optimizers, lr_scheduler=schedulers)
        return [one_step(*new).equal(one_step(*old)) for _ in range(2)]

    assert launch(1, work, join=False) == [[True, True]]


def test_lightnings_file_keeps_two_optimizers_apart(tmp_path):
    def work():
        one_step(*(old := muon_beside_adamw(1)))
        save_as_lightning(tmp_path / "run.ckpt", *old)
        saved = torch.load(unickpt.convert(tmp_path / "run.ckpt", tmp_path / "new.ckpt", to="lightning"))
        new = model, optimizers, schedulers = muon_beside_adamw(2)
        model.load_state_dict(saved["state_dict"])
        states = [*saved["optimizer_states"], *saved["lr_schedulers"]]
        for each, state in zip([*optimizers, *schedulers], states, strict=True):
            each.load_state_dict(state)
        return one_step(*new).equal(one_step(*old))

    assert launch(1, work, join=False) == [True]


def scheduled(optimizer=torch.optim.AdamW, scheduler="StepLR", dtype=None):
    made = optimizer((model := nn.Linear(4, 3, dtype=dtype)).parameters(), lr=0.5)
    arguments = {"StepLR": (2, 0.1), "ExponentialLR": (0.99,)}[scheduler]
    return model, made, getattr(torch.optim.lr_scheduler, scheduler)(made, *arguments)


def after_four_steps(path, **kinds):
    model, optimizer, scheduler = scheduled(**kinds)
    for _ in range(4):
        model(torch.ones(4, dtype=model.weight.dtype)).abs().sum().backward()
        optimizer.step()
        scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    torch.save({key: each.state_dict() for key, each in parts.items()}, path)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_fresh_optimizer_gets_the_rate_of_the_restored_schedule(is_given, tmp_path):
    def work():
        after_four_steps(tmp_path / "run.pt")
        model, optimizer, scheduler = scheduled()
        options = {"optimizer": optimizer, "load_optimizer_states": False} if is_given else {}
        unickpt.load(model, tmp_path / "run.pt", lr_scheduler=scheduler, **options)
        return optimizer.param_groups[0]["lr"]

    assert launch(1, work, join=False) == [pytest.approx(0.005)]


def test_another_kind_of_scheduler_keeps_its_own_settings(tmp_path, caplog):
    def work():
        after_four_steps(tmp_path / "run.pt")
        model, optimizer, scheduler = scheduled(scheduler="ExponentialLR")
        unickpt.load(model, tmp_path / "run.pt", optimizer=optimizer, lr_scheduler=scheduler)
        return scheduler.gamma, scheduler.last_epoch, "not of the job's kind" in caplog.text

    assert launch(1, work, join=False) == [(0.99, 4, True)]


@pytest.mark.parametrize(
    ("saved_by", "dtype", "cause"),
    [(torch.optim.SGD, None, "dampening"), (torch.optim.AdamW, torch.complex64, "complex64")],
)
def test_what_adam_cannot_go_on_from_is_refused(saved_by, dtype, cause, tmp_path):
    def work():
        after_four_steps(tmp_path / "run.pt", optimizer=saved_by, dtype=dtype)
        model, optimizer, _ = scheduled(dtype=dtype)
        with pytest.raises(unickpt.UnickptError, match=cause):
            unickpt.load(model, tmp_path / "run.pt", optimizer=optimizer)
        return len(optimizer.state)

    assert launch(1, work, join=False) == [0]
