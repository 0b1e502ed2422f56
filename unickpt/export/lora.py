"""A LoRA run: its configuration, and its tensors under the keys of PEFT's own file."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unickpt.containers import safetensors
from unickpt.core.edits import without_wrappers
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.placement import VALUE, Placement
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import DamagedCheckpointError, ModelMismatchError, UnsupportedCheckpointError, UsageError, listed
from unickpt.export.base_model import Base, with_files
from unickpt.formats.pytorch.write import state_dicts
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import is_vocabulary, read_json
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VERL_META
from unickpt.storage import source

_UNNAMED = "default"


@dataclass
class LoraRun:
    """The tensors are by their keys in an adapter's file. A tied one has several keys."""

    index: Index
    config: dict[str, Any]
    config_path: str
    learned: dict[str, Tensor]  # all that differs from the base
    frozen: dict[str, Tensor]  # the base's, as far as the run saved them
    copies: set[str]  # the base's names of the `modules_to_save`, which end any tie
    others: list[str]  # the names of frozen adapters
    report: Report


def has_adapter(index: Index) -> bool:
    return any(map(peft.is_adapters_own, index.tensors))


def require_lora(index: Index) -> None:
    """Raises for a run of another of PEFT's methods."""
    if not has_adapter(index) and any(name.startswith(peft.PREFIX) for name in index.tensors):
        raise UnsupportedCheckpointError(
            f"{index.path}: is a PEFT run, but not of LoRA, the one method that unickpt exports. Load it into the "
            "model with unickpt.load, and call save_pretrained."
        )


def read_lora_run(index: Index, base: Base | None, report: Report) -> LoraRun:
    index = without_wrappers(index)
    require_lora(index)
    if not has_adapter(index):
        raise UsageError(f"{index.path}: has no LoRA tensors. For a whole model, use --to hf.")
    if index.model.lost:
        raise UnsupportedCheckpointError(
            f"{index.path}: the run trained {listed(index.model.lost, 3)}, but saved only its adapter, so no export "
            "would be its model. List such modules in modules_to_save. --to safetensors writes what there is."
        )
    name, others = _trained_adapter(index)
    path = _find_config(index, name, others, base)
    others = sorted({*others, *_adapters_beside(path, name)})
    adapter = LoraRun(
        index=with_files(index, [path]),
        config=_read_config(path, index),
        config_path=path,
        learned={},
        frozen={},
        copies=set(),
        others=others,
        report=report,
    )
    _check_kind(adapter)
    report.note(f"The adapter has r={adapter.config['r']} and lora_alpha={adapter.config['lora_alpha']}, by {path}.")
    is_trained, unused = _tells_trained(index, adapter.config), list[Tensor]()
    for own, tensor in state_dicts.list_weights(index).items():
        key = peft.parse_key(_from_prefix(own))
        if key.adapter not in (None, name) or peft.is_replaced(own):
            unused.append(tensor)
            continue
        is_learned = key.adapter is not None or peft.is_adapters_own(own) or is_trained(own, tensor)
        (adapter.learned if is_learned else adapter.frozen)[key.saved] = tensor
        if is_learned and peft.is_module_to_save(adapter.config, key.saved):
            adapter.copies.add(peft.to_base_name(key.saved))
    report.omit_tensors(unused, "no place", "they are another adapter's, or replaced by this one's modules_to_save")
    _add_saved_embeddings(adapter)
    _check_factors(adapter)
    return adapter


def _from_prefix(name: str) -> str:
    """A training wrapper may add a prefix, and transformers' own `add_adapter` leaves PEFT's out."""
    return peft.PREFIX + name.partition(peft.PREFIX)[2] if peft.PREFIX in name else peft.PREFIX + name


def _trained_adapter(index: Index) -> tuple[str, list[str]]:
    """Its name, and those of the frozen ones, such as the reference of a preference run."""
    by_name = [(peft.parse_key(index.model.job_names.get(name, name)).adapter, t) for name, t in index.tensors.items()]
    names = list(dict.fromkeys(name for name, _ in by_name if name))
    trained = list(dict.fromkeys(name for name, tensor in by_name if name and tensor.role == "trained")) or names
    if len(trained) > 1:
        raise UnsupportedCheckpointError(
            f"{index.path}: trains several adapters ({listed(trained)}), and does not record which are active. "
            "Export them all with --to safetensors, or give the folder in which PEFT saved one."
        )
    return trained[0] if trained else _UNNAMED, [name for name in names if name not in trained]


def _adapters_beside(config_path: str, name: str) -> list[str]:
    """A Trainer saves no frozen parameter under ZeRO, but PEFT has saved each adapter's folder."""
    folder = os.path.dirname(config_path)
    root = os.path.dirname(folder) if os.path.basename(folder) == name else folder
    folders = {each: os.path.join(root, each) for each in source.list_folder(root).folders} | {_UNNAMED: root}
    found = [each for each, path in folders.items() if source.exists(os.path.join(path, ADAPTER_CONFIG))]
    return [each for each in found if folders[each] != folder and not each.startswith("checkpoint-")]


def _find_config(index: Index, name: str, others: list[str], base: Base | None) -> str:
    """PEFT saves an adapter that has a name in a folder of that name, and verl in `lora_adapter`."""
    roots = (
        ([index.path] if source.is_folder(index.path) else [])
        + [os.path.dirname(index.path)]
        + ([base.folder] if base else [])
    )
    inner = (name, "", "lora_adapter") if source.stays_inside(name) else ("",)
    inner = (name,) if _UNNAMED in others else inner  # the one at the top is that adapter's
    paths = (os.path.join(root, folder, ADAPTER_CONFIG) for root in roots for folder in inner)
    if not (path := next(filter(source.exists, [*paths, os.path.join(index.path, VERL_META)]), None)):
        raise UsageError(
            f"{index.path}: has no {os.path.join(inner[0] if _UNNAMED in others else '', ADAPTER_CONFIG)} beside it, "
            "and no tensor tells lora_alpha. Write it there, or in the --base folder, with the run's "
            "`LoraConfig(...).save_pretrained(FOLDER)`."
        )
    return path


