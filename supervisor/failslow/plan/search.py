"""The best division of layers among stages and micro-batches among replicas.

For a given layer split the best micro-batch counts are found exactly. Layer splits are all tried
where they are few; otherwise the search explores from balanced splits, one layer move at a time.
"""

from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np

from failslow.plan.costs import Costs, Limits
from failslow.plan.pipeline import STEADY_AFTER
from failslow.topology.split import Plan

# In stage passes (splits × stages × replicas × micro-batches), so that no clock is needed.
ENUMERATION_BUDGET = 2_000_000
EXPLORATION_BUDGET = 3_000_000
MAX_ROUNDS = 10
# The fewest and the most kinds of replica that a large job is reduced to.
REPLICA_CLASSES = (6, 16)


def best_micro_batches(costs: Costs, limits: Limits, plan: Plan) -> Plan:
    """The best counts for the plan's own layers."""
    total, replicas = sum(plan.micro_batches), len(plan.micro_batches)
    table, _ = _fill(costs, np.array([plan.layers]), limits.micro_batches, np.ones(replicas), total)
    # The stable sort deals equally good micro-batches round the replicas.
    taken = np.argsort(table[1:, 0].ravel(), kind="stable")[: total - replicas]
    counts = 1 + np.bincount(taken % replicas, minlength=replicas)
    return replace(plan, micro_batches=tuple(counts.tolist()))


def best_plan(costs: Costs, limits: Limits, plan: Plan, rebalance: bool = True) -> Plan:
    """The best layers, and with `rebalance` the best counts for them. `plan` must be in limits."""
    stages, replicas = costs.layer_ms.shape
    layers, total = sum(plan.layers), sum(plan.micro_batches)
    caps = limits.micro_batches if rebalance else np.array(plan.micro_batches)
    if comb(layers - 1, stages - 1) * stages * total <= ENUMERATION_BUDGET:
        splits = _all_splits(layers, stages)
        splits = splits[(splits <= limits.layers).all(axis=1)]
        split = _pick(splits, _step_ms(costs, splits, caps, np.ones(replicas), total), plan)
    else:
        split = _explore(costs, limits.layers, caps, plan)
    found = replace(plan, layers=tuple(split.tolist()))
    return best_micro_batches(costs, limits, found) if rebalance else found


