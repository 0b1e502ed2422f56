"""GPT-NeoX saves a few sizes as `args` in the client state, and its configuration files in the tag folder."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

from unickpt.core.objects import fields
from unickpt.errors import UnickptError
from unickpt.storage import source

FOLDER, SUFFIXES = "configs", (".yml", ".yaml", ".json")
CONFIGS = "neox_configs"  # in the client state: the files' text by name, so that every output carries it
SEQUENTIAL = "sequential."  # begins every name if pipe_parallel_size is 0
FIRST_LAYER = 2  # after the embedding and a transposition
USUAL_PARTITION = "type:transformer|mlp"
_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "padded_vocab_size", "model_parallel_size")
_LARGEST_FILE = 1 << 20


class NeoxInfo(NamedTuple):
    """The settings of a saved or a running job. What its files leave out has NeoX's default."""

    args: dict[str, Any]
    has_files: bool  # else only the sizes are known

    @property
    def vocab_multiple(self) -> int:
        return int(self.args.get("make_vocab_size_divisible_by") or 1)

    @property
    def least_vocab_size(self) -> int:
        """Nothing records the size without padding."""
        return int(self.args["padded_vocab_size"] - self.vocab_multiple * self.args["model_parallel_size"] + 1)

    def list_stage_starts(self, pp: int) -> list[int] | None:
        """Of each later stage. NeoX's usual method also counts the two transpositions as layers."""
        share, rest = divmod(self.args["num_layers"] + 2, pp)
        is_usual = self.has_files and self.args.get("pipe_partition_method", USUAL_PARTITION) == USUAL_PARTITION
        return [1 + share * stage + min(stage, rest) for stage in range(1, pp)] if share and is_usual else None


def _has_args(client: dict[Any, Any]) -> bool:
    args = client.get("args")
    return type(args) is dict and all(type(args.get(key)) is int and args[key] > 0 for key in _SIZES)


def parse_neox(client: dict[Any, Any]) -> NeoxInfo | None:
    """None unless GPT-NeoX saved the client state."""
    if not _has_args(client):
        return None
    texts = fields(client.get(CONFIGS)).values()
    return NeoxInfo({key: value for text in texts for key, value in _parse(text).items()} | client["args"], bool(texts))


@lru_cache(maxsize=16)
def _parse(text: str) -> dict[str, Any]:
    import yaml

    try:
        return {str(key).replace("-", "_"): value for key, value in dict(yaml.safe_load(text)).items()}
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def read_configs(client: dict[Any, Any], folder: str, warnings: list[str]) -> dict[str, str]:
    """Each file's text by its path; none, unless all can be read."""
    path = os.path.join(folder, FOLDER)
    if not _has_args(client) or not source.is_folder(path):
        return {}
    names = [name for name in source.list_folder(path).files if name.endswith(SUFFIXES)]
    texts = {}
    for file in (os.path.join(path, name) for name in names if not name.startswith(".")):
        try:
            texts[file] = source.read_text(file, _LARGEST_FILE)
            _parse(texts[file])
        except (ValueError, UnickptError) as error:
            warnings.append(
                f"{file}: is not a configuration of GPT-NeoX's ({error}), so the run's settings are unknown."
            )
            return {}
    return texts


def with_layout(client: dict[Any, Any], tp: int, rows: int | None, multiple: int | None = None) -> dict[Any, Any]:
    """NeoX's loader asserts that each of the saved `args` is the job's."""
    if not _has_args(client):
        return client
    changes = {"model_parallel_size": tp, "padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}
    return client | {"args": client["args"] | {key: value for key, value in changes.items() if value}}
