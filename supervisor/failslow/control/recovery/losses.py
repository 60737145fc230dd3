"""Follow the loss from step to step: a spike, a value that is not finite, and its passing."""

import math

from failslow.control.context import Context
from failslow.control.recovery.decisions import divergence_advice
from failslow.control.recovery.recoverer import Recoverer
from failslow.control.state import Divergence
from failslow.detect.finding import name_ranks
from failslow.detect.loss import SpikeWatch
from failslow.measure.step import FinishedStep
from failslow.protocol import events


class LossWatch:
    def __init__(self, context: Context, recoverer: Recoverer) -> None:
        self._job, self._state, self._membership, self._event_log = context
        self._recoverer, self._spikes = recoverer, SpikeWatch()
        self._told_in = 0

    def hear(self, event: events.LossDiverged) -> None:
        """Each rank of a script that reports no loss says so. Once a generation is enough."""
        if self._told_in != self._state.generation:
            self._told_in = self._state.generation
            self._event_log.write(event)

    def observe(self, finished: FinishedStep) -> None:
        state, step, loss = self._state, finished.measured.step, finished.loss
        if loss is None:
            return
        if not math.isfinite(loss):
            # Megatron's ranks hold still instead, so this is a script that trains on.
            if not state.failures.divergence:
                reason = "the loss is not finite"
                found = Divergence(step=step, ranks=finished.not_finite, reason=reason)
                self._recoverer.note_divergence(found)
                message = divergence_advice(self._job, state, found)
                self._event_log.write(
                    events.LossDiverged(message, step=step, ranks=found.ranks, reason=reason)
                )
            return
        # Only the step after it shows that its update was finite too.
        if state.failures.divergence and finished.whole and step > state.failures.divergence.step:
            self.forget_divergence()
        if spike := self._spikes.add(step, loss):
            self._event_log.write(events.LossSpiked(spike, step=step, loss=loss))

    def forget_divergence(self) -> None:
        """The job has got past it."""
        passed = self._state.failures.divergence
        self._recoverer.note_divergence(None)
        if not (passed and passed.rolled_back):
            return
        slots = map(self._state.plans.current.slot_of, passed.ranks)
        nodes = sorted({slot // self._job.nproc_per_node for slot in slots})
        hosts = list(dict.fromkeys(s.host for s in map(self._membership.status, nodes) if s))
        message = (
            f"Step {passed.step} was finite when it was made again, so the hardware of "
            f"{name_ranks(passed.ranks)} may be faulty. Have {', '.join(hosts[:8])} checked"
        )
        self._event_log.write(
            events.LossRecovered(message, step=passed.step, ranks=passed.ranks, hosts=hosts)
        )
