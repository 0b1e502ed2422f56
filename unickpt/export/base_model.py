"""The Hugging Face folder that supplies what a checkpoint lacks."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from unickpt.checkpoint.find import Located
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.core.index import Index
from unickpt.errors import CheckpointNotFoundError, UsageError
from unickpt.formats.pytorch.names import has_model_file
from unickpt.formats.registry import MODEL_FOLDER
from unickpt.frameworks.huggingface.config import CONFIG
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from unickpt.models import hub_files
from unickpt.models.canonical import StatedConfig, read_config
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute


@dataclass(frozen=True)
class Base:
    """What --base names."""

    folder: str
    strict: bool = field(default=True, compare=False)

    @classmethod
    def at(cls, path: PathLike, strict: bool = True) -> "Base":
        folder = absolute(path)
        if not source.exists(folder):
            raise CheckpointNotFoundError(
                f"{folder}: does not exist. --base is a folder; `hf download NAME --local-dir DIR` makes one."
            )
        if not source.is_folder(folder) and os.path.basename(folder) not in (CONFIG, ADAPTER_CONFIG):
            raise UsageError(f"{folder}: is a file. --base is the folder that holds the model's {CONFIG}.")
        return cls(folder if source.is_folder(folder) else os.path.dirname(folder), strict)

    @property
    def has_config(self) -> bool:
        return source.exists(os.path.join(self.folder, CONFIG))

    @property
    def config(self) -> StatedConfig:
        if not source.exists(path := os.path.join(self.folder, CONFIG)):
            raise UsageError(
                f"{self.folder}: has no {CONFIG}. --base is one model's folder, such as a pipeline's unet."
            )
        return read_config(path)

    @property
    def companions(self) -> dict[str, str]:
        return hub_files.find_in_folder(self.folder)

    def weights(self) -> Index | None:
        """None if it holds only a configuration."""
        listing = source.list_folder(self.folder)
        if not has_model_file(listing._replace(files=[name for name in listing.files if name != ADAPTER_WEIGHTS])):
            return None
        return open_index(Located(self.folder, MODEL_FOLDER), make_read_options(None, weights_only=True), self.strict)


def with_files(index: Index, paths: Iterable[str], other: Index | None = None) -> Index:
    """The index, as one that is also made from these files. The output may then neither replace nor outdate them."""
    stamps = {path: source.stamp(path) for path in paths} | dict(other.origin.stamps if other else {})
    files = list(dict.fromkeys([*index.origin.files, *stamps]))
    return index.with_origin(files=files, stamps=stamps | dict(index.origin.stamps))
