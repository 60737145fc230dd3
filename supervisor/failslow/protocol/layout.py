"""A job's size. Outside `config`, only this file reads it from the settings."""

from typing import NamedTuple

from failslow.config.job import Job
from failslow.topology.layout import Topology


class Layout(NamedTuple):
    nnodes: int
    topology: Topology


def choose_layout(job: Job) -> Layout:
    """That which the job begins with. Once there is a launch, ask the launch."""
    return Layout(job.nnodes, job.topology)
