"""The workers' side of the hardware test, on a double of three GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from failslow.detect.hardware import judge
from failslow.measure.step import HardwareResult
from tests.harness import clean_environment


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    program = Path(__file__).with_name("gpu_double.py")
    command = [sys.executable, program, tmp_path_factory.mktemp("double") / "store"]
    env = clean_environment(GLOO_SOCKET_IFNAME="lo")
    ranks = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    return lambda name: [rank[name] for rank in ranks]


def result_of(parts):
    return HardwareResult(
        {part["rank"]: part["matmul_ms"] for part in parts if part["matmul_ms"]},
        {(a, b): ms for part in parts for a, b, ms in part["transfers"]},
        parts[0]["transfer_bytes"],
        {part["rank"]: part["copy_ms"] for part in parts if part["copy_ms"]},
    )


def test_healthy_gpus_pass_within_two_seconds(scenario):
    parts = scenario("healthy")
    result = result_of(parts)
    assert (len(result.matmul_ms), len(result.copy_ms), len(result.transfer_ms)) == (3, 3, 3)
    assert judge(result) == ((), (), ())
    assert all(part["held"] < 2 and not part["skipped"] for part in parts)


@pytest.mark.parametrize(
    ("name", "slow"),
    [("slow link", ((), ((1, 2),))), ("throttles", ((1,), ())), ("slow memory", ((1,), ()))],
)
def test_a_gpus_faults_show(scenario, name, slow):
    assert judge(result_of(scenario(name)))[:2] == slow


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("full, with a large cache", "the transfers"),
        ("cache emptied since the peak", "the multiplication and the copy and the transfers"),
        ("allocations fail", "the multiplication and the copy and the transfers"),
    ],
)
def test_a_full_gpu_and_its_peers_skip_what_it_has_no_room_for(scenario, name, left_out):
    parts = scenario(name)
    assert [part["skipped"] for part in parts] == [
        "",
        f"too little memory was free for {left_out}",
        "",
    ]
    assert list(result_of(parts).transfer_ms) == [(0, 2)]


def test_memory_that_the_test_took_from_the_driver_is_given_back(scenario):
    assert [(part["kept"], part["skipped"]) for part in scenario("no cache")] == [(0, "")] * 3
