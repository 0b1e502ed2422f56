"""What only DeepSpeed's checkpoints record: the release, the optimizer's wrapper, and the pipeline's layer files."""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from unickpt.core.index import Index
from unickpt.frameworks.deepspeed.names import TIED

Version = tuple[int, ...]
FALLBACK_VERSION = "0.20.3"  # the loaders insist on one


class Wrapper(Enum):
    """What held the optimizer's state. The values are the manifest's."""

    NONE = ""
    NO_ZERO = "no ZeRO"
    BF16 = "BF16_Optimizer"
    STOCK_UNIVERSAL = "universal"  # ds_to_universal has been at it
    OTHER = None

    @classmethod
    def _missing_(cls, value: object) -> "Wrapper":
        return cls.OTHER


@dataclass(frozen=True)
class DeepSpeedInfo:
    """These facts, as a detail of an index."""

    version: str | None = None
    wrapper: Wrapper = Wrapper.OTHER
    inferred_options: dict[str, Any] = field(default_factory=dict)  # ZeRO's, as far as the shards show them
    layer_files: dict[int, int] = field(default_factory=dict)  # the stage of each pipeline layer that wrote a file

    @property
    def release(self) -> Version:
        """The version as numbers; empty if it is unknown."""
        return parse_release(self.version or "")


def get_deepspeed_info(index: Index) -> DeepSpeedInfo:
    return index.detail(DeepSpeedInfo) or DeepSpeedInfo()


def parse_release(text: str) -> Version:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", text.strip())
    return tuple(int(part or 0) for part in match.groups()) if match else ()


def is_pipeline(index: Index) -> bool:
    return (
        bool(get_deepspeed_info(index).layer_files)
        or index.layout.pp > 1
        or any(name.startswith(TIED) for name in index.tensors)
    )
