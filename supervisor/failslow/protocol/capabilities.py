"""What a trainer is, and what it can take."""

from pydantic import Field

from failslow.config.job import Job
from failslow.protocol.actions import Remedy
from failslow.protocol.message import Message
from failslow.topology.layout import Topology
from failslow.topology.split import Plan, even_split


class TrainerInfo(Message):
    """What the trainer says about itself once it is set up."""

    topology: Topology
    plan: Plan = Plan()
    step: int = 0
    """The step that it resumes after."""
    total_steps: int | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    refusals: dict[Remedy, str] = Field(default_factory=dict)
    """The remedies that it cannot take, each with the reason."""
    resumes: bool = False
    """It goes on from its last checkpoint, and it says so when it stops or finishes."""
    skips_from: int = 1
    """What Megatron's --iterations-to-skip calls the first step."""


def bundled_info(job: Job) -> TrainerInfo | None:
    """The bundled trainer is known before it runs."""
    if not (trainer := job.trainer):
        return None
    micro_batches = trainer.global_batch_size // trainer.micro_batch_size
    return TrainerInfo(
        topology=job.topology,
        plan=Plan(
            even_split(trainer.layers, job.topology.pp), even_split(micro_batches, job.topology.dp)
        ),
        total_steps=trainer.iter,
        global_batch_size=trainer.global_batch_size,
        micro_batch_size=trainer.micro_batch_size,
        resumes=True,
    )
