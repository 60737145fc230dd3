"""The devices that work has been moved off, since the job last ran its healthy plan."""

import math
from collections.abc import Iterable

from failslow.measure.device_ids import DeviceIds
from failslow.plan.model import CostModel

MIN_RELAPSE = 0.1


class OffloadedDevices:
    def __init__(self, device_ids: DeviceIds) -> None:
        self._device_ids = device_ids
        # By device id, the least cost since it was last named slow.
        self._least_ms: dict[int, float] = {}

    @property
    def slots(self) -> dict[int, int]:
        """The slots of those that are in the job, each with its device's id."""
        slots = map(self._device_ids.slot_of, self._least_ms)
        return {
            slot: each for slot, each in zip(slots, self._least_ms, strict=True) if slot is not None
        }

    def __bool__(self) -> bool:
        return bool(self._least_ms)

    def add(self, slots: Iterable[int]) -> None:
        """These are slow now."""
        self._least_ms |= dict.fromkeys(map(self._device_ids.id_in, slots), math.inf)

    def clear(self) -> None:
        self._least_ms.clear()

    def healed(self, model: CostModel) -> CostModel:
        """Without what is left of their faults. One that has slowed again keeps its cost."""
        relapse = 1 + max(MIN_RELAPSE, 4 * model.error)
        recovered = []
        for slot, device in self.slots.items():
            self._least_ms[device] = min(self._least_ms[device], model.slot_ms[slot])
            if model.slot_ms[slot] <= relapse * self._least_ms[device]:
                recovered.append(slot)
        return model.healed(recovered)
