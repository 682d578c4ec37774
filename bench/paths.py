"""Where the benchmarks keep their environment, models and results."""

from collections.abc import Callable
from pathlib import Path
from shutil import rmtree

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "bench"
PLAIT_PYTHON = ROOT / ".venv" / "bin" / "python"
PEER_PYTHON = HOME / "venv" / "bin" / "python"


def cached(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Returns `folder`, which `fill` makes on first use. An interrupted attempt is never taken for a finished one."""
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder
