"""Put accelerate's stateful data loaders at the next unseen sample, on another number of processes."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch

from unickpt.containers import torch_load
from unickpt.core.objects import as_count, fields
from unickpt.live.patches.hf_resume import SavedFolder
from unickpt.live.patches.patching import Function
from unickpt.live.request import Request

_SAMPLERS = ("SeedableRandomSampler", "SequentialSampler")  # their order is the same on any number of processes


def prepare_loader(own: Function, accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate starts a stateful loader's workers before it gives them the seedable sampler.

    The first epoch would then have an order that no restart can repeat.
    """
    loader = own(accelerator, data_loader, *args, **kwargs)
    is_started = loader is not data_loader and getattr(loader, "use_stateful_dataloader", False) and loader.num_workers
    if is_started and _name_sampler(loader) == _SAMPLERS[0]:
        loader.load_state_dict({})
    return loader


def _name_sampler(loader: Any) -> str:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return type(getattr(batches, "sampler", None)).__name__


def describe_data(accelerator: Any) -> list[int | None]:
    """How many samples all processes together take with each batch of each loader."""
    return [_count_samples(loader) for loader in accelerator._dataloaders]


def _count_samples(loader: Any) -> int | None:
    try:
        return int(loader.total_batch_size)
    except (AttributeError, TypeError):  # its batches have no one size
        return None


def plan_data(accelerator: Any, saved: SavedFolder, request: Request, notes: list[str]) -> list[Callable[[], None]]:
    """What to do to the loaders once they are loaded."""
    sizes, changes = saved.facts.get("loaders", []), list[Callable[[], None]]()
    processes = saved.facts.get("processes", saved.count_random_states())
    for at, (loader, new) in enumerate(zip(accelerator._dataloaders, describe_data(accelerator), strict=True)):
        old, name = sizes[at] if at < len(sizes) else None, f"dl_state_dict_{at}.bin" if at else "dl_state_dict.bin"
        if at == 0 and old and new:
            _note_batch(old * saved.facts["accumulation"], new, accelerator.gradient_accumulation_steps, notes)
        is_same = processes in (0, accelerator.num_processes) and old in (None, new)
        if is_same or not getattr(loader, "use_stateful_dataloader", False) or name not in saved.files:
            continue
        state = fields(torch_load.load(f"{saved.small_files}/{name}").root)
        seen = 0 if state.get("_iterator_finished") else _count_batches(state) * (old or 0)
        if cause := _explain_unmovable(loader, old, new, seen):
            request.permit_change(
                f"The StatefulDataLoader was saved by {processes} processes, and cannot continue at the next unseen "
                f"sample on {accelerator.num_processes}: {cause}.",
                "Resume on the old number of processes, with the old batch size.",
                notes,
            )
        changes.append(partial(_move, loader, 0 if cause else seen // (new or 1)))
    return changes


def _note_batch(old: int, size: int, accumulation: int, notes: list[str]) -> None:
    if old != size * accumulation:
        remedy = "" if old % size else f" gradient_accumulation_steps={old // size} keeps it."
        notes.append(f"The global batch size changes from {old} to {size * accumulation}.{remedy}")


def _count_batches(state: dict[str, Any]) -> int:
    if snapshot := fields(state.get("_snapshot")):  # of a loader with workers
        return (as_count(snapshot.get("_snapshot_step")) or 0) + (as_count(state.get("_steps_since_snapshot")) or 0)
    return as_count(state.get("_num_yielded")) or 0


def _explain_unmovable(loader: Any, old: int | None, new: int | None, seen: int) -> str | None:
    data = loader.dataset
    if isinstance(data, torch.utils.data.IterableDataset) or hasattr(data, "state_dict"):
        return "its data set is a stream, or has a state for each process"
    if type(loader).__name__ != "DataLoaderShard" or not new:
        return "its batches are dispatched, or have no one size"
    if (sampler := _name_sampler(loader)) not in _SAMPLERS:
        return f"the order of its {sampler} depends on them. A run with use_seedable_sampler=True can change them"
    if not old:
        return "a save without the plugin does not record its batch size"
    return f"it has seen {seen} samples, which is no whole number of batches of {new}" if seen % new else None


def _move(loader: Any, batches: int) -> None:
    """The form of its state depends on its sampler and its workers, so a twin that reads no data makes it."""
    base = loader.base_dataloader
    if batches:
        twin = type(base)(
            range(len(base.dataset)), batch_sampler=base.batch_sampler, num_workers=base.num_workers, collate_fn=len
        )
        with torch.random.fork_rng(devices=[]):
            for _ in islice(twin, batches):
                pass
            loader.dl_state_dict = twin.state_dict()
    loader.load_state_dict(loader.dl_state_dict if batches else {})
