"""What most of the controller's components need."""

from typing import NamedTuple

from failslow.config.job import Job
from failslow.control.nodes.membership import NodeMembership
from failslow.control.state import ControllerState
from failslow.runlog.event_log import EventLog


class Context(NamedTuple):
    job: Job
    state: ControllerState
    membership: NodeMembership
    event_log: EventLog
