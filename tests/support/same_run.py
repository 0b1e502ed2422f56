"""A Trainer script that is run again with the same command, and records what each step saw."""

from collections import defaultdict
from dataclasses import dataclass

from transformers import Trainer, TrainingArguments

import unickpt
from tests.support import back_ends
from tests.support.kills import die_writing
from tools.ranks import launch, torch

ROWS = [{"input_ids": [(row * (1 + at) + at) % 31 for at in range(4 + row % 5)], "row": row} for row in range(72)]


@dataclass
class Outcome:
    samples: dict  # by step
    weights: torch.Tensor
    draws: list  # a random number of each rank's, at its first step
    log: str

    def assert_continues(self, original, step):
        assert self.samples == {at: rows for at, rows in original.samples.items() if at >= step}
        assert self.weights.sub(original.weights).abs().max() < 1e-5


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids, labels = (torch.nn.utils.rnn.pad_sequence(ids, True, padding) for padding in (0, -100))
    return {"input_ids": ids, "labels": labels, "row": torch.tensor([row["row"] for row in rows])}


def run(world, output, back_end="ddp", resume=None, data=ROWS, log=None, plugin=(), dies_in=None, seed=None, **more):
    """`plugin` has the options of `install`, or is None. `resume` may be a function."""

    def work():
        samples, draws = defaultdict(list), []

        class Recording(Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                samples[self.state.global_step] += inputs.pop("row").tolist()
                draws.append(torch.rand(()).item())
                return super().compute_loss(model, inputs, *args, **kwargs)

        if plugin is not None:
            unickpt.install(**dict(plugin))
        if dies_in:
            die_writing(dies_in)
        given = {"max_steps": 9, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
        given |= {"learning_rate": 0.003, "adam_epsilon": 1e-4, "optim": "adamw_torch", "remove_unused_columns": False}
        given |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
        given |= back_ends.settings(back_end) | more
        if "deepspeed" in given:
            given["deepspeed"] |= {"gradient_accumulation_steps": "auto", "train_batch_size": "auto"}
        arguments = TrainingArguments(str(output), **given)
        model = back_ends.build("llama", seed or (2 if resume else 1))
        trainer = Recording(model, arguments, train_dataset=data, eval_dataset=ROWS[:4], data_collator=collate)
        trainer.train(resume_from_checkpoint=resume() if callable(resume) else resume)
        whole = [getattr(each, "full_tensor", each.clone)().detach().flatten() for each in model.parameters()]
        if plugin is not None:
            unickpt.uninstall()
        return dict(samples), torch.cat(whole).tolist(), draws[:1], log and log.text

    back_ends.build("llama", seed=0)
    ranks = launch(world, work, join=False)
    samples = {step: sorted(row for rank in ranks for row in rank[0][step]) for step in ranks[0][0]}
    return Outcome(samples, torch.tensor(ranks[0][1]), [draw for rank in ranks for draw in rank[2]], ranks[0][3])
