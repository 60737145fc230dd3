"""How long each rank takes for the same work, against the typical rank."""

import numpy as np

from failslow.measure.step import Step
from failslow.topology.layout import Topology

_MIN_PEERS = 3


def _typical(values: np.ndarray) -> float:
    """The lower median, so that the slow one of two ranks stands out."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def rank_slowness(step: Step, topology: Topology) -> tuple[np.ndarray, np.ndarray]:
    """The ranks that were measured in this step, and a ratio for each: 1 is typical."""
    if step.ranks is None:
        return np.zeros(0, int), np.zeros(0)
    rows = step.ranks[(step.ranks["rank"] >= 0) & (step.ranks["rank"] < topology.world_size)]
    layers_timed = bool((rows["layer_ms"] > 0).any())
    work_ms = rows["layer_ms" if layers_timed else "compute_ms"].astype(float)
    if not (work_ms > 0).any() and (rows["wait_ms"] > 0).any() and not step.plan.layers:
        # A script with no hooks: what a rank does not spend waiting is its work.
        work_ms = step.time_ms - rows["wait_ms"].astype(float)
    measured = np.isfinite(work_ms) & (work_ms > 0)
    ranks, work_ms = rows["rank"][measured], work_ms[measured]
    if not len(ranks):
        return ranks, work_ms
    stages, replicas = topology.stage_of(ranks), topology.replica_of(ranks)
    if len(layers := topology.layers_by_stage(step.plan.layers)) == topology.pp:
        work_ms /= np.maximum(1, np.array(layers, float))[stages]
    if len(step.plan.micro_batches) == topology.dp:
        work_ms /= np.maximum(1, np.array(step.plan.micro_batches, float))[replicas]
    if layers_timed or topology.dp * topology.cp < _MIN_PEERS:
        return ranks, work_ms / _typical(work_ms)
    # These times include the embedding and the loss, so only a stage's own ranks are alike.
    for stage in np.unique(stages):
        work_ms[stages == stage] /= _typical(work_ms[stages == stage])
    return ranks, work_ms
