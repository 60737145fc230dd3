"""Add to each event what the person on call needs: where its ranks run, and what to type."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from failslow.config.job import Job
from failslow.control.commands import accepted_commands
from failslow.control.nodes.membership import NodeMembership
from failslow.control.state import ControllerState
from failslow.detect.advice import suggest_commands
from failslow.measure.step import Episode
from failslow.protocol import events
from failslow.runlog.event_log import Entry
from failslow.topology.placement import Location, with_locations

# With more, an event's line would be too long for the log's readers.
_MAX_DEVICES = 4096


class _Fault(NamedTuple):
    by_slot: dict[int, Location]
    drill: bool


class Annotator:
    """It remembers where a fault was seen, as its ranks may be on other hardware when it ends."""

    def __init__(self, job: Job, state: ControllerState, membership: NodeMembership) -> None:
        self._job, self._state, self._membership = job, state, membership
        self._slow: dict[int, _Fault] = {}
        """By the step at which each open episode was detected."""
        self._not_finite: list[Location] = []

    def annotate(self, event: events.Event) -> Entry:
        """The fields to add or to replace."""
        added: Entry = {}
        message = event.message
        if isinstance(event, events.SlowdownDetected):
            episode = event.episode
            if not episode.ended:
                self._remember(episode)
                added["commands"] = commands = self.commands()
                message = f"{message} {suggest_commands(episode, commands)}".rstrip()
            if (fault := self._slow.get(episode.detected_step)) and fault.drill:
                added["drill"] = True
        if (locations := self._follow(event)) is not None:
            added["devices"] = [each.fields() for each in locations[:_MAX_DEVICES]]
            added["message"] = with_locations(message, locations)
        return added

    def commands(self) -> tuple[str, ...]:
        return accepted_commands(self._job, self._state, self._membership, time.monotonic())

    def at_fault(self, episode: Episode, most: int = _MAX_DEVICES) -> list[Location]:
        fault, plan = self._slow.get(episode.detected_step), self._state.running_plan
        seen = fault.by_slot if fault else {}
        return [
            replace(seen.get(plan.slot_of(now.rank), now), rank=now.rank)
            for now in self.locate(episode.ranks[:most])
        ]

    def _remember(self, episode: Episode) -> None:
        plan = self._state.running_plan
        by_slot = {plan.slot_of(each.rank): each for each in self.locate(episode.ranks)}
        drilled = {slot for drill, _ in self._state.drills for slot in drill.slots}
        is_drill = bool(drilled) and drilled.issuperset(by_slot)
        is_drill &= episode.cause in ("compute", "link", "unknown")
        self._slow[episode.detected_step] = _Fault(by_slot, is_drill)

    def locate(self, ranks: Sequence[int]) -> list[Location]:
        return self._membership.locate(ranks, self._state.running_plan)

    def _follow(self, event: events.Event) -> list[Location] | None:
        """None for an event that is about no rank."""
        match event:
            case events.SlowdownDetected(episode=episode):
                found = self.at_fault(episode)
                if episode.ended:
                    self._slow.pop(episode.detected_step, None)
                return found
            case events.PlanProposed() | events.PlanDeferred() | events.PlanApplied(by="planner"):
                slow = (each for fault in self._slow.values() for each in fault.by_slot.values())
                return list(dict.fromkeys(slow))
            case events.LossNotFinite():
                self._not_finite = self.locate(event.ranks)
                return self._not_finite
            case events.LossRecovered():
                return self._not_finite or self.locate(event.ranks)
            case events.HardwareTested():
                ends = (rank for link in event.links for rank in link)
                return self.locate(list(dict.fromkeys((*event.ranks, *ends))))
            case events.DrillsChanged():
                return self.locate(list(map(self._state.running_plan.rank_in, event.slots)))
        ranks = getattr(event, "ranks", None)
        return None if ranks is None else self.locate(ranks)
