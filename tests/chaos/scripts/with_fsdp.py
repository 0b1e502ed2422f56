"""An FSDP2 script. Its variant is whether it saves over one folder again and again."""

import torch
import torch.distributed.checkpoint as dcp
from probe import FOLDER, SAVE_EVERY, STEPS, Probe, build_model
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import unickpt

probe = Probe()
model = fully_shard(build_model(), mesh=init_device_mesh("cpu", (probe.world,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
probe.enter("load")
unickpt.load(model, f"{FOLDER}/last" if probe.variant else FOLDER, optimizer=optimizer, lr_scheduler=scheduler)
while scheduler.last_epoch < STEPS:
    probe.enter("step")
    x = probe.take_batch(scheduler.last_epoch)
    (model(x) - x.flip(1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if (step := scheduler.last_epoch) % SAVE_EVERY == 0:
        probe.enter("save")
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optim": moments, "lr_scheduler": scheduler.state_dict()}
        dcp.save(state, checkpoint_id=f"{FOLDER}/{'last' if probe.variant else f'step-{step}'}")
probe.finish({name: each.detach().full_tensor() for name, each in model.named_parameters()})
