"""`make demo`: trains a tiny GPT on CPU ranks, resumes it on another layout, and checks that the losses agree."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import unickpt
from tools import gpt
from tools.ranks import deepspeed, launch, torch
from unickpt.cli.main import main as unickpt_command

CONFIGS = Path(__file__).parents[1] / "configs"
RULES = CONFIGS / "tiny-gpt.toml"
SAVED_AT, STEPS = 20, 40
TOLERANCE = 0.01  # bf16 sums in another order give about a tenth of this
Losses = dict[int, float]


class Layout(NamedTuple):
    tp: int
    pp: int
    dp: int

    def __str__(self) -> str:
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}"


SOURCE, TARGET = Layout(2, 2, 1), Layout(1, 3, 2)
TARGET_CUTS = "0,3,6,8"


def train(layout: Layout, seed: int, before_step: Callable[[Any], object], **config: Any) -> Losses:
    def work() -> Losses:
        model = gpt.build(gpt.Sizes(), layout.tp, layout.pp, seed)
        engine = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), lr=5e-3),
            lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS),
            config=json.loads((CONFIGS / "pipeline-bf16.json").read_text()) | config,
        )[0]
        losses = {}
        while engine.global_steps < STEPS:
            before_step(engine)
            loss = engine.train_batch(gpt.micro_batches(engine, gpt.Sizes()))
            losses[engine.global_steps] = float(loss)
        return losses

    return launch(layout.tp * layout.pp * layout.dp, work)[0]


def resume(route: str, load: Callable[[Any], object], **config: Any) -> Losses:
    """From another seed, so that whatever is not restored shows."""
    print(f"\n== Resuming on {TARGET}: {route}", flush=True)
    return train(TARGET, 2, lambda engine: engine.global_steps or load(engine), **config)


def run_command(*words: str | Path) -> None:
    print("\n== unickpt", *words, flush=True)
    if status := unickpt_command(list(map(str, words))):
        sys.exit(status)


def plot(original: Losses, resumed: dict[str, Losses], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(list(original), list(original.values()), color="0.3", label=f"uninterrupted, {SOURCE}")
    for (route, losses), marker in zip(resumed.items(), "ox+", strict=False):
        axes.plot(list(losses), list(losses.values()), marker, fillstyle="none", label=f"{route}, {TARGET}")
    axes.axvline(SAVED_AT, color="0.6", linestyle=":", label="checkpoint")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(path)


def report(original: Losses, resumed: dict[str, Losses]) -> bool:
    """Prints the table, and says whether the curves stay together."""
    print(f"\n{'step':>4}" + "".join(f"{route:>16}" for route in ("uninterrupted", *resumed)))
    for step in range(SAVED_AT - 2, STEPS + 1):
        cells = (f"{losses[step]:16.4f}" if step in losses else " " * 16 for losses in (original, *resumed.values()))
        print(f"{step:4}{''.join(cells)}".rstrip())
    gaps = [abs(loss - original[step]) for losses in resumed.values() for step, loss in losses.items()]
    print(f"\nThe largest gap is {max(gaps):.4f}; the limit is {TOLERANCE}.")
    return all(gap <= TOLERANCE for gap in gaps) and all(min(losses) == SAVED_AT + 1 for losses in resumed.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.demo", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="for the checkpoints and loss.png")
    folder = parser.parse_args().folder.resolve()
    saved = folder / "checkpoints"
    shutil.rmtree(saved, ignore_errors=True)

    print(f"== Training on {SOURCE}, with a checkpoint at step {SAVED_AT}", flush=True)
    original = train(SOURCE, 1, lambda engine: engine.global_steps == SAVED_AT and engine.save_checkpoint(str(saved)))
    resumed = {
        "plugin": resume(
            "unickpt.load reads the checkpoint as it is", lambda engine: unickpt.load(engine, saved, rules=RULES)
        )
    }

    run_command("convert", saved, "--rules", RULES)
    resumed["convert"] = resume(
        "stock DeepSpeed loads the converted folder",
        lambda engine: engine.load_checkpoint(str(saved)),
        checkpoint={"load_universal": True},
    )

    reshaped = folder / "reshaped"
    layout = [f"--{name}={degree}" for name, degree in TARGET._asdict().items()]
    run_command("reshape", saved, reshaped / "step", *layout, "--pp-cuts", TARGET_CUTS, "--rules", RULES, "--force")
    resumed["reshape"] = resume(
        "stock DeepSpeed loads the reshaped checkpoint", lambda engine: engine.load_checkpoint(str(reshaped))
    )

    agree = report(original, resumed)
    plot(original, resumed, folder / "loss.png")
    print(f"The curves are in {folder / 'loss.png'}.")
    sys.exit(0 if agree else "The curves part.")


if __name__ == "__main__":
    main()
