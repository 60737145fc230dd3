"""How long Megatron's non-interleaved 1F1B schedule takes."""

import numpy as np

# Past this many micro-batches per stage, each further one costs the slowest stage's time.
STEADY_AFTER = 8


def pipeline_ms(forward: np.ndarray, backward: np.ndarray, most: int) -> np.ndarray:
    """The time to run 1 to `most` micro-batches, as [count - 1, pipeline].

    `forward` and `backward` are one micro-batch's times, as [stage, pipeline]. This is the longest
    path through the schedule, so it holds for uneven stages and for a pipeline that never fills.
    """
    stages, pipelines = forward.shape
    if stages == 1:
        return np.arange(1, most + 1)[:, None] * (forward + backward)

    warm_up = np.arange(stages - 1, 0, -1)[:, None]
    forward_through = np.cumsum(forward, axis=0)
    forward_before = forward_through - forward
    backward_through = np.cumsum(backward[:-1], axis=0)
    slowest_backward = np.maximum.accumulate(backward[:-1], axis=0)

    times = np.empty((most, pipelines))
    free_at = np.zeros((stages, pipelines))
    followed = min(most, STEADY_AFTER * stages)
    for index in range(followed):
        # Every stage runs this micro-batch forward, once it is free and its input has come.
        done = free_at - forward_before
        for stage in range(1, stages):
            np.maximum(done[stage], done[stage - 1], out=done[stage])
        done += forward_through
        # A stage that is past its warm-up then runs one backward, once the gradient has come.
        warm = max(stages - 1 - index, 0)
        np.maximum(done[warm:-1], free_at[warm + 1 :], out=done[warm:-1])
        done[warm:] += backward[warm:]
        free_at = done
        # Were this the last one, each stage's backlog would drain through the stages before it.
        if index < stages - 1:
            drain = backward_through + (np.minimum(warm_up, index + 1) - 1) * slowest_backward
        times[index] = (np.maximum(free_at[:-1], free_at[1:]) + drain).max(axis=0)

    further = np.arange(1, most - followed + 1)[:, None]
    times[followed:] = times[followed - 1] + further * (forward + backward).max(axis=0)
    return times
