"""The job in docs/tasks/restarts.md. It saves every step, and on its first launch dies in its third save."""

import os
import sys

import torch

import unickpt

os.makedirs(folder := sys.argv[1], exist_ok=True)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
path, client_state = unickpt.load(model, folder, optimizer=optimizer)
for step in range(client_state["step"] + 1 if path else 1, 5):
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    torch.save(state, file := f"{folder}/step-{step}.pt")
    if step == 3 and not path:
        os.truncate(file, 1000)
        sys.exit("killed in the save of step 3")
    print("saved step", step)
