"""Follow the loss from step to step: a spike, a value that is not finite, and its passing."""

import math

from failslow.config.job import Job
from failslow.control.membership import Roster
from failslow.control.recovery import divergence_advice
from failslow.control.state import Divergence, Record
from failslow.control.steps import FinishedStep
from failslow.detect.finding import name_ranks
from failslow.detect.loss import SpikeWatch
from failslow.protocol.orders import Notice
from failslow.runlog.event_log import Journal


class LossWatch:
    def __init__(self, job: Job, record: Record, roster: Roster, journal: Journal) -> None:
        self._job, self._record, self._roster, self._journal = job, record, roster, journal
        self._spikes = SpikeWatch()
        self._told_in = 0

    def hear(self, notice: Notice) -> None:
        """Each rank of a script that reports no loss says so. Once a generation is enough."""
        if self._told_in != self._record.generation:
            self._told_in = self._record.generation
            self._journal.event(notice.event, notice.message, "warning", **notice.fields)

    def observe(self, finished: FinishedStep) -> None:
        record, step, loss = self._record, finished.measured.step, finished.loss
        if loss is None:
            return
        if not math.isfinite(loss):
            # Megatron's ranks hold still instead, so this is a script that trains on.
            if not record.divergence:
                reason = "the loss is not finite"
                found = Divergence(step=step, ranks=finished.not_finite, reason=reason)
                record.divergence = found
                message = divergence_advice(self._job, record, found)
                self._journal.event("loss_diverged", message, "warning", **found.model_dump())
            return
        # Only the step after it shows that its update was finite too.
        if record.divergence and finished.whole and step > record.divergence.step:
            self.forget_divergence()
        if spike := self._spikes.add(step, loss):
            self._journal.event("loss_spiked", spike, "warning", step=step, loss=loss)

    def forget_divergence(self) -> None:
        """The job has got past it."""
        passed, self._record.divergence = self._record.divergence, None
        if not (passed and passed.rolled_back):
            return
        slots = map(self._record.plan.slot_of, passed.ranks)
        nodes = sorted({slot // self._job.nproc_per_node for slot in slots})
        hosts = list(dict.fromkeys(s.host for s in map(self._roster.status, nodes) if s))
        message = (
            f"Step {passed.step} was finite when it was made again, so the hardware of "
            f"{name_ranks(passed.ranks)} may be faulty. Have {', '.join(hosts[:8])} checked"
        )
        self._journal.event(
            "loss_recovered", message, "warning", step=passed.step, ranks=passed.ranks, hosts=hosts
        )
