"""One small job for each adapter: 4 layers at PP 2 x DP 2, with 8 micro-batches a step."""

import os
from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.harness import TINY
from tests.stock.jobs import MODEL, OWN_SCRIPT, PP2_DP2, SAVING, checkout


class Adapter(NamedTuple):
    arguments: Callable[[int], tuple]
    """Those of `failslow-run` after the layout, for a job of so many steps."""
    saves: str
    """Its checkpoint folder, from the job's working folder."""
    tokens: int
    """In a step."""
    path: Callable[[], list] = list
    """For PYTHONPATH."""

    def command(self, steps):
        return (*PP2_DP2, *self.arguments(steps))

    def env(self, *more):
        paths = [*more, *self.path(), os.environ.get("PYTHONPATH")]
        return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


BUNDLED = Adapter(
    lambda steps: ("--tp", 1, *TINY, "--global-batch-size", 16, "--lr", 3e-3, "--iter", steps),
    "trainlog/checkpoints",
    16 * 8,
)
MEGATRON_LM = Adapter(
    lambda steps: ("--", OWN_SCRIPT, *MODEL, *SAVING, "--train-iters", steps), "saved", 16 * 16
)
ADAPTERS = [
    pytest.param(BUNDLED, id="bundled", marks=pytest.mark.contract),
    pytest.param(MEGATRON_LM, id="megatron-lm", marks=pytest.mark.compat),
    pytest.param(
        MEGATRON_LM._replace(path=lambda: [checkout()]), id="checkout", marks=pytest.mark.slow
    ),
]
