"""`make demo`: one run of a tiny Llama on CPU ranks crosses layouts and trainers, survives a kill, and is exported."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import unickpt
from tools.ranks import RankError, deepspeed, launch, torch
from unickpt.cli.main import main as unickpt_command

import torch.distributed as dist  # isort: skip
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM

CONFIG = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, use_cache=False
)
BATCH, CONTEXT, STEPS_PER_LEG = 12, 16, 10
TOLERANCE = 1e-3  # other layouts add in another order
Losses = dict[int, float]


class DyingWriter(dcp.FileSystemWriter):  # type: ignore[misc]
    """Rank 1 is killed as it begins to write, as when its node fails."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write_data(plan, planner)


@dataclass
class Job:
    model: Any
    optimizer: Any
    scheduler: Any
    engine: Any = None
    tp: int = 1

    def step(self, number: int) -> float:
        """The batch is the same on every layout: sequences that count in strides, which are quickly learnt."""
        generator = torch.Generator().manual_seed(number)
        starts, strides = (torch.randint(1, high, (BATCH, 1), generator=generator) for high in (CONFIG.vocab_size, 4))
        tokens = (starts + strides * torch.arange(CONTEXT)) % CONFIG.vocab_size
        tokens = tokens.chunk(dist.get_world_size() // self.tp)[dist.get_rank() // self.tp]
        loss = (self.engine or self.model)(tokens, labels=tokens).loss
        if self.engine:
            self.engine.backward(loss)
            self.engine.step()
        else:
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        return float(total) / dist.get_world_size()

    def save(self, folder: Path, number: int, writer: Any = dcp.FileSystemWriter) -> None:
        if self.engine:
            self.engine.save_checkpoint(str(folder))
        else:
            model, optimizer = get_state_dict(self.model, self.optimizer)
            state = {"model": model, "optim": optimizer, "lr_scheduler": self.scheduler.state_dict()}
            dcp.save(state, storage_writer=writer(folder / f"step{number}"))


def plain(model: Any) -> Job:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return Job(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * STEPS_PER_LEG))


def fsdp(model: Any) -> Job:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return plain(model)


def zero(model: Any, stage: int, tp: int = 1) -> Job:
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5},
    } | ({"tensor_parallel": {"autotp_size": tp}} if tp > 1 else {})
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-2),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * STEPS_PER_LEG),
        config=config,
    )
    return Job(model, optimizer, scheduler, engine, tp)


def build(seed: int) -> Any:
    torch.manual_seed(seed)
    return LlamaForCausalLM(CONFIG)


def probe(model: Any) -> Any:
    with torch.no_grad():
        return model(torch.arange(CONTEXT)[None]).logits.numpy()


def uninterrupted(steps: int) -> tuple[Losses, Any]:
    job = plain(build(seed=0))
    return {number: job.step(number) for number in range(1, steps + 1)}, probe(job.model)


class Run:
    """Each leg starts from another seed, so that whatever is not restored shows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.legs: dict[str, Losses] = {}

    @property
    def last_saved(self) -> Path:
        return self.folder / f"leg{len(self.legs)}"

    def leg(self, title: str, ranks: int, start: Callable[[Any], Job], load: Callable[[Job], object]) -> None:
        done = len(self.legs) * STEPS_PER_LEG
        print(f"\n== Steps {done + 1} to {done + STEPS_PER_LEG}: {title}", flush=True)

        def work() -> Losses:
            load(job := start(build(seed=len(self.legs))))
            losses = {number: job.step(number) for number in range(done + 1, done + STEPS_PER_LEG + 1)}
            job.save(self.folder / f"leg{len(self.legs) + 1}", max(losses))
            return losses

        self.legs[title] = launch(ranks, work)[0]

    def die_in_a_save(self) -> None:
        done = len(self.legs) * STEPS_PER_LEG
        last = done + STEPS_PER_LEG // 2
        print(f"\n== Steps {done + 1} to {last}: FSDP2 on 3 ranks, of which one is killed during the save", flush=True)

        def work() -> None:
            load_torch(job := fsdp(build(seed=last)), self.last_saved)
            for number in range(done + 1, last + 1):
                job.step(number)
            job.save(self.last_saved, last, DyingWriter)

        with contextlib.suppress(RankError):
            launch(3, work)
            sys.exit("No rank was killed.")
        print("It leaves", *sorted(path.name for path in self.last_saved.iterdir()), flush=True)
        if not (self.last_saved / f"step{last}").exists():
            sys.exit("The job failed before its save.")


def load_torch(job: Job, folder: Path) -> None:
    unickpt.load(job.model, folder, optimizer=job.optimizer, lr_scheduler=job.scheduler)


def run_command(*words: str | Path) -> None:
    print("\n== unickpt", *words, flush=True)
    if status := unickpt_command(list(map(str, words))):
        sys.exit(status)


def travel(folder: Path) -> dict[str, Losses]:
    run, reshaped = Run(folder), folder / "reshaped"
    run.leg("DeepSpeed ZeRO-1, TP2 x DP2", 4, lambda model: zero(model, 1, tp=2), lambda job: None)
    run_command("reshape", run.last_saved, reshaped / "step", "--tp", "1", "--dp", "3", "--zero-stage", "3")
    run.leg(
        "DeepSpeed ZeRO-3, DP3, by its own load",
        3,
        lambda model: zero(model, 3),
        lambda job: job.engine.load_checkpoint(str(reshaped)),
    )
    run.leg("FSDP2 on 2 ranks, by unickpt.load", 2, fsdp, lambda job: load_torch(job, run.last_saved))
    run.die_in_a_save()
    run.leg(
        "DeepSpeed ZeRO-2, DP4, after the kill",
        4,
        lambda model: zero(model, 2),
        lambda job: unickpt.load(job.engine, run.last_saved),
    )
    CONFIG.save_pretrained(folder / "base")
    run_command("convert", run.last_saved, folder / "model", "--to", "hf", "--base", folder / "base")
    return run.legs


def plot(original: Losses, legs: dict[str, Losses], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(list(original), list(original.values()), color="0.3", label="uninterrupted, one process")
    for (title, losses), marker in zip(legs.items(), "os^D", strict=True):
        axes.plot(list(losses), list(losses.values()), marker, fillstyle="none", label=title)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.demo", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="for the run and loss.png")
    folder = parser.parse_args().folder.resolve()
    shutil.rmtree(folder / "run", ignore_errors=True)
    transformers.logging.disable_progress_bar()

    legs = travel(folder / "run")
    ((original, logits),) = launch(1, lambda: uninterrupted(len(legs) * STEPS_PER_LEG))
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "model")
    gaps = {title: max(abs(loss - original[at]) for at, loss in losses.items()) for title, losses in legs.items()}
    gaps["from_pretrained, in its logits"] = float(abs(probe(exported) - logits).max())

    print(f"\n== The largest gap to a run that was never interrupted; the limit is {TOLERANCE:g}")
    for title, gap in gaps.items():
        print(f"{title:<42}{gap:.1e}")
    plot(original, legs, folder / "loss.png")
    print(f"\nThe curves are in {folder / 'loss.png'}.")
    sys.exit(0 if all(gap <= TOLERANCE for gap in gaps.values()) else "The runs part.")


if __name__ == "__main__":
    main()