def _read_config(path: str, index: Index) -> dict[str, Any]:
    """verl records only the rank, lora_alpha and the task, and sets nothing else that a merge depends on."""
    config = read_json(path)
    if os.path.basename(path) != VERL_META:
        return config
    factors = (peft.parse_factor(peft.parse_key(_from_prefix(name)).saved) for name in index.tensors)
    modules = sorted({factor.module for factor in factors if factor})
    return {"peft_type": "LORA", "target_modules": modules} | {
        key: config.get(key) for key in ("r", "lora_alpha", "task_type")
    }


def _check_kind(adapter: LoraRun) -> None:
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise UnsupportedCheckpointError(
            f"{adapter.config_path}: its peft_type is {config.get('peft_type')!r}, and only LORA is known. "
            "--to safetensors writes the tensors under the run's own names."
        )
    patterns = [config.get(key) or {} for key in ("rank_pattern", "alpha_pattern")]
    numbers = [config.get("r"), config.get("lora_alpha"), *(n for each in patterns for n in fields(each).values())]
    if not all(isinstance(each, dict) for each in patterns) or not all(type(n) in (int, float) for n in numbers):
        raise UsageError(f"{adapter.config_path}: r, lora_alpha and their patterns must be numbers. Copy it again.")


def _tells_trained(index: Index, config: dict[str, Any]) -> Callable[[str, Tensor], bool]:
    """A whole state dict without its optimizer passes for trained throughout. Then the configuration has to tell."""
    layers = [t for name, t in index.tensors.items() if name.endswith(".base_layer.weight")]
    layers = [t for t in layers if not is_vocabulary(peft.to_base_name(t.name))]
    if any(group.names for group in index.training.groups) or not any(t.role == "trained" for t in layers):
        return lambda name, tensor: tensor.role == "trained"
    biases = {"all": "bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""))
    return lambda name, tensor: bool(biases and name.endswith(biases))


def _add_saved_embeddings(adapter: LoraRun) -> None:
    """Embeddings that were resized and frozen are only in PEFT's own file. Under ZeRO-3 that may be empty."""
    path = os.path.join(os.path.dirname(adapter.config_path), ADAPTER_WEIGHTS)
    if not source.exists(path) or path in adapter.index.origin.files:
        return
    try:
        stored = safetensors.load(path).tensors
    except DamagedCheckpointError as error:
        problem = f"{error.problems[0]} Only this file would hold embeddings that the run resized and froze."
        adapter.report.refuse_if_strict(DamagedCheckpointError, problem, "it resized none")
        return
    for key, saved in stored.items():
        is_embedding = is_vocabulary(peft.to_base_name(key))
        if is_embedding and len(saved.shape) == 2 and 0 not in saved.shape and key not in adapter.learned:
            own = Tensor(key, "frozen", {VALUE: View.of(key, saved.shard)}, Placement(), saved.dtype)
            adapter.learned[key] = adapter.frozen.pop(key, own)
            adapter.index = with_files(adapter.index, [path])


def _check_factors(adapter: LoraRun) -> None:
    ranks: dict[str, dict[str, int]] = {}
    for key, tensor in adapter.learned.items():
        if (factor := peft.parse_factor(key)) and factor.side != peft.LENGTHS and len(tensor.shape) > 1:
            ranks.setdefault(factor.module + ".base_layer" * factor.depth, {})[factor.side] = tensor.shape[
                factor.side == "B"
            ]
    if lone := [module for module, sides in ranks.items() if len(sides) < 2]:
        raise UnsupportedCheckpointError(
            f"{adapter.index.path}: has only one of lora_A and lora_B for {listed(lone, 3)}. The other was "
            f"frozen and not saved, so give the {ADAPTER_WEIGHTS} that PEFT wrote."
        )
    if any(adapter.config.get(key) for key in peft.WITH_OTHER_RANKS):
        return
    if wrong := [m for m, sides in ranks.items() if set(sides.values()) != {peft.get_rank(adapter.config, m)}]:
        stated, found = peft.get_rank(adapter.config, wrong[0]), ranks[wrong[0]]["A"]
        raise ModelMismatchError(
            f"{adapter.config_path}: is another run's: it gives {wrong[0]} the rank {stated}, and {adapter.index.path} "
            f"has {found}. Put the run's own there."
        )


def make_merge_error(adapter: LoraRun, causes: list[str]) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{adapter.index.path}: cannot be merged exactly, because of {listed(causes)}. Write the adapter with "
        "--to peft, and merge it with PEFT's merge_and_unload()."
    )


def has_frozen_layers(adapter: LoraRun) -> bool:
    return any(key.endswith(".base_layer.weight") for key in adapter.frozen)


def list_plain_tensors(adapter: LoraRun) -> dict[str, Tensor]:
    """What the run saved of the model itself, by its name without an adapter. Raises if no merge is exact."""
    causes = list(peft.list_unmergeable(adapter.config, has_frozen_layers(adapter)))
    causes = causes or [key for key in adapter.learned if peft.is_adapters_own(key) and not peft.parse_factor(key)]
    if causes:
        raise make_merge_error(adapter, causes)
    tensors = adapter.frozen | adapter.learned
    return {peft.to_base_name(key): tensor for key, tensor in tensors.items() if not peft.is_adapters_own(key)}
