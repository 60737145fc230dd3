"""The pure parts that the controller uses: topology, and who is holding up a hung job."""

from failslow.measure.step import Clock, Communicator
from failslow.probe.communicators import CommunicatorTable
from failslow.probe.format import LaneKind, Membership, Position
from failslow.probe.stall import late_ranks
from failslow.topology.layout import Topology

WORLD, LOW, HIGH = 1, 2, 3
KNOWN = {
    WORLD: Communicator((0, 1, 2, 3), "other"),
    LOW: Communicator((0, 1), "tp"),
    HIGH: Communicator((3, 2), "tp"),
}


def memberships(identity, ranks):
    return [Membership(identity, place, len(ranks), rank) for place, rank in enumerate(ranks)]


def test_kinds_follow_the_layout():
    groups = {(2, 3): "tp", (1, 3, 5): "dp", (4, 10): "pp", (0, 1, 6, 7): "other", (5,): "other"}
    table = CommunicatorTable(Topology(tp=2, dp=3, pp=2))
    for identity, ranks in enumerate(groups):
        table.add(reversed(memberships(identity, ranks)))
    assert {each.ranks: each.kind for each in table.communicators.values()} == groups


def test_the_mapping_is_replaced_only_when_a_communicator_is_complete():
    table = CommunicatorTable(Topology(dp=4))
    first, second = memberships(7, (3, 2))
    empty = table.communicators
    table.add([first, first, Membership(7, 2, 2, 1), Membership(7, 1, 2, 99)])
    assert table.communicators is empty
    table.add([list(second)])
    complete = table.communicators
    assert (empty, complete) == ({}, {7: Communicator((3, 2), "dp")})
    table.add([first, second])
    assert table.communicators is complete


def test_an_id_that_two_communicators_claim_is_dropped():
    table = CommunicatorTable(Topology(dp=4))
    table.add(memberships(7, (0, 1)))
    assert table.communicators
    table.add(memberships(7, (2, 3)) + memberships(7, (0, 1)))
    assert not table.communicators


def enqueued(communicator, *counts):
    return [
        Position(rank, communicator, -1, LaneKind.COLLECTIVE, Clock.ENQUEUE, count, count, count)
        for rank, count in zip(KNOWN[communicator].ranks, counts, strict=True)
        if count is not None
    ]


def gloo(rank, kind, peer, issued, entered, finished):
    return Position(rank, WORLD, peer, kind, Clock.BLOCKING, issued, entered, finished)


def test_the_ranks_that_did_not_enter_are_named():
    assert late_ranks(enqueued(WORLD, 5, 4, 5, 4), KNOWN) == (1, 3)
    assert late_ranks(enqueued(WORLD, 5, 5, 5, 5), KNOWN) == ()
    assert late_ranks(enqueued(WORLD, 5, 4, 5, 4), {}) == ()


def test_a_rank_that_waits_for_another_is_not_at_fault():
    assert late_ranks(enqueued(WORLD, 5, 5, 4, 4) + enqueued(HIGH, 9, 8), KNOWN) == (2,)


def test_ranks_that_wait_in_a_circle_name_nobody():
    assert late_ranks(enqueued(WORLD, 5, 4, 5, 5) + enqueued(LOW, 8, 9), KNOWN) == ()


def test_a_silent_rank_is_named_only_for_want_of_another():
    assert late_ranks(enqueued(WORLD, 5, 5, 5, None), KNOWN) == (3,)
    assert late_ranks(enqueued(WORLD, 5, 4, 5, None), KNOWN) == (1,)


def test_a_receive_that_was_posted_but_is_not_waited_for_is_no_excuse():
    posted = gloo(1, LaneKind.RECV, 0, issued=4, entered=3, finished=3)
    sent = gloo(0, LaneKind.SEND, 1, issued=3, entered=3, finished=3)
    waiting = gloo(0, LaneKind.RECV, 1, issued=1, entered=1, finished=0)
    assert late_ranks([posted, sent, waiting], KNOWN) == (1,)


def test_a_gpu_that_runs_a_kernel_is_waiting_and_not_stuck():
    def device(rank, communicator, *counts):
        return Position(rank, communicator, -1, LaneKind.COLLECTIVE, Clock.DEVICE, *counts)

    kernels = [device(0, WORLD, 1, 1, 0), device(3, WORLD, 1, 0, 0), device(3, HIGH, 1, 1, 0)]
    assert late_ranks(kernels + enqueued(HIGH, 9, 8), KNOWN) == (2,)
