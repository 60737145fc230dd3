"""The operator's keys, against a real Redis."""

import pytest

from failslow.bus.bus import Bus
from failslow.bus.operator_keys import OperatorKeys
from failslow.protocol.orders import Order
from failslow.protocol.requests import Request, Result
from failslow.topology.split import Plan
from tests.harness import wait_until

EVEN, UNEVEN = Plan((4, 4), (4, 4)), Plan((3, 5), (4, 4))
SPLIT = ("terminate_ctl", "pp_num_layers_0", "pp_num_layers_1", "pp_offset_1")


@pytest.fixture
def refusals():
    return []


@pytest.fixture
def operator_keys(client, refusals):
    operator_keys = OperatorKeys(client, lambda request, reason: refusals.append(reason))
    operator_keys.write_back(EVEN, [])
    assert operator_keys.take(2) == []
    return operator_keys


def shown(client):
    return [value.decode() for value in client.mget(SPLIT)]


def ask_for_3_and_5(client, operator_keys):
    client.mset({"pp_num_layers_0": 3, "pp_num_layers_1": 5, "terminate_ctl": 123})
    (request,) = operator_keys.take(2)
    return request


def test_a_request_is_taken_once_and_old_offsets_are_ignored(client, operator_keys):
    request = ask_for_3_and_5(client, operator_keys)
    assert (request.change.layers, request.disk) == ((3, 5), False)
    assert operator_keys.take(2) == []
    operator_keys.write_back(UNEVEN, [request])
    assert client.get("terminate_ctl") == b"123"
    operator_keys.request_over(request)
    operator_keys.write_back(UNEVEN, [])
    assert shown(client) == ["None", "3", "5", "3"]


def test_a_half_typed_request_is_not_erased(client, operator_keys):
    operator_keys.request_over(ask_for_3_and_5(client, operator_keys))
    client.set("pp_num_layers_0", 6)
    operator_keys.write_back(UNEVEN, [])
    assert shown(client)[:2] == ["None", "6"]
    client.mset({"pp_num_layers_1": 2, "terminate_ctl": 321})
    assert [(r.change.layers, r.disk) for r in operator_keys.take(2)] == [((6, 2), True)]


def test_a_newer_request_is_not_erased_even_with_the_same_values(client, operator_keys):
    operator_keys.request_over(ask_for_3_and_5(client, operator_keys))
    client.set("terminate_ctl", 123)
    operator_keys.write_back(UNEVEN, [])
    assert len(operator_keys.take(2)) == 1


def test_a_request_made_while_the_controller_was_away_is_not_erased(client, operator_keys):
    waiting = ask_for_3_and_5(client, operator_keys)
    client.mset({"pp_num_layers_0": 6, "pp_num_layers_1": 2, "terminate_ctl": 321})
    operator_keys.restore([waiting], EVEN)
    assert [(r.change.layers, r.disk) for r in operator_keys.take(2)] == [((6, 2), True)]


def test_a_bare_restart_keeps_whatever_split_is_in_force_by_then(client, operator_keys):
    client.set("terminate_ctl", 123)
    assert [request.change for request in operator_keys.take(2)] == [Plan()]


def test_a_key_for_a_stage_that_does_not_exist_is_refused_once(client, operator_keys, refusals):
    client.mset({"pp_num_layers_2": 1, "terminate_ctl": 123})
    assert operator_keys.take(2) == []
    assert "stages 0 to 1" in refusals[0]
    assert ask_for_3_and_5(client, operator_keys)


def test_a_distribution_waits_for_its_version(client, operator_keys):
    client.set("batch_distribution", "[5, 3]")
    operator_keys.write_back(UNEVEN, [])
    assert operator_keys.take(2) == []
    client.incr("dp_version")
    assert [request.change.micro_batches for request in operator_keys.take(2)] == [(5, 3)]


def test_keys_of_the_wrong_type_do_no_harm(client, operator_keys, refusals):
    client.delete("terminate_ctl", "dp_version")
    client.rpush("terminate_ctl", 123)
    client.rpush("dp_version", 1)
    assert operator_keys.take(2) == []
    operator_keys.request_over(Request(action="restart"))
    operator_keys.write_back(UNEVEN, [])
    assert "terminate_ctl must be" in refusals[0]
    assert shown(client) == ["None", "3", "5", "3"]


def test_a_command_that_asks_twice_is_served_once_and_junk_is_dropped(client):
    bus, request = Bus(client), Request(action="restart", source="planner")
    client.rpush("failslow:requests", "junk", *[request.model_dump_json()] * 2)
    client.rpush("failslow:inbox", "junk", '{"kind": "step"}')
    received = [bus.receive() for _ in range(4)]
    assert [r.source for _, requests in received for r in requests] == ["command"]
    assert not any(reports for reports, _ in received)
    bus.answer(request.id, Result(state="done"))
    bus.publish(Order(), {})
    assert b"done" in client.get(f"failslow:result:{request.id}")


def everything(client):
    return {key.decode(): client.get(key) for key in client.keys("*")}


def comes_back(client, turn, expected):
    def whole():
        turn()
        return everything(client) == expected

    wait_until(whole, "the deleted keys", seconds=10)


def idle(operator_keys, plan, waiting=()):
    def turn():
        assert operator_keys.take(2) == []
        operator_keys.write_back(plan, waiting)

    return turn


@pytest.mark.parametrize(
    "key", [*SPLIT[::3], "pp_num_layers_1", "batch_distribution", "dp_version"]
)
def test_a_deleted_key_comes_back_and_is_no_request(client, operator_keys, refusals, key):
    operator_keys.write_back(Plan((3, 5), (6, 2)), [])
    before, turn = everything(client), idle(operator_keys, Plan((3, 5), (6, 2)))
    client.delete(key)
    comes_back(client, turn, before)
    turn()
    assert (before["dp_version"], refusals) == (b"1", [])


def test_deleted_keys_come_back_around_half_typed_requests(client, operator_keys):
    client.mset({"pp_num_layers_0": 6, "batch_distribution": "[5, 3]"})
    before = everything(client)
    client.delete("terminate_ctl", "pp_num_layers_1", "pp_offset_1", "dp_version")
    comes_back(client, idle(operator_keys, EVEN), before)
    client.mset({"pp_num_layers_1": 2, "terminate_ctl": 123, "dp_version": 1})
    assert [request.change for request in operator_keys.take(2)] == [Plan((6, 2)), Plan((), (5, 3))]


def test_the_keys_of_requests_under_way_come_back_and_are_not_taken_twice(client, operator_keys):
    client.mset({"batch_distribution": "[5, 3]", "dp_version": 7, "pp_offset_1": 3})
    waiting = [*operator_keys.take(2), ask_for_3_and_5(client, operator_keys)]
    before, turn = everything(client), idle(operator_keys, EVEN, waiting)
    client.delete(*before)
    comes_back(client, turn, before)
    turn()


@pytest.mark.parametrize("key", ["failslow:order", "failslow:workers", "last_error"])
def test_a_deleted_key_of_the_board_comes_back_but_a_result_that_was_read_does_not(client, key):
    bus, values = Bus(client), {"failslow:workers": "[]", "last_error": "refused"}
    bus.answer("read", Result(state="done"))
    bus.publish(Order(), values)
    client.delete("failslow:result:read")
    before = everything(client)
    client.delete(key)
    comes_back(client, lambda: bus.publish(Order(), values), before)
