"""The operator's keys, against a real Redis."""

import pytest

from failslow.control.board import Board
from failslow.control.desk import Desk
from failslow.control.requests import Request, Result
from failslow.layout import Plan
from failslow.protocol import Order

EVEN, UNEVEN = Plan((4, 4), (4, 4)), Plan((3, 5), (4, 4))
SPLIT = ("terminate_ctl", "pp_num_layers_0", "pp_num_layers_1", "pp_offset_1")


@pytest.fixture
def refusals():
    return []


@pytest.fixture
def desk(client, refusals):
    desk = Desk(client, lambda request, reason: refusals.append(reason))
    desk.write_back(EVEN, [])
    assert desk.take(2) == []
    return desk


def shown(client):
    return [value.decode() for value in client.mget(SPLIT)]


def ask_for_3_and_5(client, desk):
    client.mset({"pp_num_layers_0": 3, "pp_num_layers_1": 5, "terminate_ctl": 123})
    (request,) = desk.take(2)
    return request


def test_a_request_is_taken_once_and_old_offsets_are_ignored(client, desk):
    request = ask_for_3_and_5(client, desk)
    assert (request.change.layers, request.disk) == ((3, 5), False)
    assert desk.take(2) == []
    desk.write_back(UNEVEN, [request])
    assert client.get("terminate_ctl") == b"123"
    desk.request_over(request)
    desk.write_back(UNEVEN, [])
    assert shown(client) == ["None", "3", "5", "3"]


def test_a_half_typed_request_is_not_erased(client, desk):
    desk.request_over(ask_for_3_and_5(client, desk))
    client.set("pp_num_layers_0", 6)
    desk.write_back(UNEVEN, [])
    assert shown(client)[:2] == ["None", "6"]
    client.mset({"pp_num_layers_1": 2, "terminate_ctl": 321})
    assert [(r.change.layers, r.disk) for r in desk.take(2)] == [((6, 2), True)]


def test_a_newer_request_is_not_erased_even_with_the_same_values(client, desk):
    desk.request_over(ask_for_3_and_5(client, desk))
    client.set("terminate_ctl", 123)
    desk.write_back(UNEVEN, [])
    assert len(desk.take(2)) == 1


def test_a_request_made_while_the_controller_was_away_is_not_erased(client, desk):
    waiting = ask_for_3_and_5(client, desk)
    client.mset({"pp_num_layers_0": 6, "pp_num_layers_1": 2, "terminate_ctl": 321})
    desk.restore([waiting], EVEN)
    assert [(r.change.layers, r.disk) for r in desk.take(2)] == [((6, 2), True)]


def test_a_bare_restart_keeps_whatever_split_is_in_force_by_then(client, desk):
    client.set("terminate_ctl", 123)
    assert [request.change for request in desk.take(2)] == [Plan()]


def test_a_key_for_a_stage_that_does_not_exist_is_refused_once(client, desk, refusals):
    client.mset({"pp_num_layers_2": 1, "terminate_ctl": 123})
    assert desk.take(2) == []
    assert "stages 0 to 1" in refusals[0]
    assert ask_for_3_and_5(client, desk)


def test_a_distribution_waits_for_its_version(client, desk):
    client.set("batch_distribution", "[5, 3]")
    desk.write_back(UNEVEN, [])
    assert desk.take(2) == []
    client.incr("dp_version")
    assert [request.change.micro_batches for request in desk.take(2)] == [(5, 3)]


def test_keys_of_the_wrong_type_do_no_harm(client, desk, refusals):
    client.delete("terminate_ctl", "dp_version")
    client.rpush("terminate_ctl", 123)
    client.rpush("dp_version", 1)
    assert desk.take(2) == []
    desk.request_over(Request(action="restart"))
    desk.write_back(UNEVEN, [])
    assert "terminate_ctl must be" in refusals[0]
    assert shown(client) == ["None", "3", "5", "3"]


def test_a_command_that_asks_twice_is_served_once_and_junk_is_dropped(client):
    board, request = Board(client), Request(action="restart", source="planner")
    client.rpush("failslow:requests", "junk", *[request.model_dump_json()] * 2)
    client.rpush("failslow:inbox", "junk", '{"kind": "step"}')
    received = [board.receive() for _ in range(4)]
    assert [r.source for _, requests in received for r in requests] == ["command"]
    assert not any(reports for reports, _ in received)
    board.answer(request.id, Result(state="done"))
    board.publish(Order(), {})
    assert b"done" in client.get(f"failslow:result:{request.id}")
