"""Finds slow GPUs from kernel times alone: the rank that comes last has the shortest kernels.

A rank that is only held up by a slow one comes late to its other groups too, but it has waited
elsewhere. So ranks are compared by their kernel time over all of their communicators.
"""

from dataclasses import dataclass

import numpy as np

from failslow.measure.stats import MAD_TO_SIGMA, group_low_median, places_of, slots_of
from failslow.measure.step import Step
from failslow.topology.layout import Topology

# Shares of a step.
LATE, ON_TIME = 0.07, 0.035
# Steps in a row; fewer will do when the step time itself has risen.
SAMPLES_WHEN_SLOW, SAMPLES = 3, 8

_SLOT = np.dtype(
    [
        ("samples", "<i4"),
        ("usual", "<f4"),
        ("late_for", "<i4"),
        ("on_time_for", "<i4"),
        ("since", "<i8"),
    ]
)


@dataclass(frozen=True)
class LateDevice:
    first_step: int
    late_ms: float
    share: float


class LatenessWatch:
    def __init__(self, topology: Topology) -> None:
        self.late: dict[int, LateDevice] = {}
        self._topology = topology
        self._state = np.zeros(0, _SLOT)

    def forget(self) -> None:
        self.late.clear()
        self._state["late_for"] = 0

    def add(self, step: Step, rows: np.ndarray, slowed: bool) -> None:
        ranks, index = np.unique(rows["rank"], return_inverse=True)
        kernel_ms = np.bincount(index, np.nan_to_num(rows["total_ms"]))
        slots = slots_of(step.plan, ranks)
        if slots.max() >= len(self._state):
            extra = np.zeros(slots.max() + 1 - len(self._state), _SLOT)
            self._state = np.concatenate([self._state, extra])
        state = self._state[slots]
        topology = self._topology
        # Stages wait for different times by design. Without stage peers, only a change counts.
        hidden_stages = topology.pp == 1 and bool((rows["peer"] >= 0).any())
        by_history = hidden_stages or topology.shards * topology.dp == 1
        groups = np.zeros_like(ranks) if by_history else places_of(topology, ranks)[0]
        # A rank whose window was cut short has short kernels for no fault of its own.
        calls = np.bincount(index, rows["calls"])
        complete = by_history | (calls >= -0.9 * group_low_median(-calls, groups)[0])
        late_ms = -group_low_median(-kernel_ms, groups)[0] - kernel_ms
        if by_history:
            if not slowed and not self.late:
                state["samples"] += 1
                state["usual"] += (late_ms - state["usual"]) / np.minimum(state["samples"], 50)
            late_ms = (late_ms - state["usual"]) * (state["samples"] > 0)
            late_ms -= np.sort(late_ms)[(len(ranks) - 1) // 2]
        share = late_ms / step.time_ms
        spread = np.sort(np.abs(share))[(len(ranks) - 1) // 2] * MAD_TO_SIGMA
        late = complete & (share > max(LATE, 3 * spread))
        state["since"][late & (state["late_for"] == 0)] = step.step
        state["late_for"] = (state["late_for"] + 1) * late
        state["on_time_for"] = (state["on_time_for"] + 1) * (share < ON_TIME)
        self._state[slots] = state
        needed = SAMPLES_WHEN_SLOW if slowed else SAMPLES
        for at in np.flatnonzero(state["late_for"] >= needed):
            found = LateDevice(int(state["since"][at]), float(late_ms[at]), float(share[at]))
            self.late[int(slots[at])] = found
        for slot in list(self.late):
            gone = step.plan.placement and slot not in slots
            if gone or self._state["on_time_for"][slot] >= SAMPLES_WHEN_SLOW:
                del self.late[slot]
