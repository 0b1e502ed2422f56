"""The other process of `class_probe`. It answers a line of JSON with another, and imports transformers to do so."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

_Described = Mapping[str, Any]


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # models print
    for line in sys.stdin:
        question, config, *arguments = json.loads(line)
        try:
            answer = json.dumps([True, _QUESTIONS[question](json.dumps(config), *arguments)])
        except Exception as error:
            answer = json.dumps([False, " ".join(f"{type(error).__name__}: {error}".split())[:300]])
        print(answer, file=answers, flush=True)


def _read_config(text: str) -> Any:
    import transformers

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        file.write(text)
        file.flush()
        return transformers.CONFIG_MAPPING[json.loads(text)["model_type"]].from_json_file(file.name)


def _find_class(name: str, config: Any) -> tuple[Any, Any]:
    """The text model of a multimodal one takes its part of the configuration, as with the Auto classes."""
    import transformers

    if not issubclass(kind := getattr(transformers, name), transformers.PreTrainedModel):
        raise TypeError(f"{name} is not a model")
    return kind, config.get_text_config() if kind.config_class is config.sub_configs.get("text_config") else config


@lru_cache(maxsize=4)
def _build(config: str, name: str) -> Any:
    from unickpt.models import tracing

    return tracing.build_empty(*_find_class(name, _read_config(config)))


def _list_classes(config: str, kinds: list[str]) -> list[str]:
    """Those that the Auto classes of these kinds would choose."""
    import transformers

    own = type(_read_config(config))
    mappings = [getattr(transformers, f"MODEL_FOR_{kind}_MAPPING" if kind else "MODEL_MAPPING") for kind in kinds]
    found = [mapping[own] for mapping in mappings if own in mapping]
    return [kind.__name__ for each in found for kind in (each if isinstance(each, (list, tuple)) else [each])]


def _traced(name: str) -> Callable[..., Any]:
    def answer(config: str, architecture: str, *arguments: Any) -> Any:
        from unickpt.models import tracing

        return getattr(tracing, name)(_build(config, architecture), *arguments)

    return answer


def _try_loading(config: str, architecture: str, tensors: _Described) -> dict[str, Any]:
    """What `from_pretrained` itself reports."""
    import torch

    kind, own = _find_class(architecture, _read_config(config))
    state = {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, (dtype, shape) in tensors.items()
    }
    options = {"device_map": "meta", "ignore_mismatched_sizes": True, "use_kernels": False, "dtype": torch.float32}
    _, found = kind.from_pretrained(None, config=own, state_dict=state, output_loading_info=True, **options)
    return {
        "missing": sorted(found["missing_keys"]),
        "unexpected": sorted(found["unexpected_keys"]),
        "mismatched": [
            f"{name} as {list(given)}, not {list(own)}" for name, given, own in sorted(found["mismatched_keys"])
        ],
    }


_QUESTIONS: dict[str, Callable[..., Any]] = {"list_classes": _list_classes, "try_loading": _try_loading}
_QUESTIONS |= {name: _traced(name) for name in ("describe_class", "trace_load", "trace_save")}
