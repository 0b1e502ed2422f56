"""One `torch.save` file for each rank, with ShardedTensors or DTensors in it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from unickpt.core import limits
from unickpt.core.objects import StoredTensor, fingerprint, number
from unickpt.core.optimizer_state import STEP
from unickpt.errors import RESTORE, DamagedCheckpointError, UnsupportedCheckpointError, listed, parsing
from unickpt.formats.pytorch.names import RANK_FILE, find_series, holds_weights
from unickpt.formats.pytorch.read.distributed_tensors import LocalPart, read_local_part
from unickpt.formats.pytorch.read.state_dict import StateDict, join_pieces
from unickpt.formats.pytorch.tree import Path, is_in_list, join_path, list_leaves, nest_entries
from unickpt.storage import source

_SAME_ON_ALL_RANKS = (STEP, "global_step", "world_size", "lr")


def list_rank_paths(folder: str, prefix: str = "", count: int = 0) -> list[str]:
    """The ranks' files, in numeric order. Raises if one of the first `count`, or one below the highest, is missing."""
    names = find_series(source.list_folder(folder).files).get(prefix, {})
    if match := re.search(r"world_size_([0-9]{1,6})", prefix):
        count = int(match[1])
    count = max(count, max(names, default=0) + 1)
    limits.check(folder, "its number of ranks", count, limits.RANKS)
    like = next(iter(names.values()), f"{prefix}rank0.pt")
    if missing := [re.sub(r"[0-9]+(?=\.\w+$)", str(rank), like) for rank in range(count) if rank not in names]:
        raise DamagedCheckpointError(
            f"{folder}: is incomplete. Of {count} ranks' files it lacks {listed(missing)}. If the job saved to "
            "node-local storage, gather the files of all nodes here; otherwise restore them."
        )
    return [os.path.join(folder, names[rank]) for rank in range(count)]


def open_ranks(paths: list[str], saved: StateDict) -> Iterator[Any]:
    for rank, file in enumerate(saved.open_each(paths)):
        if (match := RANK_FILE.fullmatch(f"{file.inner_name}.pt")) and int(match[2]) != rank:
            saved.suspects.append(
                f"{file.path}: was saved as {file.inner_name}, so it was swapped or copied over. {RESTORE}"
            )
        yield file.root


def list_disagreements(path: str, own: dict[Path, Any], first_path: str, first: dict[Path, Any]) -> Iterator[str]:
    for key, value in own.items():
        if key[-1] in _SAME_ON_ALL_RANKS and fingerprint(number(value)) != fingerprint(number(first.get(key, value))):
            yield f"{path}: has another {key[-1]} than {first_path}, so one is from another step or run. {RESTORE}"
            return


def read(folder: str, prefix: str) -> StateDict:
    paths = list_rank_paths(folder, prefix)
    saved = StateDict("rank files", "PyTorch, a file for each rank", ranks=len(paths), is_ordered=True)
    entries: dict[Path, Any] = {}
    parts: dict[Path, LocalPart] = {}
    boxes: dict[Path, set[Any]] = defaultdict(set)
    for rank, (path, root) in enumerate(zip(paths, open_ranks(paths, saved), strict=True)):
        with parsing(path, "a state dict"):
            own = dict(list_leaves(root, path))
            for key, value in list(own.items()):
                if part := read_local_part(value, path, join_path(key)):
                    _join(
                        parts.setdefault(key, LocalPart(part.shape, part.dtype, [], part.ranks)), part, key, boxes[key]
                    )
                    entries.setdefault(key, None)
                    del own[key]
            saved.suspects += list_disagreements(path, own, paths[0], entries)
            if rank and (different := find_own_entries(own, entries)):
                saved.rank_states[rank] = nest_entries(different)
            entries |= {key: value for key, value in own.items() if key not in entries}
    if holds_weights(prefix) and _differ_in_weights(saved, {key[:-1] for key in parts}):
        raise UnsupportedCheckpointError(
            f"{folder}: its ranks' files hold different plain tensors, and nothing says how they fit together. Save "
            "with torch.distributed.checkpoint, or name one rank's file to read that alone."
        )
    if parts and (expected := max(part.ranks for part in parts.values())) > len(paths):
        list_rank_paths(folder, prefix, expected)
    entries |= {
        key: join_pieces(folder, join_path(key), part.shape, part.dtype, part.pieces) for key, part in parts.items()
    }
    saved.tree = nest_entries(entries)
    return saved


def _join(whole: LocalPart, part: LocalPart, key: Path, boxes: set[Any]) -> None:
    if (whole.shape, whole.dtype) != (part.shape, part.dtype):
        raise ValueError(f"its {join_path(key)} has another shape or type than rank 0's")
    whole.pieces += [piece for piece in part.pieces if piece.box not in boxes]  # skips replicas
    boxes.update(piece.box for piece in part.pieces)


def find_own_entries(
    own: dict[Path, Any], first: dict[Path, Any], is_in_list: Callable[[Path], bool] = is_in_list
) -> dict[Path, Any]:
    """What differs from the first rank's. A list is replaced as a whole."""
    different = {key: own[key] for key in own if key in first and fingerprint(own[key]) != fingerprint(first[key])}
    lists = {key: value for key, value in own.items() if is_in_list(key)}
    return different | lists if any(map(is_in_list, different)) else different


def _differ_in_weights(saved: StateDict, sharded_dicts: set[Path]) -> bool:
    """Where some dicts hold sharded tensors, only those are a model's."""
    return any(
        isinstance(value, StoredTensor) and join_path(key).endswith(("weight", "flat_param", "bias"))
        for state in saved.rank_states.values()
        for key, value in list_leaves(state, "")
        if not sharded_dicts or key[:-1] in sharded_dicts
    )
