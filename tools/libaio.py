"""The libaio that `make` installs, which DeepSpeed needs to compile DeepNVMe on its first use."""

import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "libaio"
ENVIRONMENT = {
    "CFLAGS": f"-I{FOLDER / 'include'}",
    "CPATH": str(FOLDER / "include"),
    "LDFLAGS": f"-L{FOLDER / 'lib'}",
    "LIBRARY_PATH": str(FOLDER / "lib"),
    "LD_RUN_PATH": str(FOLDER / "lib"),
    "TORCH_EXTENSIONS_DIR": str(FOLDER / "extensions"),
}
