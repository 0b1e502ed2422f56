"""Feeds unickpt's parsers mutated input. Any input must give a result or one of our errors, in bounded time and memory.

python -m tools.fuzz [TARGET ...] [--seed N] [--cases N] [--first N] [--keep FOLDER]
"""

import argparse
import contextlib
import io
import json
import logging
import math
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

import unickpt
from tests.support.files import plain, save, save_legacy, tag_of, write_manifest
from tests.support.paths import CONFIGS, DATA, cases, sample
from unickpt.api import opening
from unickpt.api.describe import describe
from unickpt.cli import reports
from unickpt.files import plain_pickle, torch_load
from unickpt.fp8.encodings import decode, values_of
from unickpt.fp8.growth import compacted, emptied
from unickpt.fp8.merging import joined
from unickpt.model.geometry import row_major
from unickpt.model.objects import Global, Inert, Size, StoredTensor, fingerprint, walk
from unickpt.placement.rules import load_rules
from unickpt.readers import manifest
from unickpt.readers.pytorch.dcp import METADATA

SECONDS = 30  # for one case
MEMORY_BYTES = 1 << 30  # beyond what the process holds at the start
FILE_BYTES = 64 << 20

_DEEPSPEED_CASES = ("ds", "megatron")
_NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65_536, 2**31, 2**39, 2**61, 2**64, -(2**63), 10**400]
_ATOMS = [*_NUMBERS, None, True, 0.5, math.nan, math.inf, "", "..", "/", "a/b", "\0", "\x1b[2J", "\ud800", "(", "fp32"]
_WORDS = [b"\xff" * 4, b"\xff" * 8, b"\0" * 4, b"\xff\xff\xff\x7f", *(bytes([code]) for code in b"()]}0N2RbQtuesa.")]
_RULE_WORDS = """[[rule]] [rule] match placement dim blocks vocab_size = ' " [ ] { } , \\ ( ) * + ? {9999} (?R) (?i)
    (?V1) (?a) (?L) (?u) {e} \\p{ \\N{ [[: -1 0 99999999999999 1e9 true nan 1979-05-27 'split' \ufeff \0""".split()


def mutate_bytes(rng: Random, data: bytes, words: list[bytes] = _WORDS) -> bytes:
    out = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and directories lie at the ends.
        at = rng.choice([rng.randint(0, len(out)), rng.randint(0, 200), max(len(out) - rng.randint(0, 600), 0)])
        other, word = rng.randint(0, len(out)), rng.choice(words)
        length, new = rng.choice(
            [
                (1, bytes([byte ^ 1 << rng.randrange(8) for byte in out[at : at + 1]])),
                (1, rng.randbytes(1)),
                (len(word), word),
                (0, word),
                (rng.choice([1, 4, 30, len(out)]), b""),
                (0, bytes(out[other : other + rng.randint(1, 40)])),
            ]
        )
        out[at : at + length] = new
    return bytes(out)


