"""Decides which links are slow, finds their ends, and notices when they recover."""

from dataclasses import dataclass, field

from failslow.detect.finding import MAX_NAMED, Finding, name_ranks
from failslow.detect.hardware import LONGEST_QUEUE_MS, HardwareVerdict, Pair, ring_pairs
from failslow.detect.transfers import SlowChannel, TransferWatch
from failslow.measure.stats import ranks_by_slot
from failslow.measure.step import HardwareResult, Step
from failslow.topology.split import Plan

# Without tests, a link that the job has stopped using is given up on after this many steps.
UNSEEN_STEPS = 200
MAX_CHANNELS = 64
# Such a rise is worth a test even where noise hides it in the step time.
GLARING = 3


@dataclass
class _SlowLink:
    first_step: int
    evidence: tuple[str, ...]
    keys: set[int] = field(default_factory=set)
    """The channels that have shown it to be slow, and so can show it to be well."""
    test_ms: float | None = None
    unseen_for: int = 0
    from_link_test: bool = False
    """Tests alone found it, and they know its healthy time."""


def _sentence(channel: SlowChannel) -> str:
    standard = "before" if channel.has_history else "in other such groups"
    return (
        f"Even the quickest transfer among {name_ranks(sorted(channel.ranks))} takes "
        f"{channel.transfer_ms:.2f} ms, against {channel.usual_ms:.2f} ms {standard}."
    )


class LinkCause:
    def __init__(self, can_test: bool) -> None:
        self.transfers = TransferWatch()
        self._can_test = can_test
        self._links: dict[frozenset[int], _SlowLink] = {}
        self._doubtful: list[SlowChannel] = []
        self._under_test: list[SlowChannel] = []
        self._found_once: set[Pair] = set()

    def forget(self) -> None:
        self._links.clear()
        self._doubtful.clear()

    def review(self, plan: Plan, slowed: bool, busy_slots: set[int], noisy: bool) -> None:
        """Take in the latest timed traffic.

        Transfers also slow down when a member is short of CPU (`busy_slots`) or when the whole
        machine is (`noisy`). Unless steps have `slowed` too, only a test can make the case.
        """
        self._doubtful = []
        channels = sorted(self.transfers.slow, key=lambda channel: len(channel.ranks))
        explained: list[frozenset[int]] = []
        for channel in channels[:MAX_CHANNELS]:
            slots = frozenset(plan.slot_of(rank) for rank in channel.ranks)
            inside = [link for ends, link in self._links.items() if ends <= slots]
            for link in inside:
                link.keys.add(channel.key)
            if inside or slots & busy_slots or any(narrower < slots for narrower in explained):
                continue
            if not slowed and channel.transfer_ms < GLARING * channel.usual_ms:
                continue
            explained.append(slots)
            plain = slowed and not noisy
            if self._can_test and not (plain and len(slots) == 2 and channel.has_history):
                self._doubtful.append(channel)
            elif plain:
                self._name(
                    slots, _SlowLink(channel.first_step, (_sentence(channel),), {channel.key})
                )
        for ends, link in list(self._links.items()):
            seen = [n for key in link.keys if (n := self.transfers.is_normal(key)) is not None]
            link.unseen_for = 0 if seen else link.unseen_for + 1
            if (seen and all(seen)) or (link.unseen_for > UNSEEN_STEPS and not self._can_test):
                del self._links[ends]

    def _name(self, slots: frozenset[int], link: _SlowLink) -> None:
        for wider in [ends for ends in self._links if slots < ends]:
            link.keys |= self._links.pop(wider).keys
        self._links[slots] = link

    def name_from_link_test(self, slots: frozenset[int], first_step: int, evidence: str) -> None:
        self._name(slots, _SlowLink(first_step, (evidence,), from_link_test=True))

    def begin_test(self) -> None:
        """Remember the doubts: their window of traffic may be over when the result comes."""
        self._under_test = self._doubtful

    def doubtful_pairs(self) -> list[Pair]:
        return [pair for channel in self._doubtful for pair in ring_pairs(channel.ranks)]

    def unseen_pairs(self, plan: Plan) -> list[Pair]:
        """Slow links whose recovery the job's own traffic would not show."""
        unseen = [ends for ends, link in self._links.items() if link.unseen_for or not link.keys]
        return [
            pair
            for ends in unseen
            for pair in ring_pairs(sorted(ranks_by_slot(plan, list(ends)).values()))
        ]

    def take_result(
        self,
        result: HardwareResult,
        clear: HardwareVerdict,
        faint: HardwareVerdict,
        step: Step,
        crowded: bool,
    ) -> None:
        """`faint` also holds pairs that stand out too little to count on the test's word alone."""
        times = result.transfer_ms
        # A pair may stand out by chance, but not by nearly as much as a slow one does.
        quickest, slowest = min(times.values(), default=0), max(times.values(), default=0)
        found = [pair for pair in faint.slow_pairs if times[pair] > (quickest + slowest) / 2]
        self._retest(result, faint, step.plan)
        earlier, self._found_once = self._found_once, set(found)
        for pair in found:
            ends = frozenset(map(step.plan.slot_of, pair))
            if ends in self._links or set(pair) & set(clear.slow_ranks):
                continue
            # On shared cores, a second test must agree.
            if crowded and pair not in earlier and times[pair] < quickest + LONGEST_QUEUE_MS:
                continue
            channels = [c for c in self._under_test if set(pair) <= set(c.ranks)]
            # Tensor-parallel partners with a slow link both look like slow devices.
            partners = pair in clear.slow_pairs and set(pair) <= result.matmul_ms.keys()
            if channels or (partners and not crowded):
                tested = [s for s in faint.evidence if f"ranks {pair[0]} and {pair[1]} " in s]
                link = _SlowLink(
                    min((channel.first_step for channel in channels), default=step.step),
                    (*map(_sentence, channels[:1]), *tested),
                    {channel.key for channel in channels},
                    times[pair],
                )
                self._name(ends, link)
        self._doubtful, self._under_test = [], []

    def _retest(self, result: HardwareResult, verdict: HardwareVerdict, plan: Plan) -> None:
        for pair, ms in result.transfer_ms.items():
            ends = frozenset(map(plan.slot_of, pair))
            link = self._links.get(ends)
            if link is None or (link.keys and not link.unseen_for):
                continue
            link.test_ms = link.test_ms or ms
            passed = pair not in verdict.slow_pairs
            if link.from_link_test:
                recovered = passed
            else:
                recovered = (passed and len(result.transfer_ms) > 1) or ms < link.test_ms / 3
            if recovered:
                del self._links[ends]

    def finding(self, plan: Plan) -> Finding | None:
        if not self._links:
            return None
        ranks = ranks_by_slot(plan, [slot for ends in self._links for slot in ends])
        self._links = {ends: link for ends, link in self._links.items() if ends <= ranks.keys()}
        if not self._links:
            return None
        links = list(self._links.values())
        return Finding(
            "link",
            min(link.first_step for link in links),
            tuple(sorted({ranks[slot] for ends in self._links for slot in ends})),
            tuple(sentence for link in links[:MAX_NAMED] for sentence in link.evidence),
        )
