"""verl's FSDP folder, saved and loaded by real FSDP ranks with the calls that its checkpoint manager makes."""

import contextlib
import json

import numpy as np
import pytest
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import unickpt
from tests.support import models
from tools.ranks import launch, torch

KINDS = ("model", "optim", "extra_state")


class Worker:
    def __init__(self, version, seed, fsdp_size=-1, tied=False, **options):
        torch.manual_seed(seed)
        self.rank, self.world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        shape = (self.world // fsdp_size, fsdp_size) if 0 < fsdp_size < self.world else (self.world,)
        mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :]), models.llama()
        if tied:
            model.lm_head.weight = model.model.embed_tokens.weight
        self.config, self.context = model.config, contextlib.nullcontext
        if version == 2:
            for module in (*model.model.layers, model):
                fsdp.fully_shard(module, mesh=mesh)
        else:
            policy, wrapper = ModuleWrapPolicy([type(model.model.layers[0])]), fsdp.FullyShardedDataParallel
            model = wrapper(model, device_id=torch.device("cpu"), device_mesh=mesh, auto_wrap_policy=policy, **options)
            self.context = lambda: wrapper.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
        self.model, self.version, self.optimizer = model, version, torch.optim.AdamW(model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = torch.randint(31, (2, 6), generator=torch.Generator().manual_seed(self.scheduler.last_epoch))
            (loss := self.model(tokens, labels=tokens).loss).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            losses.append(loss.item())
        return losses

    def paths(self, folder):
        return [folder / f"{kind}_world_size_{self.world}_rank_{self.rank}.pt" for kind in KINDS]

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        extra = {
            "lr_scheduler": self.scheduler.state_dict(),
            "rng": {"cpu": torch.get_rng_state(), "numpy": np.random.get_state()},
        }
        with self.context():
            for state, path in zip(
                (self.model.state_dict(), self.optimizer.state_dict(), extra), self.paths(folder), strict=True
            ):
                torch.save(state, path)
        if self.rank == 0:
            self.config.save_pretrained(folder / "huggingface")
            (folder / "fsdp_config.json").write_text(
                json.dumps({"FSDP_version": self.version, "world_size": self.world})
            )

    def load(self, folder):
        model, optimizer, extra = (torch.load(path, weights_only=False) for path in self.paths(folder))
        with self.context():
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)
        torch.set_rng_state(extra["rng"]["cpu"])
        self.scheduler.load_state_dict(extra["lr_scheduler"])


def saved(world, folder, **options):
    def work():
        worker = Worker(seed=1, **options)
        worker.train(3)
        worker.save(folder)
        return worker.train(3)

    models.llama()
    return launch(world, work)[0]


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (2, 3, {"version": 2}),
        (4, 1, {"version": 2, "tied": True}),
        (4, 6, {"version": 2, "fsdp_size": 2}),
        (4, 2, {"version": 2, "fsdp_size": 2}),
        (2, 4, {"version": 1}),
        (4, 3, {"version": 1, "tied": True}),
    ],
    ids=str,
)
def test_verls_own_load_resumes_on_another_world_size(old, new, options, tmp_path, cli):
    actor, reshaped, again = tmp_path / "actor", tmp_path / "new", tmp_path / "again"
    expected = saved(old, actor, **options)
    assert cli("reshape", actor, reshaped, "--dp", new)[0] == 0

    def work():
        worker = Worker(seed=2, **options)
        worker.load(reshaped)
        worker.save(again)
        for state in worker.optimizer.state.values() if options["version"] == 2 else ():
            state["exp_avg"].full_tensor()  # by the process groups that the file names
        return worker.train(3)

    assert launch(new, work)[0] == pytest.approx(expected, abs=1e-5)
    assert unickpt.diff(actor, again).differences == [] and unickpt.verify(reshaped).problems == []
    assert json.loads((reshaped / "fsdp_config.json").read_text())["world_size"] == new
    assert (reshaped / "huggingface/config.json").read_bytes() == (actor / "huggingface/config.json").read_bytes()
    assert unickpt.reshape(actor, reshaped, dp=old, force=True).format == "verl"


@pytest.mark.parametrize("version", [1, 2])
def test_verls_optimizer_resumes_in_another_trainer(version, tmp_path):
    expected = saved(2, tmp_path, version=version)

    def work():
        worker = Worker(version=2, seed=2)
        unickpt.load(worker.model, tmp_path, optimizer=worker.optimizer, lr_scheduler=worker.scheduler)
        return worker.train(3)

    assert launch(3, work)[0] == pytest.approx(expected, abs=1e-5)
    assert unickpt.open(tmp_path).lr_scheduler["last_epoch"] == 3


def test_flat_shards_in_unknown_units_are_refused(tmp_path):
    saved(2, actor := tmp_path / "actor", version=1, use_orig_params=True)
    assert "flat shards" in unickpt.open(actor).warnings[0]
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="--weights-only"):
        unickpt.reshape(actor, tmp_path / "new", dp=3)
    assert not any("optim" in name for name in unickpt.reshape(actor, tmp_path / "new", dp=3, weights_only=True).files)


def make_loader(world, rank, **options):
    """As verl's SFT trainer builds it, for a global batch of 12."""
    sampler = DistributedSampler(range(72), world, rank, shuffle=True, drop_last=True)
    return StatefulDataLoader(range(72), 12 // world, sampler=sampler, drop_last=True, **options)


def save_data_states(actor, **options):
    """The batches that are left."""
    loaders = [make_loader(2, rank, **options) for rank in range(2)]
    steps = (sorted(torch.cat(batches).tolist()) for batches in zip(*loaders, strict=True))
    next(steps), next(steps)
    for rank, loader in enumerate(loaders):
        torch.save(loader.state_dict(), actor / f"data_{rank}.pt")
    return list(steps)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (3, 0), (4, 2)])
def test_the_data_continues_at_the_next_unseen_sample(world, workers, tmp_path):
    saved(2, actor := tmp_path / "actor", version=2)
    expected = save_data_states(actor, num_workers=workers)
    unickpt.reshape(actor, tmp_path / "new", dp=world)
    loaders = [make_loader(world, rank, num_workers=workers) for rank in range(world)]
    for rank, loader in enumerate(loaders):
        loader.load_state_dict(torch.load(tmp_path / f"new/data_{rank}.pt"))
    assert [sorted(torch.cat(batches).tolist()) for batches in zip(*loaders, strict=True)] == expected
    assert len(list(tmp_path.glob("new/data_*"))) == world
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="does not divide into 5"):
        unickpt.reshape(actor, tmp_path / "five", dp=5)


def test_new_ranks_get_random_states_of_their_own(tmp_path):
    def draw(folder):
        unickpt.reshape(tmp_path / "actor", folder, dp=5)
        states = [torch.load(path, weights_only=False)["rng"] for path in sorted(folder.glob("extra_state*"))]
        for state in states:
            (generator := np.random.RandomState()).set_state(state["numpy"])
            yield torch.rand((), generator=torch.Generator().set_state(state["cpu"])).item(), generator.rand()

    saved(2, tmp_path / "actor", version=2)
    first, again = (list(draw(tmp_path / name)) for name in ("first", "again"))
    assert first == again and all(len(set(values[1:])) == 4 for values in zip(*first, strict=True))
