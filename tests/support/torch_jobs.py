"""The drawn models under torch's own parallelisms, on real ranks, and the ways in which such jobs save."""

import numpy as np
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import unickpt
from tests.differential import cases
from tests.support.optimizers import BOUND_TO_LAYOUT, ELEMENT_WISE
from tools.ranks import launch, torch

PLAIN = cases.Case((), "adamw", 2, "lambda", "fp32", 2, 2, (), 3, (), 2, 2)
RANKS = {"plain": 1, "ddp": 2, "spread": 2, "fsdp": 2, "fsdp3": 3, "hsdp": 4, "fsdp+tp": 4}
CLIENT = {"epoch": 7, "sampler": {"seen": [3, 1, 2]}}


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().float()


def _parallel(model, kind):
    if kind in ("ddp", "spread"):
        return torch.nn.parallel.DistributedDataParallel(model)
    if kind == "plain":
        return model
    if kind == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {
            "first": ColwiseParallel(output_layouts=Replicate()),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
        plan["embed"] = RowwiseParallel(input_layouts=Replicate())
        is_tied = model.head.weight is model.embed.weight
        parallelize_module(model, mesh["tp"], {"first": plan["first"]} if is_tied else plan)
        mesh = mesh["dp"]
    elif kind == "hsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    else:
        mesh = init_device_mesh("cpu", (RANKS[kind],), mesh_dim_names=("fsdp",))
    fully_shard(model.middle, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _optimizers(model, case, kind):
    if case.optimizer == "torch muon":
        by_rank = [
            [p for p in model.parameters() if p.requires_grad and (p.dim() == 2) == is_matrix]
            for is_matrix in (True, False)
        ]
        return [torch.optim.Muon(by_rank[0], lr=0.02), torch.optim.AdamW(by_rank[1], lr=0.01)]
    if kind == "spread":
        return [ZeroRedundancyOptimizer(cases._groups(model, case), torch.optim.AdamW)]
    return [(ELEMENT_WISE | BOUND_TO_LAYOUT)[case.optimizer](cases._groups(model, case))]


class Run:
    def __init__(self, case, kind, seed, build=cases.Model):
        torch.manual_seed(seed)
        torch._dynamo.config.disable = True
        self.module = build(case.features)
        self.model = _parallel(self.module, kind)
        self.model = torch.compile(self.model, backend="eager") if "compiled" in case.features else self.model
        self.optimizers = _optimizers(self.module, case, kind)
        make = cases.SCHEDULERS[case.scheduler]
        self.schedulers = [make(optimizer) for optimizer in self.optimizers if make]
        self.steps = 0

    def train(self, steps):
        """As `cases.train`."""
        for _ in range(steps):
            tokens = torch.randint(13, (4, 6), generator=torch.Generator().manual_seed(self.steps))
            torch.nn.functional.cross_entropy(
                self.model(tokens).float().flatten(0, 1), tokens.flip(1).flatten()
            ).backward()
            for each in (*self.optimizers, *self.schedulers):
                each.step()
            self.model.zero_grad()
            self.steps += 1
        return torch.cat([whole(parameter).flatten() for parameter in self.module.parameters()]).numpy()

    def load(self, path, **options):
        def given(objects):
            return objects[0] if len(objects) == 1 else objects or None

        _, client = unickpt.load(
            self.model, path, optimizer=given(self.optimizers), lr_scheduler=given(self.schedulers), **options
        )
        self.steps = client["global_steps"]
        return client

    def save(self, path, how):
        """`how` is dcp, file (by position), or ranks (a file for each)."""
        schedulers = [scheduler.state_dict() for scheduler in self.schedulers]
        rest = (
            CLIENT
            | {"global_step": self.steps}
            | ({"scheduler": schedulers[0] if len(schedulers) == 1 else schedulers} if schedulers else {})
        )
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        path.mkdir(exist_ok=True, parents=True)
        if how == "dcp":
            model, optimizer = get_state_dict(self.model, self.optimizers)
            dcp.save({"model": model, "optim": optimizer} | rest, checkpoint_id=path)
        elif how == "ranks" or rank == 0:
            states = [optimizer.state_dict() for optimizer in self.optimizers]
            state = {"model": self.model.state_dict(), "optimizer": states[0] if len(states) == 1 else states}
            torch.save(state | rest, path / (f"rank{rank}.pt" if how == "ranks" else "last.pt"))


def on_ranks(kind, work):
    return launch(RANKS[kind], work, join=kind != "plain", timeout=90)


def uninterrupted(case, kind, path, how, **more):
    """The weights at the save, and two steps later."""

    def work():
        run = Run(case, kind, seed=1, **more)
        at_save = run.train(case.saved_at)
        run.save(path, how)
        return at_save, run.train(2)

    return on_ranks(kind, work)[0]


def by_deepspeed(case, path):
    def work():
        engine = cases.start(case, seed=1)
        at_save = cases.train(engine, case.saved_at)
        engine.save_checkpoint(str(path), client_state=CLIENT)
        return at_save, cases.train(engine, 2)

    return launch(case.dp, work)[0]


def resumed(case, kind, path, build=cases.Model, **options):
    """The weights after the load and two steps later; or the refusal, which all ranks raise before any change."""

    def work():
        run = Run(case, kind, seed=2, build=build)
        before = run.train(0)
        try:
            assert run.load(path, **options).items() >= CLIENT.items()
        except unickpt.UnickptError as error:
            assert np.array_equal(before, run.train(0)) and not any(
                each.state and case.optimizer != "adagrad" for each in run.optimizers
            )
            return error
        return run.train(0), run.train(2)

    results = on_ranks(kind, work)
    assert not isinstance(results[0], Exception) or {repr(each) for each in results} == {repr(results[0])}
    return results[0]


def assert_goes_on(found, expected, tolerance=1e-3):
    assert not isinstance(found, Exception), found
    np.testing.assert_array_equal(found[0], expected[0])
    assert np.linalg.norm(found[1] - expected[1]) < tolerance * np.linalg.norm(expected[1] - expected[0])
