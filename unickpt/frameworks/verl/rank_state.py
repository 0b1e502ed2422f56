"""Each rank's random state and its place in the data, for another world size."""

import random
import re
from typing import Any

import numpy as np

from unickpt.containers import torch_load
from unickpt.core.objects import as_count, fields, walk
from unickpt.errors import UnsupportedCheckpointError
from unickpt.storage import source
from unickpt.training.seeds import derive_seed, seed_state

DATA_FILE = re.compile(r"data_([0-9]+)\.pt")  # the SFT trainer's, one for each DP rank
_SAMPLES, _BATCHES = "samples_yielded", "_sampler_iter_yielded"
_OF_ONE_RANK = ("dataset_state", "fetcher_state", "sampler_state", "sampler_iter_state", "_index_sampler_state")


def reseed(extra: Any, path: str, step: int, rank: int) -> Any:
    """An old rank's extra state, with random states of its own for a new rank."""
    seed = derive_seed(step, rank)

    def make_state(generator: str, old: Any) -> Any:
        if generator == "random":
            return random.Random(seed).getstate()
        if generator == "numpy":
            return "MT19937", np.random.RandomState(seed).get_state(legacy=False)["state"]["key"].tolist(), 624, 0, 0.0
        return seed_state(path, old, seed)

    states = fields(fields(extra).get("rng"))
    return extra | {"rng": {key: make_state(key, old) for key, old in states.items()}} if states else extra


def reshard_data_states(folder: str, old: int, new: int) -> dict[str, Any]:
    """The files of the StatefulDataLoader, by name. verl keeps its global batch, so a rank's share of it changes."""
    names = list(filter(DATA_FILE.fullmatch, source.list_folder(folder).files))
    if not names or old == new:
        return {}
    root = torch_load.load(f"{folder}/{min(names)}").root
    parts = [value for value, _ in walk(root) if isinstance(value, dict)]
    count, rest = divmod(len(names) * new, old)  # with sequence parallelism, several ranks are one DP rank
    batches = max((as_count(part.get(_BATCHES)) or 0 for part in parts), default=0)
    counters = [part for part in parts if _SAMPLES in part]
    cause = None
    if rest or {int(name[5:-3]) for name in names} != set(range(len(names))):
        cause = f"its {len(names)} data_N.pt files of {old} ranks give no whole number for {new}"
    elif any(part.get(key) is not None for part in parts for key in _OF_ONE_RANK):
        cause = "its data set or its sampler has a state of each rank's own"
    elif any(part[_SAMPLES] * len(names) % (count * (batches or 1)) for part in counters):
        cause = f"its global batch does not divide into {count} DP ranks"
    if cause:
        raise UnsupportedCheckpointError(
            f"{folder}: would not continue at the next unseen sample on {new} ranks: {cause}. Choose another --dp. "
            "To begin the epoch again, move the data_N.pt files away."
        )
    for part in counters:
        part[_SAMPLES] = part[_SAMPLES] * len(names) // count
    return {f"data_{rank}.pt": root for rank in range(count)}
