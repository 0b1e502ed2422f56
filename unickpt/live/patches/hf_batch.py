"""Keep a Trainer's global batch, and its place in the data, on another world size."""

from math import ceil
from typing import Any, NamedTuple

import torch

from unickpt.core.objects import fields
from unickpt.errors import parsing
from unickpt.frameworks.huggingface import trainer_save
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE
from unickpt.live.patches.hf_resume import SavedFolder
from unickpt.live.request import Request
from unickpt.storage import source

# Each gives one order for all ranks, whatever the batch size. The last is TRL's.
_SAMPLERS = ("SeedableRandomSampler", "SequentialSampler", "DistributedSampler", "RepeatSampler")
_GIVEN = "_unickpt_accumulation"  # on a trainer: the command's, and what it was changed to


class Batch(NamedTuple):
    """How a job makes up its global batch."""

    per_device: int  # as the command has it
    given_accumulation: int  # likewise
    accumulation: int
    size: int  # of the data loader's batches
    ranks: int  # that take one such batch each
    generation: int | None = None  # TRL's generation_batch_size

    @property
    def total(self) -> int:
        return self.size * self.ranks * self.accumulation

    def __str__(self) -> str:
        return f"{self.total} ({self.size} a rank x DP{self.ranks} x {self.accumulation} accumulation steps)"


def get_batch(trainer: Any) -> Batch:
    args = trainer.args
    accumulation, size = args.gradient_accumulation_steps, trainer._train_batch_size
    given, changed = getattr(trainer, _GIVEN, (accumulation, accumulation))
    return Batch(
        args.per_device_train_batch_size,
        given if changed == accumulation else accumulation,
        accumulation,
        size,
        _count_data_ranks(trainer, args.world_size),
        getattr(args, "generation_batch_size", None) if hasattr(args, "steps_per_generation") else None,
    )


def _count_data_ranks(trainer: Any, world_size: int) -> int:
    if trainer.accelerator.split_batches:
        return 1
    for name in ("get_tp_size", "get_cp_size", "get_sp_size"):
        world_size //= getattr(trainer, name, lambda: 1)()
    return max(world_size, 1)


class BatchKeeper:
    """One resume. `keep` comes before the Trainer builds its data loader, and `check_data` after."""

    def __init__(self, trainer: Any, saved: SavedFolder, request: Request) -> None:
        self._trainer, self._request, self.notes = trainer, request, list[str]()
        with parsing(path := f"{saved.small_files}/{TRAINER_STATE}", "a Trainer's state"):
            self._state = source.read_json(path)
            self.step = int(self._state["global_step"])
            self._is_recorded = True
            self._old = self._read_batch(saved)

    def _read_batch(self, saved: SavedFolder) -> Batch:
        if "batch" in saved.facts:
            return Batch(**saved.facts["batch"])
        trainer, args = self._trainer, trainer_save.read_arguments(saved.small_files)
        own, world_size = get_batch(trainer), fields(args.get("distributed_state")).get("num_processes")
        ranks = _count_data_ranks(trainer, world_size or saved.count_random_states() or trainer.args.world_size)
        size = self._state.get("train_batch_size") or own.size
        if "gradient_accumulation_steps" not in args:  # until `check_data` has shown it, the command counts as the same
            self._is_recorded = False
            return own._replace(per_device=size, size=size, ranks=ranks, generation=None)
        accumulation, generation = args["gradient_accumulation_steps"], args.get("generation_batch_size")
        return Batch(args["per_device_train_batch_size"], accumulation, accumulation, size, ranks, generation)

    def keep(self) -> None:
        trainer, old, new = self._trainer, self._old, get_batch(self._trainer)
        if trainer.args.auto_find_batch_size:  # the Trainer continues with the size that it found
            new = new._replace(size=old.size)
        if new.total == old.total or not (self._is_recorded or self._has_same_accumulation()):
            return
        if (new.per_device, new.given_accumulation) != (old.per_device, old.given_accumulation):
            self.notes.append(f"The command changes the global batch from {old} to {new}.")
            return
        accumulation, rest = divmod(old.total, new.size * new.ranks)
        if rest or (new.generation and old.generation and old.generation % (new.size * new.ranks)):
            change = f"The global batch was {old}, which does not divide into {new.size} a rank x DP{new.ranks}."
            self._request.permit_change(change, _advise(old, new), self.notes)
            return
        _set_accumulation(trainer, accumulation, old.generation)
        setattr(trainer, _GIVEN, (new.given_accumulation, accumulation))
        self.notes.append(
            f"gradient_accumulation_steps is {accumulation} on DP{new.ranks}, in place of {new.given_accumulation}, "
            f"which keeps the global batch of {old.total}."
        )

    def _has_same_accumulation(self) -> bool:
        """A save of sharded FSDP lacks the Trainer's arguments, but its epoch shows how many samples a step had."""
        old, data = self._old, self._trainer.train_dataset
        if not hasattr(data, "__len__") or self._state.get("epoch") is None:
            self._request.permit_change(
                "The world size has changed, and the save does not show its global batch.",
                "Resume once on the old world size with the plugin, which records it in the next save.",
                self.notes,
            )
            return False
        batches = _count_batches(len(data), old, self._trainer.args.dataloader_drop_last)
        epochs, steps = divmod(self.step, max(ceil(batches / old.accumulation), 1))
        return bool(abs(epochs + steps * old.accumulation / max(batches, 1) - self._state["epoch"]) < 1e-9)

    def check_data(self, loader: Any) -> None:
        """Raises unless skipping the saved number of steps skips the samples that were seen."""
        trainer, old, new = self._trainer, self._old, get_batch(self._trainer)
        is_same = (old.size, old.ranks) == (new.size, new.ranks)
        if is_same or trainer.args.ignore_data_skip or (self._is_recorded and old.total != new.total):
            return
        if cause := _explain_order(loader, trainer, old, new):
            self._request.permit_change(
                f"The run had {old.size} a rank x DP{old.ranks}, and this job has {new.size} x DP{new.ranks}. "
                f"{cause[0]}, so it would repeat some samples and miss others.",
                f"Resume on the old world size, or set ignore_data_skip=True to begin the epoch again. {cause[1]}",
                self.notes,
            )


