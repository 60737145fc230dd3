"""The states of a job, and which may follow which."""

from collections.abc import Mapping, Set
from enum import StrEnum


class JobState(StrEnum):
    GATHERING = "waiting"
    """For nodes, for the checkpoint folder, or out a back-off."""
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    DIAGNOSING = "diagnosing"
    CLEARING = "restarting"
    """The workers are being killed."""
    FINISHING = "finishing"
    """The --on-success command is running."""
    ENDED = "finished"


_WORKERS_END = {JobState.DIAGNOSING, JobState.CLEARING, JobState.ENDED}

JOB: Mapping[JobState, Set[JobState]] = {
    JobState.GATHERING: {JobState.STARTING, JobState.FINISHING, JobState.ENDED},
    JobState.STARTING: {JobState.RUNNING, JobState.STOPPING, *_WORKERS_END},
    JobState.RUNNING: {JobState.STOPPING, *_WORKERS_END},
    # Back again if the workers could not put their state away.
    JobState.STOPPING: {JobState.RUNNING, JobState.STARTING, *_WORKERS_END},
    JobState.DIAGNOSING: {JobState.CLEARING, JobState.ENDED},
    JobState.CLEARING: {JobState.GATHERING, JobState.ENDED},
    JobState.FINISHING: {JobState.ENDED},
    JobState.ENDED: set(),
}
