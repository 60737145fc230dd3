"""What can be done to a job."""

from typing import Literal

Remedy = Literal[
    "stop", "save", "restart", "repartition", "handover", "rebalance", "reassign", "test"
]
