"""Modules with `load_state_dict` hooks, and engines that only DeepSpeed's own load understands."""

import pytest

import unickpt
from tests.support.files import flip_data_bit, tag_of
from tools.ranks import deepspeed, launch, torch

nn = torch.nn


def model(*names):
    """Layers of one shape, so that only their names tell them apart."""
    layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})
    layers.forward = lambda x: layers[names[1]](layers[names[0]](x).tanh())
    return layers


def engine_of(module, stage, more=()):
    optimizer = torch.optim.AdamW([*module.parameters(), *more], lr=0.05)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def train(engine, steps=3):
    for _ in range(steps):
        x = torch.randn(4, 6, generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(loss := (engine(x) - x).square().mean())
        engine.step()
    return loss.item()


def saved(folder, make, world=2):
    """The loss that the uninterrupted run reaches."""

    def work():
        torch.manual_seed(1)
        train(engine := make())
        engine.save_checkpoint(str(folder))
        return train(engine)

    return launch(world, work)[0]


def resumed(folder, make, world=2, load=unickpt.load):
    def work():
        torch.manual_seed(2)
        try:
            load(engine := make(), str(folder))
        except unickpt.UnickptError as error:
            return error
        return train(engine)

    return launch(world, work)[0]


def move(entries, prefix, **names):
    taken = {key: entries.pop(key) for key in list(entries) if key[len(prefix) :].split(".")[0] in names}
    for key, value in taken.items():
        old, rest = key[len(prefix) :].split(".")
        entries[f"{prefix}{names[old]}.{rest}"] = value.clone()


def with_pre_hook(module, **names):
    module.register_load_state_dict_pre_hook(lambda _, entries, prefix, *rest: move(entries, prefix, **names))
    return module


class Overriding(nn.ModuleDict):
    def _load_from_state_dict(self, entries, prefix, *rest):
        move(entries, prefix, a="new")
        super()._load_from_state_dict(entries, prefix, *rest)


def overriding():
    module = model("new", "b")
    module.__class__ = Overriding
    return module


RENAMING = {
    "hook": lambda: with_pre_hook(model("new", "b"), a="new"),
    "swap": lambda: with_pre_hook(model("b", "a"), a="b", b="a"),
    "override": overriding,
}


@pytest.mark.parametrize(("kind", "stage"), [("hook", 0), ("hook", 2), ("swap", 0), ("swap", 3), ("override", 1)])
def test_renamed_keys_go_where_deepspeed_puts_them(kind, stage, tmp_path):
    expected = saved(tmp_path, lambda: engine_of(model("a", "b"), stage))
    make = lambda: engine_of(RENAMING[kind](), stage)  # noqa: E731
    assert resumed(tmp_path, make, load=deepspeed.DeepSpeedEngine.load_checkpoint) == expected
    assert resumed(tmp_path, make) == expected
    assert resumed(tmp_path, make, world=1) == pytest.approx(expected, rel=1e-5)


def test_a_hook_sees_the_version_that_was_saved(tmp_path):
    def versioned():
        module = model("a", "b")
        module._version = 2
        module._register_load_state_dict_pre_hook(
            lambda entries, prefix, metadata, *rest: (
                metadata.get("version", 1) < 2 and move(entries, prefix, a="b", b="a")
            )
        )
        return engine_of(module, 2)

    expected = saved(tmp_path / "saved", versioned)
    unickpt.convert(tmp_path / "saved", tmp_path / "universal/step3")
    unickpt.reshape(tmp_path / "universal", tmp_path / "new/step3")
    assert resumed(tmp_path / "saved", versioned) == resumed(tmp_path / "new", versioned) == expected


def test_hooks_can_drop_a_key_supply_a_buffer_excuse_one_and_see_the_loaded_weights(tmp_path):
    def old():
        module = model("a", "b")
        module.register_buffer("obsolete", torch.ones(3))
        return engine_of(module, 2)

    def upgrade(_, entries, *rest):
        entries["doubled"] = entries.pop("obsolete") * 2

    def after(module, keys):
        keys.missing_keys.remove("optional")
        module.seen = module.a.weight.sum().item()

    def work():
        module = model("a", "b")
        module.register_buffer("doubled", torch.zeros(3))
        module.register_buffer("optional", torch.zeros(3))
        module.register_load_state_dict_pre_hook(upgrade)
        module.register_load_state_dict_post_hook(after)
        unickpt.load(engine_of(module, 2), tmp_path)
        return module.doubled.tolist(), module.seen

    saved(tmp_path, old)
    doubled, seen = launch(1, work)[0]
    assert doubled == [2, 2, 2] and seen == pytest.approx(unickpt.open(tmp_path).read("a.weight").sum(), abs=1e-5)


def halving():
    def halve(_, entries, *rest):
        entries["a.weight"] = entries["a.weight"] / 2

    module = model("a", "b")
    module.register_load_state_dict_pre_hook(halve)
    return module


def test_a_hook_that_computes_weights_is_left_to_deepspeed_or_refused(tmp_path):
    saved(tmp_path, lambda: engine_of(model("a", "b"), 0))
    make = lambda: engine_of(halving(), 0)  # noqa: E731
    assert resumed(tmp_path, make) == resumed(tmp_path, make, load=deepspeed.DeepSpeedEngine.load_checkpoint)
    error = resumed(tmp_path, lambda: engine_of(halving(), 2))
    assert isinstance(error, unickpt.UnsupportedEngineError) and "a.weight" in str(error)


def with_a_parameter_outside_the_module():
    return engine_of(model("a", "b"), 0, more=[nn.Parameter(torch.ones(2))])


def test_an_engine_that_is_not_understood_resumes_on_its_own_layout_after_the_checks(tmp_path):
    assert isinstance(resumed(tmp_path, with_a_parameter_outside_the_module), float)  # there is no checkpoint yet
    expected = saved(tmp_path, with_a_parameter_outside_the_module)
    assert resumed(tmp_path, with_a_parameter_outside_the_module) == expected
    flip_data_bit(tag_of(tmp_path) / "mp_rank_00_model_states.pt")
    assert "CRC-32" in str(resumed(tmp_path, with_a_parameter_outside_the_module))


class Unknown:
    pass


def test_deepspeed_gets_no_file_that_is_not_trusted(tmp_path):
    launch(
        1, lambda: with_a_parameter_outside_the_module().save_checkpoint(str(tmp_path), client_state={"a": Unknown()})
    )
    error = resumed(tmp_path, with_a_parameter_outside_the_module)
    assert isinstance(error, unickpt.UnsafeCheckpointError) and "Unknown" in str(error)


def test_deepspeed_gets_no_shards_of_parameters_in_another_order(tmp_path, monkeypatch):
    expected = saved(tmp_path, lambda: engine_of(model("a", "b"), 2))
    monkeypatch.setattr("unickpt.live.adapters.deepspeed.engine.find_partitions", lambda *_: {}["a new attribute"])
    assert resumed(tmp_path, lambda: engine_of(model("a", "b"), 2)) == expected
    assert isinstance(resumed(tmp_path, lambda: engine_of(model("b", "a"), 2)), unickpt.UnsupportedEngineError)
    assert isinstance(resumed(tmp_path, lambda: engine_of(model("a", "b"), 2), 1), unickpt.UnsupportedEngineError)


def doubling_in_place(module):
    module.register_load_state_dict_pre_hook(lambda _, entries, *rest: entries["a.weight"].data.mul_(2))


def replacing_data(module):
    def hook(_, entries, *rest):
        entries["a.weight"].data = entries["a.weight"].data.t().contiguous()

    module.register_load_state_dict_pre_hook(hook)


def looking_at_values(module):
    def hook(_, entries, *rest):
        assert torch.isfinite(entries["a.weight"]).all()
        move(entries, "", a="b", b="a")

    module.register_load_state_dict_pre_hook(hook)


def keeping_a_copy(module):
    forward, module.anchor = module.forward, torch.zeros(6, 6)
    module.forward = lambda x: forward(x) + module.anchor[0]
    module.register_load_state_dict_pre_hook(
        lambda _, entries, *rest: setattr(module, "anchor", entries["a.weight"] + 0)
    )


@pytest.mark.parametrize(
    ("add_hook", "is_movable"),
    [(doubling_in_place, False), (replacing_data, False), (looking_at_values, True), (keeping_a_copy, True)],
)
def test_hooks_that_do_more_than_rename_take_effect_or_are_refused(add_hook, is_movable, tmp_path):
    def make(stage=0):
        add_hook(module := model("a", "b"))
        return engine_of(module, stage)

    unhooked = saved(tmp_path, lambda: engine_of(model("a", "b"), 0), world=1)
    assert (
        resumed(tmp_path, make, 1) == resumed(tmp_path, make, 1, deepspeed.DeepSpeedEngine.load_checkpoint) != unhooked
    )
    outcome = resumed(tmp_path, lambda: make(stage=2), 1)
    assert outcome == pytest.approx(resumed(tmp_path, make, 1)) or not is_movable
    assert isinstance(outcome, float if is_movable else unickpt.UnsupportedEngineError)