def _fill(
    costs: Costs, splits: np.ndarray, caps: np.ndarray, weights: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """A table of replica times, and for each split the least time in which `total` can be run.

    Each replica stands for `weights` like it. A replica's time rises with its count, so taking the
    cheapest entries of the table is optimal.
    """
    spare = total - int(weights.sum())
    ceiling = min(spare + 1, int(caps.max()))
    most = min(ceiling, int(1.25 * total / weights.sum()) + 2)
    while True:
        table = costs.replica_ms(splits, most)
        beyond = np.arange(1, most + 1)[:, None] > caps
        table += np.where(beyond, np.inf, 0)[:, None]
        times = np.zeros(len(splits))
        if spare:
            entries = table[1:].transpose(1, 0, 2).reshape(len(splits), -1)
            order = np.argsort(entries, axis=1)
            enough = np.cumsum(weights[order % len(weights)], axis=1) >= spare
            rows = np.arange(len(splits))
            times = entries[rows, order[rows, enough.argmax(axis=1)]]
        # Longer rows matter only where a replica could take more than the table holds.
        if most == ceiling or not (table[-1][:, caps > most] < times[:, None]).any():
            return table, np.maximum(times, table[0].max(axis=1))
        most = min(ceiling, 2 * most)


def _step_ms(
    costs: Costs, splits: np.ndarray, caps: np.ndarray, weights: np.ndarray, total: int
) -> np.ndarray:
    return _fill(costs, splits, caps, weights, total)[1] + costs.update_ms(splits)


def _pick(splits: np.ndarray, times: np.ndarray, plan: Plan) -> np.ndarray:
    """The quickest split; among equals, the nearest to the plan in force."""
    tied = splits[times <= times.min() * (1 + 1e-9)]
    return tied[((tied - plan.layers) ** 2).sum(axis=1).argmin()]


def _all_splits(layers: int, stages: int) -> np.ndarray:
    cuts = [(0, *inner, layers) for inner in combinations(range(1, layers), stages - 1)]
    return np.diff(np.array(cuts), axis=1)


def _explore(costs: Costs, max_layers: np.ndarray, caps: np.ndarray, plan: Plan) -> np.ndarray:
    """Each round tries every one-layer move from the best split not yet moved from."""
    total, stages = sum(plan.micro_batches), len(plan.layers)
    unit = np.eye(stages, dtype=int)
    moves = (unit[:, None] - unit[None])[unit == 0]
    passes = max(len(moves), 1) * stages * min(total // len(caps) + 2, STEADY_AFTER * stages)
    affordable = int(np.clip(EXPLORATION_BUDGET // (MAX_ROUNDS * passes), *REPLICA_CLASSES))
    classes, class_caps, weights = _classes(costs, caps, total, affordable)

    times: dict[tuple[int, ...], float] = {}
    moved_from: set[tuple[int, ...]] = set()
    splits = np.vstack([plan.layers, _balanced_splits(classes, weights, max_layers, plan)])
    rounds = int(np.clip(EXPLORATION_BUDGET // (passes * len(weights)), 2, MAX_ROUNDS))
    for _ in range(rounds + 1):
        if new := [split for split in map(tuple, splits.tolist()) if split not in times]:
            found = _step_ms(classes, np.array(new), class_caps, weights, total)
            times.update(zip(new, found.tolist(), strict=True))
        waiting = [split for split in times if split not in moved_from]
        if not waiting:
            break
        start = min(waiting, key=times.__getitem__)
        moved_from.add(start)
        splits = start + moves
        splits = splits[((splits >= 1) & (splits <= max_layers)).all(axis=1)]
    return _pick(np.array(list(times)), np.array(list(times.values())), plan)


def _classes(
    costs: Costs, caps: np.ndarray, total: int, count: int
) -> tuple[Costs, np.ndarray, np.ndarray]:
    """Replicas gathered round the few that differ most, each class as slow as its members."""
    features = np.log(costs.layer_ms)
    if caps.sum() < 2 * total:
        features = np.vstack([features, np.log(caps)])
    distance = np.abs(features - np.median(features, axis=1, keepdims=True)).max(axis=0)
    label = np.zeros(len(caps), int)
    for index in range(1, count):
        to_centre = np.abs(features - features[:, [distance.argmax()]]).max(axis=0)
        label[to_centre < distance] = index
        distance = np.minimum(distance, to_centre)
    members = [np.flatnonzero(label == index) for index in np.unique(label)]

    def slowest(values: np.ndarray) -> np.ndarray:
        return np.stack([values[:, group].max(axis=1) for group in members], axis=1)

    classes = Costs(
        slowest(costs.layer_ms),
        slowest(costs.end_ms),
        slowest(costs.hop_ms),
        slowest(costs.optimizer_ms),
        costs.forward_share,
    )
    class_caps = np.array([np.ceil(caps[group].mean()) for group in members], int)
    return classes, class_caps, np.array([len(group) for group in members], float)


def _balanced_splits(
    costs: Costs, weights: np.ndarray, max_layers: np.ndarray, plan: Plan
) -> np.ndarray:
    """Splits that level the stages, for speeds from the usual replica's to the slower ones'."""
    layers, stages = sum(plan.layers), len(plan.layers)
    usual = weights.argmax()
    counts = np.arange(2, layers - stages + 2)[:, None]
    targets = [(costs.layer_ms.max(axis=1), costs.end_ms.max(axis=1))]
    targets += zip(costs.layer_ms.T, costs.end_ms.T, strict=True)
    splits = []
    for layer_ms, end_ms in targets:
        for share in np.linspace(0, 1, 6):
            load = counts * (share * layer_ms + (1 - share) * costs.layer_ms[:, usual])
            load += share * end_ms + (1 - share) * costs.end_ms[:, usual]
            load[counts > max_layers] = np.inf
            taken = np.argsort(load.ravel(), kind="stable")[: layers - stages]
            splits.append(1 + np.bincount(taken % stages, minlength=stages))
    return np.unique(splits, axis=0)