def _other_value(rng: Random, old: Any, nodes: list[Any], is_json: bool) -> Any:
    if rng.random() < 0.6:  # the same type gets further into a reader
        if type(old) is int:
            return rng.choice([old + 1, old - 1, old * 2, -old, rng.choice(_NUMBERS), rng.choice(_NUMBERS)])
        if isinstance(old, (list, tuple)) and old:
            items = rng.choice([old[1:], old[::-1], [*old, old[0]], [rng.choice(_NUMBERS), *old[1:]], old[:0]])
            return type(old)(items)
        if isinstance(old, StoredTensor):
            shape = rng.choice([(), (0,), (1,), old.shape[1:], old.shape[::-1], (math.prod(old.shape) // 2,)])
            return replace(old, shape=shape, strides=row_major(shape), dtype=rng.choice([old.dtype, "uint8"]))
    values = [[], {}, [None], [[]], {"a": 1}]
    if not is_json:
        values += [b"x", (), {1: 2}, Size((2**40,)), Global("a", "B"), Inert(Global("a", "B")), rng.choice(nodes)]
        values += [StoredTensor.of(np.ones(shape, dtype)) for shape in ((), (3,)) for dtype in ("float32", "int64")]
    return rng.choice(rng.choice([_ATOMS, values]))


def mutate_tree(rng: Random, root: Any, is_json: bool = False) -> None:
    """Replace, rename or drop one entry. Going down at random favours the few shallow ones, which steer a reader."""
    nodes = [node for node, _ in walk(root)]
    holders = [node for node in nodes if isinstance(node, (dict, list)) and node]
    if not holders:
        return
    holder = rng.choice([holders[0], holders[0], rng.choice(holders)])
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        inner = holder[key].state if isinstance(holder[key], Inert) else holder[key]
        if not (isinstance(inner, (dict, list)) and inner and rng.random() < 0.7):
            break
        holder = inner
    action = rng.random()
    if action < 0.15:
        del holder[key]
    elif action < 0.25 and isinstance(holder, dict):
        holder[rng.choice([atom for atom in _ATOMS if isinstance(atom, str) or not is_json])] = holder.pop(key)
    else:
        holder[key] = _other_value(rng, holder[key], nodes, is_json)


def _any_torch_file(rng: Random, folder: Path) -> Path:
    original = rng.choice(sorted(rng.choice(cases(*_DEEPSPEED_CASES)).rglob("*.pt")))
    return Path(shutil.copyfile(original, folder / original.name))


def _any_legacy_file(rng: Random, folder: Path) -> Path:
    path = _any_torch_file(rng, folder)
    save_legacy(torch_load.load(str(path)).root, path)
    return path


def _any_rules_file(rng: Random, folder: Path) -> Path:
    return Path(shutil.copyfile(rng.choice(sorted(CONFIGS.glob("*.toml"))), folder / "rules.toml"))


def _copy(original: Path, folder: Path) -> Path:
    return Path(shutil.copytree(original, folder / original.name, copy_function=shutil.copyfile))


def _any_deepspeed_folder(rng: Random, folder: Path) -> Path:
    return _copy(tag_of(rng.choice(cases(*_DEEPSPEED_CASES)) / "ckpt"), folder)


def _any_universal_folder(rng: Random, folder: Path) -> Path:
    return _copy(rng.choice(sorted((DATA / "formats").glob("universal-*"))), folder)


def _any_dcp_folder(rng: Random, folder: Path) -> Path:
    if rng.random() < 0.25:  # ours has whole objects as items
        return Path(unickpt.convert(_OTHER, folder / "dcp", to="dcp", workers=1))
    return _copy(rng.choice(cases("dcp", "mcore")) / "ckpt", folder)


def _any_safetensors_folder(rng: Random, folder: Path) -> Path:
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


def _any_rank_files(rng: Random, folder: Path) -> Path:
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


def _any_fp8_file(rng: Random, folder: Path) -> Path:
    original = rng.choice(sorted(sample("te-extra-state-encodings").glob("*-delayed.pt")))
    return Path(shutil.copyfile(original, folder / original.name))


def change_bytes(rng: Random, path: Path, words: list[bytes] = _WORDS) -> None:
    path.write_bytes(mutate_bytes(rng, path.read_bytes(), words))


def change_pickle(rng: Random, path: Path) -> None:
    """With the checksum mended, so that the unpickler sees it."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, mutate_bytes(rng, old.read(name)) if name.endswith("/data.pkl") else old.read(name))


def change_structure(rng: Random, paths: list[Path]) -> None:
    """The same change in each file, so that ranks still agree."""
    seed = rng.random()
    for path in paths:
        file, same = torch_load.load(str(path)), Random(seed)
        for _ in range(same.choice([1, 1, 2])):
            mutate_tree(same, file.root)
        with contextlib.suppress(unickpt.UnickptError, ValueError):  # a tensor may now reach past its file
            save(file.root, path, path.stem)


def change_folder(rng: Random, folder: Path) -> None:
    files = sorted(folder.glob("*.pt"))
    kind = rng.choice(["mp_rank_*model_states", "mp_rank_*model_states", "optim_states", "model_states"])
    alike, action = sorted(folder.glob(f"*{kind}.pt")) or files, rng.random()
    if action < 0.05:
        rng.choice(files).unlink()
    elif action < 0.1:
        rng.choice(files).write_bytes(rng.choice(files).read_bytes())
    else:
        change_structure(rng, rng.choice([alike, alike[:1], [rng.choice(alike)]]))


def change_manifest(rng: Random, folder: Path) -> None:
    """Or a file that it lists. The checksums are mended, except after a change to its text."""
    path, action = folder / manifest.NAME, rng.random()
    contents = json.loads(path.read_text())
    if action < 0.1:
        change_bytes(rng, path)
        return
    if action < 0.4:
        name = rng.choice([manifest.STATE_FILE, manifest.model_file(0)])
        change_structure(rng, [folder / name])
        with zipfile.ZipFile(folder / name) as archive:
            crcs = {entry.filename.partition("/")[2]: entry.CRC for entry in archive.infolist()}
        contents["files"][name]["crc32"] = crcs
    else:
        mutate_tree(rng, contents, is_json=True)
    write_manifest(folder, contents)


def _mutate_object(rng: Random, root: Any) -> None:
    """Objects keep what steers a reader in their state and arguments, and under keys."""
    node = rng.choice([node for node, _ in walk(root) if isinstance(node, (Inert, dict))])
    parts = [node.args, node.state] if isinstance(node, Inert) else [node]
    mutate_tree(rng, parts if isinstance(node, Inert) else node)
    if isinstance(node, Inert) and len(parts) == 2 and isinstance(parts[0], tuple):
        node.args, node.state = parts


def change_dcp(rng: Random, folder: Path) -> None:
    path, action = folder / METADATA, rng.random()
    if action < 0.15:
        change_bytes(rng, rng.choice(sorted(folder.iterdir())))
        return
    root = torch_load.load_pickle(path.read_bytes(), str(path))
    if action < 0.5:
        mutate_tree(rng, root)
    else:
        _mutate_object(rng, root)
    path.write_bytes(plain_pickle.dumps(root))


def change_safetensors(rng: Random, folder: Path) -> None:
    path = rng.choice(sorted(folder.iterdir()))
    if rng.random() < 0.2:
        change_bytes(rng, path)
        return
    data, is_index = path.read_bytes(), path.suffix == ".json"
    end = len(data) if is_index else 8 + int.from_bytes(data[:8], "little")
    contents = json.loads(data[0 if is_index else 8 : end])
    mutate_tree(rng, contents, is_json=True)
    text = json.dumps(contents).encode()
    path.write_bytes(text if is_index else len(text).to_bytes(8, "little") + text + data[end:])


def change_rank_files(rng: Random, folder: Path) -> None:
    path = rng.choice(sorted(folder.rglob("*.pt")) or sorted(folder.iterdir()))
    if path.suffix != ".pt":
        change_bytes(rng, path)
    elif rng.random() < 0.5:
        change_structure(rng, rng.choice([[path], sorted(path.parent.glob("*.pt"))]))
    else:
        root = torch_load.load(str(path)).root
        _mutate_object(rng, root)
        with contextlib.suppress(unickpt.UnickptError, ValueError):
            save(root, path, path.stem)


def _extra_state(path: Path) -> tuple[dict[str, Any], str]:
    root = torch_load.load(str(path)).root
    return root, next(key for key in root if key.endswith("_extra_state"))


def change_fp8_state(rng: Random, path: Path) -> None:
    shutil.copyfile(path, path.with_suffix(".intact"))
    root, key = _extra_state(path)
    decoded = decode(root[key], str(path))
    if isinstance(root[key], StoredTensor) and rng.random() < 0.4:
        root[key] = StoredTensor.of(np.frombuffer(mutate_bytes(rng, values_of(root[key]).tobytes()), np.uint8))
    elif rng.random() < 0.1:
        root[key] = StoredTensor.of(np.frombuffer(b"\x80\x02cos\nsystem\n.", np.uint8))
    else:
        mutate_tree(rng, decoded.state)
        with contextlib.suppress(unickpt.UnickptError):
            root[key] = decoded.encode(decoded.state)
    with contextlib.suppress(unickpt.UnickptError, ValueError):
        save(root, path, path.stem)


def _file_steps(path: Path) -> list[Callable[[], object]]:
    def root() -> Any:
        return torch_load.load(str(path)).root

    return [lambda: fingerprint(root()), lambda: plain(root()), lambda: save(root(), path.with_suffix(".copy"))]


def _rules_steps(path: Path) -> list[Callable[[], object]]:
    return [lambda: load_rules(path).unmatched(["2.attention.dense.weight", "tied_modules.vocabulary.weight"])]


def checkpoint_steps(path: Path) -> list[Callable[[], object]]:
    def inspect() -> object:
        found = describe(opening.read_index(path, None, None, peek=False), True)
        return json.dumps(found), list(reports.inspected(found))

    def export() -> object:
        """One format for each case, by the number of its folder."""
        to = ("dcp", "torch", "safetensors")[sum(path.parent.name.encode()) % 3]
        more: dict[str, Any] = {"with_optimizer": to == "torch" and path.is_dir(), "extra_state": "compact"}
        return unickpt.convert(path, path.parent / "export", to=to, **more, **options)

    output = path.parent / "output"
    options: dict[str, Any] = {"strict": False, "workers": 1}
    return [
        lambda: list(reports.converted(unickpt.convert(path, output, **options))),
        lambda: list(reports.verified(unickpt.verify(path, **options))),
        lambda: list(reports.compared(unickpt.diff(path, output if output.exists() else _OTHER, **options))),
        inspect,
        export,
    ]


def _fp8_steps(path: Path) -> list[Callable[[], object]]:
    def both() -> list[Any]:
        return [root[key] for root, key in map(_extra_state, (path, path.with_suffix(".intact")))]

    def inspect() -> object:
        return list(reports.inspected(describe(opening.read_index(path, None, None), True)))

    return [
        inspect,
        lambda: joined(both(), str(path)),
        lambda: joined(both()[::-1], str(path)),
        lambda: [change(both()[0], str(path)) for change in (compacted, emptied)],
    ]


_OTHER = sample("ds0.20-zero1-bf16-dp2-richclient")


class Target(NamedTuple):
    sample: Callable[[Random, Path], Path]  # puts an intact input in the folder
    mutate: Callable[[Random, Path], None]
    steps: Callable[[Path], list[Callable[[], object]]]  # what a user might do with it


TARGETS = {
    "zip": Target(_any_torch_file, change_bytes, _file_steps),
    "legacy": Target(_any_legacy_file, change_bytes, _file_steps),
    "pickle": Target(_any_torch_file, change_pickle, _file_steps),
    "rules": Target(_any_rules_file, partial(change_bytes, words=[w.encode() for w in _RULE_WORDS]), _rules_steps),
    "manifest": Target(_any_universal_folder, change_manifest, checkpoint_steps),
    "deepspeed": Target(_any_deepspeed_folder, change_folder, checkpoint_steps),
    "dcp": Target(_any_dcp_folder, change_dcp, checkpoint_steps),
    "safetensors": Target(_any_safetensors_folder, change_safetensors, checkpoint_steps),
    "ranks": Target(_any_rank_files, change_rank_files, checkpoint_steps),
    "fp8": Target(_any_fp8_file, change_fp8_state, _fp8_steps),
}


class Outcome(NamedTuple):
    case: int
    kind: str  # accepted or refused, by the first step; or failed
    detail: str = ""


def _run_case(name: str, seed: int, case: int, folder: Path) -> Outcome:
    target, rng, refusals = TARGETS[name], Random(f"{name} {seed} {case}"), []
    try:
        path = target.sample(rng, folder)
        target.mutate(rng, path)
        for number, step in enumerate(target.steps(path)):
            try:
                step()
            except unickpt.UnickptError as error:
                refusals.append((number, str(error).encode()))
    except Exception:
        return Outcome(case, "failed", traceback.format_exc(limit=-4))
    return Outcome(case, "refused" if refusals and refusals[0][0] == 0 else "accepted")


def cap_resources(seconds: int = SECONDS, memory: int = MEMORY_BYTES) -> None:
    """For a child process, which is killed when its time is up."""
    with contextlib.suppress(FileNotFoundError):  # only Linux has it, and enforces the cap
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + memory, held + memory))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)


def _work(name: str, seed: int, numbers: range, folder: Path, results: Connection) -> None:
    cap_resources()
    logging.disable(logging.WARNING)
    os.fsync = lambda _: None  # most of a small conversion's time
    for case in numbers:
        signal.alarm(SECONDS)
        (folder / str(case)).mkdir()
        outcome = _run_case(name, seed, case, folder / str(case))
        if outcome.kind != "failed":
            shutil.rmtree(folder / str(case))
        results.send(outcome)


def fuzz(name: str, seed: int, numbers: range, folder: Path) -> list[Outcome]:
    """The inputs that failed stay in `folder`."""
    outcomes: list[Outcome] = []
    context = multiprocessing.get_context("fork")
    while rest := numbers[len(outcomes) :]:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(name, seed, rest, folder, sender))
        child.start()
        sender.close()
        with receiver, contextlib.suppress(EOFError):
            while True:
                outcomes.append(receiver.recv())
        child.join()
        if len(outcomes) < len(numbers):
            cause = "ran out of time" if child.exitcode == -signal.SIGALRM else f"ended with status {child.exitcode}"
            outcomes.append(Outcome(numbers[len(outcomes)], "failed", f"The process {cause}."))
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=500, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the first case's number, to repeat a failure")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the inputs that fail")
    args = parser.parse_args()
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"unknown target: {', '.join(sorted(unknown))}")
    has_failed = False
    for name in args.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = fuzz(name, args.seed, range(args.first, args.first + args.cases), Path(folder))
            if args.keep:
                shutil.copytree(folder, args.keep / name, dirs_exist_ok=True)
        failures = {outcome.detail: outcome.case for outcome in reversed(outcomes) if outcome.kind == "failed"}
        for detail, case in failures.items():
            print(f"{name} --seed {args.seed} --first {case} --cases 1\n{detail}")
        print(name, dict(Counter(outcome.kind for outcome in outcomes)), flush=True)
        has_failed |= bool(failures)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
