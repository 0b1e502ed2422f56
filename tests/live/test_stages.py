"""torch's interleaved pipeline schedule, with several stages on a rank. The oracle is the run that went on."""

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

import unickpt
from tools.ranks import RankError, launch, torch

nn, LAYERS = torch.nn, 8


class Part(nn.Module):
    def __init__(self, number, count, seed):
        super().__init__()
        torch.manual_seed(seed + number)
        self.layers = nn.ModuleDict({str(n): nn.Linear(4, 4) for n in range(LAYERS) if n * count // LAYERS == number})
        self.head = nn.Linear(4, 4) if number == count - 1 else None

    def forward(self, values):
        for layer in self.layers.values():
            values = values + layer(values).tanh()
        return self.head(values) if self.head else values


def job(count, folder, saves, leaves_out=None):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    parts = {number: Part(number, count, 1 if saves else 50) for number in range(rank, count, ranks)}
    # The halves of the model have different rates, which only the checkpoint tells a resumed job.
    rates = {number: (0.01 if number < count // 2 else 0.03) if saves else 1.0 for number in parts}
    optimizers = [torch.optim.AdamW(part.parameters(), lr=rates[number]) for number, part in parts.items()]
    stages = [PipelineStage(part, number, count, torch.device("cpu")) for number, part in parts.items()]
    schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=nn.functional.mse_loss)

    def step(seed):
        data, losses = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)), []
        schedule.step(*[data][: rank == 0], target=data.flip(1), losses=losses)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return sum(loss.item() for loss in losses)

    if saves:
        step(0), step(1)
        flat, state = StateDictOptions(flatten_optimizer_state_dict=True), {"model": {}, "optimizer": {}}
        for part, optimizer in zip(parts.values(), optimizers, strict=True):
            for key, own in zip(state, get_state_dict(part, optimizer, options=flat), strict=True):
                state[key] |= own
        dcp.save(state, checkpoint_id=folder)
    else:
        given = [at for at, number in enumerate(parts) if number != leaves_out]
        unickpt.load([list(parts.values())[at] for at in given], folder, optimizer=[optimizers[at] for at in given])
    return [step(seed) for seed in (2, 3, 4)]


def test_interleaved_stages_resume_on_other_boundaries_with_their_own_rates(tmp_path):
    expected = launch(2, lambda: job(4, tmp_path / "run", saves=True))[-1]
    np.testing.assert_allclose(launch(2, lambda: job(8, tmp_path / "run", saves=False))[-1], expected, rtol=1e-6)
    with pytest.raises(RankError, match=r"(?s)ModelMismatchError.*layers\.5\.weight"):
        launch(2, lambda: job(8, tmp_path / "run", saves=False, leaves_out=5))


def test_two_stages_with_a_tensor_of_one_name_are_refused(tmp_path):
    torch.save(Part(0, 1, 0).state_dict(), tmp_path / "model.pt")
    with pytest.raises(unickpt.UsageError, match=r"Several stages have a layers\.0\.weight"):
        unickpt.load([Part(0, 1, 1), Part(0, 1, 2)], tmp_path / "model.pt")
