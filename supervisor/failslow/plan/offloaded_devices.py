"""The devices that work has been moved off, since the job last ran its healthy plan."""

import math
from collections.abc import Collection, Iterable

from failslow.plan.model import Model

MIN_RELAPSE = 0.1


class OffloadedDevices:
    def __init__(self) -> None:
        # Each slot's least cost since it was last named slow.
        self._least_ms: dict[int, float] = {}

    @property
    def slots(self) -> Collection[int]:
        return self._least_ms.keys()

    def add(self, slots: Iterable[int]) -> None:
        """These are slow now."""
        self._least_ms |= dict.fromkeys(slots, math.inf)

    def clear(self) -> None:
        self._least_ms.clear()

    def healed(self, model: Model) -> Model:
        """Without what is left of their faults. One that has slowed again keeps its cost."""
        relapse = 1 + max(MIN_RELAPSE, 4 * model.error)
        least_ms = self._least_ms
        for slot in least_ms:
            least_ms[slot] = min(least_ms[slot], model.slot_ms[slot])
        return model.healed([s for s in least_ms if model.slot_ms[s] <= relapse * least_ms[s]])
