"""Whether a plan that was applied has helped."""

from dataclasses import dataclass, replace
from math import hypot

from failslow.plan.decision import Decision, action_between
from failslow.plan.model import CostModel
from failslow.plan.wording import change, duration
from failslow.topology.split import Plan

MIN_SAMPLES, MAX_SAMPLES = 4, 16


@dataclass(frozen=True)
class Trial:
    decision: Decision
    old_plan: Plan
    old_model: CostModel
    episodes: frozenset[int]
    """Those that were open when it was decided."""
    for_hardware: bool
    """It works round a slow device or link, so it is no plan to keep once that has recovered."""

    def judge(self, model: CostModel, samples: int) -> Decision | bool:
        """True to keep the plan, False to watch it longer, or the decision that undoes it."""
        if samples < MIN_SAMPLES:
            return False
        # Devices as they are now, all else as it was: a fault that has grown or cleared since
        # then moves both the old plan's time and the promise.
        old = self.old_model
        then = replace(
            model,
            links=old.links,
            data_ms=old.data_ms,
            scale=old.scale,
            overhead_ms=old.overhead_ms,
        )
        old_ms, promised_ms = then.predict(self.old_plan), then.predict(self.decision.plan)
        promised_ms += self.decision.predicted_ms - old.predict(self.decision.plan)
        measured_ms = model.measured_ms
        noise_ms = measured_ms * hypot(
            model.measured_error, model.error, old.measured_error, old.error
        )

        if promised_ms >= old_ms or measured_ms < old_ms - noise_ms - 0.01 * old_ms:
            return True
        clearly_worse = measured_ms > old_ms * 1.01 + 3 * noise_ms
        if not clearly_worse and samples < MAX_SAMPLES:
            return bool(measured_ms <= promised_ms)
        if measured_ms < old_ms * 0.99 or measured_ms < promised_ms * 1.01 + 3 * noise_ms:
            return True
        action = action_between(self.decision.plan, self.old_plan)
        back = Decision(action, self.old_plan, (), "", old_ms, measured_ms, revert=True)
        reason = (
            f"The last plan did not help: a step takes {duration(measured_ms)} against "
            f"{duration(promised_ms)} predicted, and {change(self.decision.plan, back)} should "
            f"give {duration(old_ms)}."
        )
        return replace(back, reason=reason)
