"""A killed run is continued only from the same inputs."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import unickpt
from tests.robustness.test_interruption import NEW, convert_until
from tests.support.files import digests
from tools.ranks import RankError, launch
from unickpt.storage.local.store import LocalStore
from unickpt.transfer import inputs
from unickpt.transfer.inventory import INVENTORY


def kill_before_commit(source, output, **options):
    status = convert_until(lambda name, path, *_: str(path).endswith(INVENTORY), output, source, **options)
    assert status == -signal.SIGKILL


def replace_unseen(path, data):
    """With its size and its time."""
    before = path.stat()
    assert len(data) == before.st_size and data != path.read_bytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_model(folder, seed=0):
    """A Llama of one layer. Only its first tensor depends on the seed, so the ends of its file do not."""
    width, layer = 32, [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    shapes = {"lm_head": (128, width), "model.embed_tokens": (128, width), "model.norm": (width,)}
    shapes |= {f"model.layers.0.{name}": (width, width) for name in layer}
    shapes |= {f"model.layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    tensors = {
        f"{name}.weight": np.random.default_rng([at, 0 if at else seed]).random(shape, "f4")
        for at, (name, shape) in enumerate(shapes.items())
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "mine", "vocab_size": 128}))
    (folder / "tokenizer.json").write_text(json.dumps({"first": "a", "rest": "x" * 10_000}))
    return folder


def family(*order):
    parts = [f"model.layers.{{layer}}.mlp.{name}_proj" for name in order]
    row = f'"layers.{{layer}}.mlp.dense_h_to_4h" = {{ split = {parts} }}'
    return f'like = "llama"\nmodel_type = "mine"\n[tensors]\n{row}\n'.encode()


def assert_begins_anew(source, tmp_path, change, **options):
    for name in ("same", "changed"):
        kill_before_commit(source, tmp_path / name, **options)
    assert unickpt.convert(source, tmp_path / "same", **options).bytes_written == 0
    change()
    assert unickpt.convert(source, tmp_path / "changed", **options).bytes_reused == 0
    unickpt.convert(source, tmp_path / "clean", **options)
    assert digests(tmp_path / "changed") == digests(tmp_path / "clean") != digests(tmp_path / "same")


@pytest.fixture
def frozen_times(monkeypatch):
    """As in a mounted archive."""
    monkeypatch.setattr(LocalStore, "change_time", lambda *_: 0)


def test_an_edited_family(frozen_times, tmp_path):
    (path := tmp_path / "mine.toml").write_bytes(family("up", "gate"))
    options = {"to": "safetensors", "names": "megatron", "family": path, "qkv": "interleaved"}
    model = write_model(tmp_path / "model")
    assert_begins_anew(model, tmp_path, lambda: replace_unseen(path, family("gate", "up")), **options)


def test_an_edited_file_that_is_only_copied(frozen_times, tmp_path):
    path = write_model(tmp_path / "model") / "tokenizer.json"
    edited = path.read_bytes().replace(b'"a"', b'"b"')
    assert_begins_anew(path.parent, tmp_path, lambda: replace_unseen(path, edited), to="safetensors")


@pytest.mark.parametrize("evidence", ["its ctime", "its checksums"])
def test_a_source_that_was_replaced_by_one_of_its_size_and_time(evidence, request, tmp_path):
    one, other = (write_model(tmp_path / f"model{seed}", seed) for seed in (0, 1))
    if evidence == "its checksums":
        request.getfixturevalue("frozen_times")
        one, other = (Path(unickpt.convert(each, to="safetensors")) for each in (one, other))
    path, data = one / "model.safetensors", (other / "model.safetensors").read_bytes()
    assert_begins_anew(one, tmp_path, lambda: replace_unseen(path, data), to="dcp")


def test_another_table_or_release(tmp_path, monkeypatch):
    package = shutil.copytree(Path(unickpt.__file__).parent, tmp_path / "unickpt", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(inputs.resources, "files", lambda name: package)
    monkeypatch.setattr(inputs, "digest_package", inputs.digest_package.__wrapped__)
    for at, name in enumerate([None, "__init__.py", "models/families/llama.toml"]):
        kill_before_commit(NEW, tmp_path / str(at), to="dcp")
        if name:
            (package / name).write_text((package / name).read_text() + "\n")
        assert bool(unickpt.convert(NEW, tmp_path / str(at), to="dcp").bytes_reused) == (name is None)


def test_workers_with_different_inputs_write_nothing(tmp_path):
    def work():
        config = {"zero_optimization": {"stage": 1 + int(os.environ["RANK"])}, "bf16": {"enabled": True}}
        unickpt.reshape(NEW, tmp_path / "out", dp=2, ds_config=config, distributed=True)

    with pytest.raises(RankError, match="worker 1 plans another output"):
        launch(2, work)
    assert not os.listdir(tmp_path)


def test_a_copied_file_that_changes_during_the_run_is_an_error(tmp_path, monkeypatch):
    from unickpt.transfer.output import Output

    path, commit = write_model(tmp_path / "model") / "tokenizer.json", Output._commit
    monkeypatch.setattr(Output, "_commit", lambda job: (path.write_text("{}"), commit(job)))
    with pytest.raises(unickpt.DamagedCheckpointError, match="tokenizer.json: changed"):
        unickpt.convert(path.parent, tmp_path / "out", to="safetensors")


def test_a_rerun_after_the_commit_does_not_take_the_pointer_back_from_the_job(tmp_path):
    status = convert_until(lambda name, path, *_: str(path).endswith("/pointer"), tmp_path / "out", to="universal")
    (tmp_path / "latest_universal").write_text("global_step900_universal")
    with pytest.raises(unickpt.OutputError, match="would go back"):
        unickpt.convert(NEW, tmp_path / "out", to="universal")
    assert status == -signal.SIGKILL and (tmp_path / "latest_universal").read_text() == "global_step900_universal"
