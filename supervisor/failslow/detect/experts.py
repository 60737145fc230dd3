"""Finds a router that gives some ranks' experts more work than their peers'."""

from collections import deque
from typing import NamedTuple

import numpy as np

from failslow.detect.finding import Finding
from failslow.measure.layer_parts import STEADY, part_ms
from failslow.measure.stats import places_of
from failslow.measure.step import Step, sampled_ms
from failslow.topology.layout import Topology

WINDOW = 12
# The busiest rank's experts over its stage's average, and what that costs as a share of a step.
MIN_EXCESS, MIN_COST = 1.15, 0.04
HYSTERESIS = 0.6


class _ExpertSample(NamedTuple):
    cost: float
    excess: float
    rank: int
    step: int


class ExpertWatch:
    def __init__(self, topology: Topology) -> None:
        self.finding: Finding | None = None
        self._topology = topology
        self._samples: deque[_ExpertSample] = deque(maxlen=WINDOW)

    def add(self, step: Step, rows: np.ndarray) -> None:
        has_experts = (rows["expert_mlp_ms"] > 0) & np.isfinite(rows["expert_mlp_ms"])
        if not has_experts.any():
            return
        rest_ms = part_ms(rows)[:, STEADY].sum(axis=1) * has_experts
        rows, rest_ms = rows[rest_ms > 0], rest_ms[rest_ms > 0]
        if len(rows) < 2:
            return
        # Against the rest of the same layers, neither a device's speed nor its share counts.
        load = rows["expert_mlp_ms"] / rest_ms
        stages = places_of(self._topology, rows["rank"])[0]
        excess = load * np.bincount(stages)[stages] / np.bincount(stages, load)[stages]
        extra_ms = rows["expert_mlp_ms"] * (1 - 1 / excess)
        at = int(extra_ms.argmax())
        cost = float(extra_ms[at]) / sampled_ms(step, rows)
        self._samples.append(
            _ExpertSample(cost, float(excess[at]), int(rows["rank"][at]), step.step)
        )
        if len(self._samples) == WINDOW:
            self.finding = self._judge()

    def _judge(self) -> Finding | None:
        ease = HYSTERESIS if self.finding else 1
        uneven = [
            each
            for each in self._samples
            if each.cost >= MIN_COST * ease and each.excess - 1 >= (MIN_EXCESS - 1) * ease
        ]
        if len(uneven) < (WINDOW - 2) * ease:
            return None
        typical, ranks = sorted(uneven)[len(uneven) // 2], [each.rank for each in uneven]
        usual = max(ranks, key=ranks.count)
        who = f"Rank {usual}'s" if ranks.count(usual) > 0.75 * len(ranks) else "The busiest rank's"
        evidence = (
            f"{who} experts work {typical.excess:.2f} times as long as the average of its stage, "
            "beyond what the speed of its other layers explains."
        )
        return Finding("expert_imbalance", uneven[0].step, (), (evidence,), min(typical.cost, 0.9))
