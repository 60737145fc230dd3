"""The states of a job and of a reconfiguration, and which may follow which."""

from collections.abc import Mapping, Set
from enum import StrEnum
from typing import TypeVar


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


class Progress(StrEnum):
    """How far a reconfiguration has come."""

    PREPARE = "prepare"
    """It is checked while the workers train."""
    AGREE = "agree"
    """The ranks have been told, and settle on a step."""
    TRANSFER = "transfer"
    """The state goes to where the new plan needs it. The old copy stays."""
    COMMIT = "commit"
    ABORT = "abort"


RECONFIGURATION: Mapping[Progress, Set[Progress]] = {
    Progress.PREPARE: {Progress.AGREE, Progress.ABORT},
    Progress.AGREE: {Progress.TRANSFER, Progress.ABORT},
    # Prepared anew if the job has to start from a state that fits only the old plan.
    Progress.TRANSFER: {Progress.COMMIT, Progress.ABORT, Progress.PREPARE},
    Progress.COMMIT: set(),
    Progress.ABORT: set(),
}

State = TypeVar("State", JobState, Progress)


class IllegalTransition(Exception):
    """A mistake in the controller."""


def checked(table: Mapping[State, Set[State]], old: State, new: State) -> State:
    if new != old and new not in table[old]:
        raise IllegalTransition(f"{old.name} cannot be followed by {new.name}")
    return new
