"""Each function puts an intact input in a folder."""

import shutil
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import unickpt
from tests.support.files import save, save_legacy, tag_of
from tests.support.paths import CONFIGS, DATA, cases, sample
from unickpt.containers import torch_load
from unickpt.core.objects import Global, Inert, Size, StoredTensor

_DEEPSPEED_CASES = ("ds", "megatron")
OTHER = sample("ds0.20-zero1-bf16-dp2-richclient")


def any_torch_file(rng: Random, folder: Path) -> Path:
    original = rng.choice(sorted(rng.choice(cases(*_DEEPSPEED_CASES)).rglob("*.pt")))
    return Path(shutil.copyfile(original, folder / original.name))


def any_legacy_file(rng: Random, folder: Path) -> Path:
    path = any_torch_file(rng, folder)
    save_legacy(torch_load.load(str(path)).root, path)
    return path


def any_rules_file(rng: Random, folder: Path) -> Path:
    return Path(shutil.copyfile(rng.choice(sorted(CONFIGS.glob("*.toml"))), folder / "rules.toml"))


def _copy(original: Path, folder: Path) -> Path:
    return Path(shutil.copytree(original, folder / original.name, copy_function=shutil.copyfile))


def any_deepspeed_folder(rng: Random, folder: Path) -> Path:
    return _copy(tag_of(rng.choice(cases(*_DEEPSPEED_CASES)) / "ckpt"), folder)


def any_universal_folder(rng: Random, folder: Path) -> Path:
    return _copy(rng.choice(sorted((DATA / "formats").glob("universal-*"))), folder)


def any_dcp_folder(rng: Random, folder: Path) -> Path:
    if rng.random() < 0.25:  # ours has whole objects as items
        return Path(unickpt.convert(OTHER, folder / "dcp", to="dcp", workers=1))
    return _copy(rng.choice(cases("dcp", "mcore")) / "ckpt", folder)


def any_safetensors_folder(rng: Random, folder: Path) -> Path:
    original = sample("ds0.20-zero2-bf16-dp3-frozen-tied")
    size = rng.choice(["2KB", "1GB"])
    return Path(unickpt.convert(original, folder / "weights", to="safetensors", max_shard_size=size, workers=1))


def _distributed_tensor(kind: str, rank: int) -> Inert:
    """One of two ranks' halves of a matrix, pickled as torch does it."""

    def instance(name: str, **state: Any) -> Inert:
        return Inert(Global("torch.distributed", name), new=True, state=state)

    local = StoredTensor.of(np.full((2, 3), rank, np.float32))
    if kind == "ShardedTensor":
        place = instance("ShardMetadata", shard_offsets=[2 * rank, 0], shard_sizes=[2, 3])
        state: Any = [instance("Shard", tensor=local, metadata=place)], None, instance("Group", global_world_size=2)
    else:
        mesh = instance("DeviceMesh", _layout=instance("Layout", shape=(2,)), _coordinate_on_dim=[rank])
        spec = instance("DTensorSpec", mesh=mesh, placements=[instance("_StridedShard", dim=0, split_factor=1)])
        state = {"_local_tensor": local, "_spec": spec}
    maker, name = Global("torch._utils", "_rebuild_wrapper_subclass"), Global("torch.distributed", kind)
    arguments = maker, name, (name, Global("torch", "float32"), Size((4, 3))), state
    return Inert(Global("torch._tensor", "_rebuild_from_type_v2"), arguments)


def any_rank_files(rng: Random, folder: Path) -> Path:
    if rng.random() < 0.03:  # the real ones take a second each
        return _copy(rng.choice(cases("olmo-local", "olmo-legacy", "olmo-unsharded")) / "ckpt", folder)
    kind, path = rng.choice(["ShardedTensor", "DTensor"]), folder / "ranks"
    path.mkdir()
    for rank in range(2):
        state = {"weight": {"step": 3, "exp_avg": _distributed_tensor(kind, rank)}}
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": ["weight"]}]}
        root = {"model": {"weight": _distributed_tensor(kind, rank)}, "optim": optimizer, "seed": rank}
        save(root, path / f"rank{rank}.pt", f"rank{rank}")
    return path


def any_fp8_file(rng: Random, folder: Path) -> Path:
    original = rng.choice(sorted(sample("te-extra-state-encodings").glob("*-delayed.pt")))
    return Path(shutil.copyfile(original, folder / original.name))
