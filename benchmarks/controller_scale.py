"""One real controller and a real Redis, with 1,280 simulated nodes of 8 ranks at a step a second.

One rank is slow for a while, so that detection and planning are part of the load.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.agent_cost import cpu_seconds
from benchmarks.common import Targets
from failslow.bus import keys
from failslow.bus.access import connect
from failslow.bus.server import RedisServer, find_redis
from failslow.config.job import resolve
from failslow.control.state_file import ControllerStart, begin_state
from failslow.measure.step import TRAFFIC_ROW, Clock, rank_rows
from failslow.protocol.capabilities import expected_trainer
from failslow.protocol.orders import Order
from failslow.protocol.reports import Memberships, NodeStatus, StepSummary, WorkerInfo, Workers
from failslow.protocol.status import Status
from tests.harness import free_port, read_lines, wait_until

NODES, RANKS_PER_NODE, STEPS, WARM_STEPS = 1280, 8, 150, 60
SLOW_RANK, SLOW_STEPS = 4321, range(80, 110)
BURSTS = 8
MAX_CORE_SHARE, MAX_LAG, MAX_GROWTH = 0.5, 2, 1.1


class Cluster:
    def __init__(self, job):
        self._job, self._topology = job, job.topology
        self._random = np.random.default_rng(1)
        ranks = np.arange(self._topology.world_size)
        stage, replica, shard = (
            f(ranks)
            for f in (job.topology.stage_of, job.topology.replica_of, job.topology.shard_of)
        )
        # For each axis: a communicator's id, the rank's place in it, and its size.
        self._groups = [
            (ranks // job.topology.tp + 100_000, shard, job.topology.tp),
            (stage * job.topology.tp + shard + 200_000, replica, job.topology.dp),
            (replica * job.topology.tp + shard + 300_000, stage, job.topology.pp),
        ]
        traffic = np.zeros((len(ranks), 4), TRAFFIC_ROW)
        for column, (axis, hop) in enumerate(((0, None), (1, None), (2, 1), (2, -1))):
            traffic["communicator"][:, column] = self._groups[axis][0]
            traffic["peer"][:, column] = -1 if hop is None else (stage + hop) % job.topology.pp
        traffic["rank"], traffic["clock"] = ranks[:, None], Clock.ENQUEUE
        traffic["calls"], traffic["bytes"], traffic["total_ms"], traffic["quickest_ms"] = (
            64,
            1 << 26,
            1,
            0.01,
        )
        self._traffic = traffic.reshape(NODES, -1)

    def _ranks(self, node):
        return range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE)

    def status(self, node, order, step):
        workers = Workers()
        if order.launch:
            infos = tuple(
                WorkerInfo(rank=r, pid=r, layers=tuple(range(8))) for r in self._ranks(node)
            )
            workers = Workers(
                generation=order.launch.generation,
                alive=True,
                ranks=infos,
                trainer_info=expected_trainer(self._job),
                phase="step",
                activity=step,
            )
        names = {
            "agent": f"agent{node}",
            "host": f"host{node}",
            "address": "::1",
            "master_seen_as": "::1",
        }
        state = {"warm": True, "free_port": 1, "shares_checkpoints": True}
        return NodeStatus(node=node, order_seen=order.serial, workers=workers, **names, **state)

    def memberships(self, node):
        rows = (
            (int(ids[rank]), int(places[rank]), size, rank)
            for rank in self._ranks(node)
            for ids, places, size in self._groups
        )
        return Memberships(generation=1, rows=tuple(rows))

    def summaries(self, step):
        rows = rank_rows(self._topology.world_size)
        rows["compute_ms"] = rows["layer_ms"] = self._random.normal(600, 6, len(rows))
        time_ms = self._random.normal(1000, 5)
        if step in SLOW_STEPS:
            rows["compute_ms"][SLOW_RANK] = rows["layer_ms"][SLOW_RANK] = 900
            time_ms += 300
        rows["wait_ms"], rows["tokens"] = time_ms - rows["compute_ms"], 4096
        for node, own in enumerate(rows.reshape(NODES, -1)):
            data = {"ranks": own.tobytes(), "traffic": self._traffic[node].tobytes()}
            yield StepSummary(
                node=node,
                generation=1,
                step=step,
                time_ms=time_ms,
                ended_at=time.time(),
                loss=1.0,
                **data,
            )


def drive(client, cluster, controller):
    def send(messages):
        client.rpush(keys.INBOX, *(message.model_dump_json() for message in messages))

    def order():
        return Order.model_validate_json(client.get(keys.ORDER))

    while not (current := order()).launch:
        send(cluster.status(node, current, 0) for node in range(NODES))
        time.sleep(1)
    send(map(cluster.memberships, range(NODES)))
    lags, megabytes, began = [], [], time.monotonic()
    for step in range(1, STEPS + 1):
        current, summaries = order(), list(cluster.summaries(step))
        # Summaries come together at a step's end; heartbeats come at any time.
        send(summaries)
        for burst in range(BURSTS):
            send(cluster.status(node, current, step) for node in range(burst, NODES, BURSTS))
            time.sleep(max(0, began + step - 1 + (burst + 1) / BURSTS - time.monotonic()))
        lags.append(step - Status.model_validate_json(client.get(keys.STATUS)).step)
        megabytes.append(controller.memory_info().rss / 1e6)
        if step == WARM_STEPS:
            used, since = cpu_seconds(controller), time.monotonic()
    elapsed = time.monotonic() - since
    return (
        (cpu_seconds(controller) - used) / elapsed,
        (STEPS - WARM_STEPS) / elapsed,
        lags,
        megabytes,
    )


def main():
    with tempfile.TemporaryDirectory() as scratch, Targets() as targets:
        folder, server = (
            Path(scratch),
            RedisServer(*find_redis(), ("127.0.0.1",), free_port(), None),
        )
        flags = {"nnodes": NODES, "node_rank": 0, "master_addr": "::1", "logdir": folder}
        flags |= {"tp": 8, "pp": 8, "global_batch_size": 160 * 16 * 4}
        job = resolve(flags, {}, None, (), lambda _: RANKS_PER_NODE)
        where = {"redis_host": "127.0.0.1", "redis_port": server.port}
        start = ControllerStart(
            job=job, agent="agent0", run_name="0", log_folder=folder, memory_folder=folder, **where
        )
        begin_state(start)
        (folder / "start.json").write_text(start.model_dump_json())
        (folder / "redis.conf").write_text(server.configuration())
        commands = (
            [server.program, folder / "redis.conf"],
            [sys.executable, "-m", "failslow.control.controller_process", folder / "start.json"],
        )
        processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
        try:
            wait_until(lambda: psutil.Process(processes[0].pid).net_connections(), "Redis")
            client = connect("127.0.0.1", server.port, None)
            wait_until(lambda: client.get(keys.ORDER), "the first order")
            share, rate, lags, megabytes = drive(
                client, Cluster(job), psutil.Process(processes[1].pid)
            )
        finally:
            for process in processes:
                process.kill()
                process.wait()
        events = read_lines(folder / "events.jsonl")
        named = [event["ranks"] for event in events if event["event"] == "slowdown_detected"]
        planned = sum(event["event"] == "plan_proposed" for event in events)
        targets.check(
            named == [[SLOW_RANK]], f"simulated: named {named}, and proposed {planned} plan(s)"
        )
        lag = max(lags[WARM_STEPS:])
        targets.check(
            rate > 0.98 and lag <= MAX_LAG, f"{rate:.2f} steps a second, at most {lag} behind"
        )
        targets.check(
            share <= MAX_CORE_SHARE, f"{share:.1%} of a core (at most {MAX_CORE_SHARE:.0%})"
        )
        first, last = megabytes[WARM_STEPS], megabytes[-1]
        words = f"{first:.0f} MB at step {WARM_STEPS} and {last:.0f} MB at step {STEPS}"
        targets.check(last <= MAX_GROWTH * first, f"{words} (at most {MAX_GROWTH} times)")


if __name__ == "__main__":
    main()
