"""The test model under FSDP2, on real ranks."""

import os

import accelerate.state
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support import jobs, models
from tests.support.snapshot import Snapshot
from tools import gpt
from tools.ranks import torch

JOB = jobs.Job(features=("frozen", "no 0-dim"))  # FSDP2 takes no 0-dim parameter


class Run:
    def __init__(self, seed, mesh=None):
        self.model = models.build(JOB, seed)
        mesh = mesh or (torch.distributed.get_world_size(),)
        fully_shard(self.model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :]))
        self.optimizer = torch.optim.AdamW(jobs.parameter_groups(self.model, JOB))
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + 0.2 * step))

    def train(self, steps):
        for _ in range(steps):
            tokens, targets = gpt.batch(gpt.Sizes(vocabulary=models.VOCABULARY), self.scheduler.last_epoch, 4)
            gpt.loss(self.model(tokens), targets).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()

    def state(self, model="model", optimizer="optim"):
        states = get_state_dict(self.model, self.optimizer)
        return dict(zip((model, optimizer), states, strict=True)) | {"lr_scheduler": self.scheduler.state_dict()}

    def load(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
        self.scheduler.load_state_dict(state["lr_scheduler"])

    def snapshot(self):
        taken, steps = Snapshot(), set()
        for name, parameter in self.model.named_parameters():
            taken.working[name] = parameter.full_tensor().detach().numpy().copy()
            taken.tensors[name, "fp32" if parameter.requires_grad else "value"] = taken.working[name]
            for group in self.optimizer.param_groups:
                if any(member is parameter for member in group["params"]):
                    state = dict(self.optimizer.state[parameter])
                    steps.add(int(state.pop("step")))
                    taken.tensors |= {(name, key): value.full_tensor().numpy().copy() for key, value in state.items()}
                    taken.options[name] = {key: group[key] for key in ("lr", "weight_decay", "initial_lr")}
        taken.working["order"] = taken.tensors["order", "value"] = self.model.order.numpy().copy()
        epoch = self.scheduler.last_epoch
        taken.state = {"steps": sorted(steps), "counters": (epoch, 0), "scheduler": epoch, "loss scale": None}
        return taken

    def go_on(self):
        before = self.snapshot()
        self.train(jobs.FURTHER_STEPS)
        return before, self.snapshot(), None


def uninterrupted(world, folder, save, mesh=None):
    """`save` gets the run."""

    def work():
        run = Run(seed=1, mesh=mesh)
        run.train(jobs.SAVED_AT)
        save(run)
        return run.go_on()

    return jobs.collect(JOB, folder, jobs.launch(world, work))


def allow_fsdp_on_cpu():
    def init(self, *args, fsdp_plugin=None, real=accelerate.state.AcceleratorState.__init__, **options):
        real(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            self.fsdp_plugin, self.distributed_type = fsdp_plugin, accelerate.DistributedType.FSDP
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerate.state.AcceleratorState.__init__ = init