def _advise(old: Batch, new: Batch) -> str:
    sizes = [size for size in range(1, new.size + 1) if old.total % (size * new.ranks) == 0]
    if not sizes:
        return (
            f"Use a number of ranks that divides {old.total}, or choose another batch with "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )
    accumulation = old.total // (sizes[-1] * new.ranks)
    return f"per_device_train_batch_size={sizes[-1]} with gradient_accumulation_steps={accumulation} keeps it."


def _set_accumulation(trainer: Any, accumulation: int, generation: int | None) -> None:
    args = trainer.args
    args.gradient_accumulation_steps = accumulation
    if generation and hasattr(args, "steps_per_generation"):
        args.generation_batch_size = generation
        args.steps_per_generation = generation // (args.per_device_train_batch_size * args.world_size)
    if trainer.is_deepspeed_enabled:  # its "auto" values were filled in with the arguments
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        config.config |= {"gradient_accumulation_steps": "auto", "train_batch_size": "auto"}
        config.mismatches.clear()
        config.trainer_config_process(args)


def _count_batches(samples: int, batch: Batch, drop_last: bool) -> int:
    """Of one rank in an epoch."""
    return samples // (batch.size * batch.ranks) if drop_last else ceil(samples / (batch.size * batch.ranks))


def _explain_order(loader: Any, trainer: Any, old: Batch, new: Batch) -> tuple[str, str] | None:
    """Why the order of the data may depend on the ranks, and what avoids that in a new run."""
    data, kind = trainer.train_dataset, type(loader).__name__
    if isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset):
        is_dispatched, shards = kind == "DataLoaderDispatcher", getattr(data, "n_shards", 0)
        if not is_dispatched and (kind != "DataLoaderShard" or any(1 < each.ranks <= shards for each in (old, new))):
            return "Each rank reads its own part of the stream", "A run with dispatch_batches=True can change it."
        if loader.num_workers > 1 and (not is_dispatched or old.size != new.size):
            return "The stream's workers take turns by batches", "A run with one worker can change it."
        return None
    batches: Any = getattr(loader, "batch_sampler", None)
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    sampler = type(
        batches.sampler if type(batches).__name__ == "BatchSampler" else loader if batches is None else batches
    ).__name__
    if sampler not in _SAMPLERS:
        return f"The order of a {sampler} may depend on that", "A run with the default sampler can change it."
    if trainer.args.dataloader_drop_last and old.total == new.total:
        if len({ceil(_count_batches(len(data), each, True) / each.accumulation) for each in (old, new)}) > 1:
            return (
                "With dataloader_drop_last an epoch then has another number of steps",
                "A run without it can change it.",
            )
    return None
