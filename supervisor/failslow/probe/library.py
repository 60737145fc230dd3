"""Where the compiled probe is."""

from pathlib import Path


def probe_path() -> Path | None:
    """The library to put first in LD_PRELOAD, or None if this installation lacks it."""
    path = Path(__file__).resolve().with_name("libncclprobe.so")
    return path if path.is_file() else None
