"""Mutates an input of each format, so that the change gets past its outer checks."""

import contextlib
import io
import json
import shutil
import zipfile
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import unickpt
from tests.support.files import save, write_manifest
from tools.fuzz.mutations import WORDS, mutate_bytes, mutate_object, mutate_tree
from unickpt.containers import plain_pickle, torch_load
from unickpt.core.objects import StoredTensor
from unickpt.formats.deepspeed.universal import manifest
from unickpt.formats.pytorch.names import METADATA
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.transfer.values import read_values


def change_bytes(rng: Random, path: Path, words: list[bytes] = WORDS) -> None:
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


def change_dcp(rng: Random, folder: Path) -> None:
    path, action = folder / METADATA, rng.random()
    if action < 0.15:
        change_bytes(rng, rng.choice(sorted(folder.iterdir())))
        return
    root = torch_load.load_pickle(path.read_bytes(), str(path))
    if action < 0.5:
        mutate_tree(rng, root)
    else:
        mutate_object(rng, root)
    path.write_bytes(plain_pickle.dumps(root))


def change_safetensors(rng: Random, folder: Path) -> None:
    path = rng.choice(sorted(folder.glob("model*")))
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
        mutate_object(rng, root)
        with contextlib.suppress(unickpt.UnickptError, ValueError):
            save(root, path, path.stem)


def extra_state(path: Path) -> tuple[dict[str, Any], str]:
    root = torch_load.load(str(path)).root
    return root, next(key for key in root if key.endswith("_extra_state"))


def change_fp8_state(rng: Random, path: Path) -> None:
    shutil.copyfile(path, path.with_suffix(".intact"))
    root, key = extra_state(path)
    decoded = decode(root[key], str(path))
    if isinstance(root[key], StoredTensor) and rng.random() < 0.4:
        root[key] = StoredTensor.of(np.frombuffer(mutate_bytes(rng, read_values(root[key]).tobytes()), np.uint8))
    elif rng.random() < 0.1:
        root[key] = StoredTensor.of(np.frombuffer(b"\x80\x02cos\nsystem\n.", np.uint8))
    else:
        mutate_tree(rng, decoded.state)
        with contextlib.suppress(unickpt.UnickptError):
            root[key] = decoded.encode(decoded.state)
    with contextlib.suppress(unickpt.UnickptError, ValueError):
        save(root, path, path.stem)
