"""Chooses what a hardware test measures, and reads its result."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeVar

from failslow.detect.finding import MAX_NAMED
from failslow.measure.step import HardwareResult, HardwareTest
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

Pair = tuple[int, int]
Key = TypeVar("Key")

SLOW_MATMUL = SLOW_COPY = 1.15
SLOW_TRANSFER = 1.5
# Where a job's own traffic has already shown the fault, the test need only say where it is.
SLOW_SUSPECT_TRANSFER = 1.12
# Smaller differences are the jitter of waking a process.
MIN_GAP_MS = 0.5
# Ranks that share cores can lose this long in a test to the scheduler.
LONGEST_QUEUE_MS = 20
# Only GPUs send this much. Their time is the mean of many transfers, with no waking in between.
GPU_TRANSFER_BYTES = 64 << 20
REFERENCES = 3


class HardwareVerdict(NamedTuple):
    slow_ranks: tuple[int, ...]
    slow_pairs: tuple[Pair, ...]
    evidence: tuple[str, ...]


def ring_pairs(ranks: Sequence[int]) -> list[Pair]:
    """The links that a collective over these ranks may use."""
    if len(ranks) <= 4:
        return list(combinations(sorted(ranks), 2))
    neighbours = zip(ranks, [*ranks[1:], ranks[0]], strict=True)
    return [(min(pair), max(pair)) for pair in neighbours]


def shard_groups(topology: Topology, rank: int) -> list[range]:
    """The rank's tensor-parallel and context-parallel groups, where it has partners in them."""
    tp, first = topology.tp, rank - topology.shard_of(rank)
    tensor = range(rank - rank % tp, rank - rank % tp + tp)
    context = range(first + rank % tp, first + topology.shards, tp)
    return [group for group in (tensor, context) if len(group) > 1]


def preflight_test(topology: Topology) -> HardwareTest:
    """Every rank, and each one's link to the next in its groups of every kind."""
    pairs: set[Pair] = set()
    for rank in range(topology.world_size):
        stage, replica = topology.stage_of(rank), topology.replica_of(rank)
        shard = topology.shard_of(rank)
        for peer in (
            *(
                group[(group.index(rank) + 1) % len(group)]
                for group in shard_groups(topology, rank)
            ),
            topology.rank_at(stage, (replica + 1) % topology.dp, shard),
            topology.rank_at(min(stage + 1, topology.pp - 1), replica, shard),
        ):
            if peer != rank:
                pairs.add((min(rank, peer), max(rank, peer)))
    return HardwareTest(tuple(range(topology.world_size)), tuple(sorted(pairs)))


def suspect_test(world_size: int, ranks: Iterable[int], pairs: Iterable[Pair]) -> HardwareTest:
    """A test of these suspects, with a few other ranks and pairs to compare them with."""
    suspects, links = set(ranks), set(pairs)
    others = [rank for rank in range(world_size) if rank not in suspects]
    tested = {*suspects, *others[: max(REFERENCES, len(suspects))]} if suspects else set()
    references: list[Pair] = []
    # A pair as far apart as a suspect pair most likely crosses the same kind of hardware.
    for stride in [*sorted({high - low for low, high in links}), 1] if links else []:
        alike = ((low, low + stride) for low in range(world_size - stride))
        references += [pair for pair in alike if pair not in links][:REFERENCES]
    references = list(dict.fromkeys(references))[: max(REFERENCES, len(links))]
    if links and len(references) < REFERENCES:
        references += combinations(range(min(world_size, 3)), 2)
    return HardwareTest(tuple(sorted(tested)), tuple(sorted({*links, *references})))


def node_of(rank: int, plan: Plan, ranks_per_node: int | None) -> int:
    return plan.slot_of(rank) // ranks_per_node if ranks_per_node else 0


def _outliers(
    times: Mapping[Key, float], ratio: float, gap_ms: float = MIN_GAP_MS
) -> dict[Key, float]:
    """The keys that stand clear of the quicker half, each with the time that is typical."""
    ordered = sorted(ms for ms in times.values() if ms > 0)
    if len(ordered) < 2:
        return {}
    typical = ordered[(len(ordered) - 1) // 2]
    scatter = typical - ordered[len(ordered) // 8]
    limit = max(typical * ratio, typical + 3 * scatter, typical + gap_ms)
    return {key: typical for key, ms in times.items() if ms > limit}


def slow_transfers(
    result: HardwareResult,
    ranks_per_node: int | None,
    plan: Plan,
    ratio: float,
    healthy_ms: Mapping[Pair, float],
    crowded: bool = False,
) -> dict[Pair, float]:
    """The slow pairs with their usual times: their own healthy ones, or else their peers'."""
    gap_ms = LONGEST_QUEUE_MS if crowded else MIN_GAP_MS
    if result.transfer_bytes >= GPU_TRANSFER_BYTES:
        gap_ms = 0
    kinds: dict[bool, dict[Pair, float]] = defaultdict(dict)
    for pair, ms in result.transfer_ms.items():
        kinds[len({node_of(rank, plan, ranks_per_node) for rank in pair}) == 1][pair] = ms
    usual_ms: dict[Pair, float] = {}
    for times in kinds.values():
        usual_ms |= _outliers(times, ratio, gap_ms)
    return {
        pair: usual
        for pair, usual in {**usual_ms, **healthy_ms}.items()
        if result.transfer_ms.get(pair, 0) > max(usual * ratio, usual + gap_ms)
    }


def transfer_sentence(result: HardwareResult, pair: Pair, usual_ms: float, own: bool) -> str:
    """`own` says that `usual_ms` is the pair's healthy time, and not its peers'."""
    digits = 1 if usual_ms >= 1 else 2
    return (
        f"In a test, ranks {pair[0]} and {pair[1]} exchanged {result.transfer_bytes / 2**20:.3g} "
        f"MiB in {result.transfer_ms[pair]:.{digits}f} ms, against {usual_ms:.{digits}f} ms "
        f"{'when healthy' if own else 'for other pairs'}."
    )


def judge(
    result: HardwareResult,
    ranks_per_node: int | None = None,
    plan: Plan | None = None,
    slow_transfer: float = SLOW_TRANSFER,
    healthy_ms: Mapping[Pair, float] | None = None,
) -> HardwareVerdict:
    """Name the ranks and pairs that are much slower than the rest, or than their `healthy_ms`.

    With `ranks_per_node`, links inside a node and links between nodes are judged apart.
    """
    slow_ranks: set[int] = set()
    evidence = []
    for work, times, ratio in (
        ("multiplied matrices", result.matmul_ms, SLOW_MATMUL),
        ("copied memory", result.copy_ms, SLOW_COPY),
    ):
        slow = _outliers(times, ratio)
        slow_ranks |= slow.keys()
        evidence += [
            f"In a test, rank {rank} {work} in {times[rank]:.1f} ms, "
            f"against {typical:.1f} ms on other ranks."
            for rank, typical in sorted(slow.items())[:MAX_NAMED]
        ]
    healthy_ms = healthy_ms or {}
    slow_pairs = slow_transfers(result, ranks_per_node, plan or Plan(), slow_transfer, healthy_ms)
    evidence += [
        transfer_sentence(result, pair, usual_ms, pair in healthy_ms)
        for pair, usual_ms in sorted(slow_pairs.items())[:MAX_NAMED]
    ]
    return HardwareVerdict(tuple(sorted(slow_ranks)), tuple(sorted(slow_pairs)), tuple(evidence))
