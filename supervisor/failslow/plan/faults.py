"""The open episodes that a plan can do something about, tied to devices."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from failslow.measure.device_ids import DeviceIds
from failslow.measure.step import Episode, Step
from failslow.plan.wording import listed
from failslow.topology.layout import Topology
from failslow.topology.split import Plan


@dataclass(frozen=True)
class Fault:
    episode: Episode
    slots: tuple[int, ...]
    device_ids: tuple[int, ...]
    healthy_ms: float
    """The step time just before the episode."""
    earlier_ms: float
    """What earlier episodes on the same devices have cost."""

    def __str__(self) -> str:
        ranks = listed("rank", self.episode.ranks)
        if self.episode.cause == "stage_imbalance":
            return "the imbalance between stages"
        if self.episode.cause == "link":
            return f"the slow link at {ranks}" if self.slots else "a slow link"
        return f"slow compute on {ranks}" if self.slots else "slow compute"


class Faults:
    """An episode's ranks are turned into devices when first named, since ranks may move later."""

    def __init__(self, topology: Topology, device_ids: DeviceIds) -> None:
        self._topology, self._device_ids = topology, device_ids
        self._open: dict[int, Fault] = {}
        self._earlier_ms: dict[tuple[int, ...], float] = {}
        self._times: deque[tuple[int, float, Plan]] = deque(maxlen=256)

    @property
    def slow_since(self) -> dict[int, int]:
        """The slots that compute slowly, each with the first step of its episode."""
        slow = (fault for fault in self._open.values() if fault.episode.cause == "compute")
        return {slot: fault.episode.first_step for fault in slow for slot in fault.slots}

    def update(self, step: Step, episodes: Sequence[Episode]) -> list[Fault]:
        if step.routine and step.time_ms > 0:
            self._times.append((step.step, step.time_ms, step.plan))
        found = {
            episode.detected_step: self._locate(episode, step)
            for episode in episodes
            if not episode.ended and episode.cause in ("compute", "link", "stage_imbalance")
        }
        for name, fault in self._open.items():
            if name not in found:
                self._charge(fault)
        self._open = found
        return list(found.values())

    def _charge(self, fault: Fault) -> None:
        if fault.device_ids:
            self._earlier_ms[fault.device_ids] = fault.earlier_ms + fault.episode.lost_ms

    def _follow_devices(self, fault: Fault) -> Fault:
        slots = tuple(s for s in map(self._device_ids.slot_of, fault.device_ids) if s is not None)
        if len(slots) == len(fault.slots):
            return replace(fault, slots=slots)
        # New hardware is not charged with what the old has lost.
        self._charge(fault)
        ids = tuple(map(self._device_ids.id_in, fault.slots))
        earlier_ms = self._earlier_ms.get(ids, 0.0) - fault.episode.lost_ms
        return replace(fault, device_ids=ids, earlier_ms=earlier_ms)

    def _locate(self, episode: Episode, step: Step) -> Fault:
        known = self._open.get(episode.detected_step)
        known = known and self._follow_devices(known)
        if known and known.episode.ranks == episode.ranks:
            return replace(known, episode=episode)
        ranks = [rank for rank in episode.ranks if 0 <= rank < self._topology.world_size]
        slots = tuple(int(step.plan.slot_of(rank)) for rank in ranks)
        ids = tuple(map(self._device_ids.id_in, slots))
        earlier_ms = self._earlier_ms.get(ids, 0.0)
        if known:
            return Fault(episode, slots, ids, known.healthy_ms, earlier_ms)
        before = [row for row in self._times if row[0] < episode.first_step][-16:]
        times = [ms for _, ms, plan in before if plan == step.plan]
        healthy_ms = median(times) if times else step.time_ms / max(episode.slowdown, 1.0)
        return Fault(episode, slots, ids, float(healthy_ms), earlier_ms)
