"""What a CPU needs before anything is imported. This module imports nothing heavy itself."""

import os
import sys
from typing import Any, cast


def avoid_gpu_code() -> None:
    # Megatron's fused functions would otherwise be compiled, for minutes, in every generation.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # Megatron prefers these wherever they are installed, and their kernels need a GPU.
    for package in ("apex", "amp_C", "transformer_engine"):
        cast(Any, sys.modules).setdefault(package, None)
