"""Ask the installed transformers whether a class finds its weights among some names and shapes.

It runs in a process of its own: inside a ZeRO-3 job `from_pretrained` would wait for the other ranks, and the caller
should not have to import torch. No weight is read, nothing is downloaded, and no code from the model's folder runs.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_START = "import sys; sys.path[:] = sys.argv[1:]; from unickpt.export.class_probe import answer; answer()"
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "0"}
_SECONDS = 600
# They choose kernels, code or a quantiser, and no weight.
_NOT_FOR_THE_PROBE = ("_implementation", "quantization_config", "fusion_config", "distributed_config", "auto_map")
_KINDS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SEQUENCE_CLASSIFICATION")


class Verdict(NamedTuple):
    """What `from_pretrained` reports. Without an `architecture` it could not be asked, and `cause` says why."""

    architecture: str | None
    missing: list[str]
    unexpected: list[str]
    mismatched: list[tuple[str, list[int], list[int]]]  # with the shape given, and the class's
    cause: str = ""


def ask_transformers(config: dict[str, Any], architecture: str | None, tensors: Mapping[str, Any]) -> Verdict:
    """`tensors` gives each one's type and shape. Without an `architecture` it tries the model type's usual classes."""
    command = [sys.executable, "-c", _START, *filter(None, sys.path)]
    question = json.dumps([_strip(config), architecture, tensors])
    try:
        done = subprocess.run(
            command, input=question, capture_output=True, text=True, timeout=_SECONDS, env=os.environ | _ENVIRONMENT
        )
    except subprocess.TimeoutExpired:
        return Verdict(None, [], [], [], f"transformers did not build it within {_SECONDS} s")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2][:300]
        return Verdict(None, [], [], [], f"transformers could not tell its weights ({last_line})")
    return Verdict(*json.loads(done.stdout.splitlines()[-1]))


def _strip(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _strip(value) for key, value in config.items() if not any(part in key for part in _NOT_FOR_THE_PROBE)}


def answer() -> None:
    """The other process's part."""
    import tempfile

    import transformers

    values, architecture, tensors = json.load(sys.stdin)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(values, file)
        file.flush()
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_json_file(file.name)
    mappings = [getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _KINDS] + [transformers.MODEL_MAPPING]
    usual = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    verdicts = []
    for kind in [getattr(transformers, architecture)] if architecture else usual:
        verdicts.append(verdict := _load(kind, config, tensors))
        if not (verdict.missing or verdict.unexpected or verdict.mismatched):
            break
    print("\n" + json.dumps(min(verdicts, key=lambda each: len(each.missing + each.unexpected) + len(each.mismatched))))


def _load(kind: Any, config: Any, tensors: Mapping[str, Any]) -> Verdict:
    import torch
    import transformers

    if not issubclass(kind, transformers.PreTrainedModel):
        raise TypeError(f"{kind.__name__} is not a model")
    state = {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, (dtype, shape) in tensors.items()
    }
    options = {"device_map": "meta", "ignore_mismatched_sizes": True, "use_kernels": False, "dtype": torch.float32}
    _, found = kind.from_pretrained(None, config=config, state_dict=state, output_loading_info=True, **options)
    mismatched = [(name, list(given), list(own)) for name, given, own in sorted(found["mismatched_keys"])]
    return Verdict(kind.__name__, sorted(found["missing_keys"]), sorted(found["unexpected_keys"]), mismatched)
