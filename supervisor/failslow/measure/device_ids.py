"""Numbers the devices, so that a history kept in arrays stays with its host and GPU."""

from dataclasses import replace

import numpy as np

from failslow.topology.placement import Device
from failslow.topology.split import Plan


class DeviceIds:
    """The first devices are numbered like their slots, and each newcomer gets the next number.

    So where the hardware is unknown or has never changed, ids are slots and nothing is copied.
    """

    def __init__(self) -> None:
        self._devices: tuple[Device, ...] = ()
        self._ids: dict[Device, int] = {}
        self._in_slots: np.ndarray | None = None
        self._slots: dict[int, int] = {}
        self._plans: tuple[Plan, Plan] | None = None

    def follow(self, devices: tuple[Device, ...]) -> bool:
        """Take a step's devices, and return whether any slot has other hardware than before."""
        if not devices or devices is self._devices:
            return False
        earlier, self._devices = self._devices, devices
        ids = [self._ids.setdefault(device, len(self._ids)) for device in devices]
        if not earlier or devices == earlier:
            return False
        self._in_slots, self._plans = np.array(ids), None
        self._slots = {device_id: slot for slot, device_id in enumerate(ids)}
        return True

    def id_in(self, slot: int) -> int:
        return slot if self._in_slots is None else int(self._in_slots[slot])

    def slot_of(self, device_id: int) -> int | None:
        """None for a device that has left the job."""
        return device_id if self._in_slots is None else self._slots.get(device_id)

    def plan_by_id(self, plan: Plan) -> Plan:
        """With each rank's device id in place of its slot."""
        if self._in_slots is None:
            return plan
        if self._plans is None or self._plans[0] is not plan:
            ids = self._in_slots[list(plan.placement)] if plan.placement else self._in_slots
            self._plans = plan, replace(plan, placement=tuple(ids.tolist()))
        return self._plans[1]

    def by_id(self, by_slot: np.ndarray) -> np.ndarray:
        """NaN for the devices that have left."""
        if self._in_slots is None:
            return by_slot
        values = np.full(len(self._ids), np.nan, by_slot.dtype)
        values[self._in_slots] = by_slot
        return values

    def by_slot(self, by_id: np.ndarray) -> np.ndarray:
        """NaN for the devices that came after these values were taken."""
        if self._in_slots is None:
            return by_id
        return padded(by_id, len(self._ids))[self._in_slots]


def padded(values: np.ndarray, size: int) -> np.ndarray:
    missing = size - len(values)
    return np.append(values, np.full(missing, np.nan, values.dtype)) if missing else values
