import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
DATA = ROOT / "tests" / "data"


def cases(*prefixes):
    """Real checkpoints with their ground truth: those in tests/data, and those in $UNICKPT_CORPUS if it is set."""
    folders = [DATA / "corpus", *([Path(os.environ["UNICKPT_CORPUS"])] if os.environ.get("UNICKPT_CORPUS") else [])]
    found = {case.name: case for folder in folders for case in folder.iterdir() if case.name.startswith(prefixes)}
    return [found[name] for name in sorted(found)]


def sample(name):
    return DATA / "corpus" / name / "ckpt"


def core_sample(name):
    return DATA / "mcore" / f"mcore{name}" / "ckpt"
