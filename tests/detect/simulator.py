"""A seeded model of a training job's measurements, with faults that tests switch on and off."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from failslow.detect.detector import Detector
from failslow.measure.step import TRAFFIC_ROW, Clock, Communicator, HardwareResult, Step, rank_rows
from failslow.topology.split import Plan

LAYER_MS = 5.0


class Job:
    """Faults are set by slot, as they stay with the hardware."""

    def __init__(self, topology, seed=0, noise=0.02, spikes=0.02, can_test=True):
        self.topology, self.noise, self.spikes = topology, noise, spikes
        self.random = np.random.default_rng(seed)
        self.plan = Plan((4,) * topology.pp * topology.chunks, (8,) * topology.dp)
        self.detector = Detector(topology, can_test)
        self.slow = {}
        self.slow_links = {}
        """Extra milliseconds for each transfer, by a frozenset of two slots."""
        self.loss_ms = 1.0
        self.clock = Clock.BLOCKING
        self.hooks = True
        self.devices = ()
        self.edit = lambda step: step
        self.step = self.generation = 0
        self.events, self.tests = [], []
        grid = np.arange(topology.world_size).reshape(
            topology.pp, topology.dp, topology.cp, topology.tp
        )
        groups = [
            Communicator(tuple(ranks), kind)
            for kind, axis in (("pp", 0), ("dp", 1), ("tp", 2), ("tp", 3))
            for ranks in np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]).tolist()
            if len(ranks) > 1
        ]
        self.communicators = {2**63 + index: group for index, group in enumerate(groups)}

    def replan(self, restart=True, **changes):
        self.plan = replace(self.plan, **changes)
        self.generation += restart

    def jitter(self, count=None, scale=1):
        spike = 1 + (self.random.random(count) < self.spikes) * self.random.random(count)
        return np.exp(self.random.normal(0, self.noise * scale, count)) * spike

    def delay(self, first, second):
        return self.slow_links.get(frozenset(map(self.plan.slot_of, (first, second))), 0.0)

    def measure(self):
        topology, plan = self.topology, self.plan
        rows = rank_rows(topology.world_size)
        ranks = rows["rank"]
        stages = topology.stage_of(ranks)
        batches = np.array(plan.micro_batches)[topology.replica_of(ranks)]
        speed = np.array([self.slow.get(plan.slot_of(rank), 1.0) for rank in ranks.tolist()])
        speed = speed * self.jitter(len(ranks))
        layers = np.reshape(plan.layers, (-1, topology.pp)).sum(axis=0)
        rows["layer_ms"] = LAYER_MS * layers[stages] * batches * speed
        compute = rows["layer_ms"] + (stages == topology.pp - 1) * self.loss_ms * batches * speed
        rows["compute_ms"] = compute
        rows["cpu_wait_ms"] = compute * 0.02 * self.random.random(len(ranks))
        transfers = []
        for key, group in self.communicators.items():
            members = group.ranks
            if group.kind == "pp":
                for (i, a), (j, b) in pairwise(enumerate(members)):
                    transfers.append((key, [(a, j), (b, i)], 16, 0.2, self.delay(a, b)))
            else:
                delay = max(self.delay(a, b) for a, b in pairwise((*members, members[0])))
                calls, ms = (1, 4.0) if group.kind == "dp" else (32, 0.1)
                transfers.append((key, [(rank, -1) for rank in members], calls, ms, delay))
        own_ms, row_count = np.zeros(len(ranks)), np.zeros(len(ranks))
        traffic = []
        for key, ends, calls, ms, delay in transfers:
            ms = ms * self.jitter(scale=4) + delay
            for rank, peer in ends:
                own_ms[rank] += calls * ms
                row_count[rank] += 1
                traffic.append((rank, key, peer, self.clock, calls, calls << 20, calls * ms, ms))
        time_ms = float((compute + own_ms).max() + (topology.pp - 1) * compute.mean() / 8)
        traffic = np.array(traffic, TRAFFIC_ROW)
        idle_ms = ((time_ms - compute - own_ms) / np.maximum(row_count, 1))[traffic["rank"]]
        traffic["total_ms"] += idle_ms
        traffic["quickest_ms"] += (
            (traffic["peer"] < 0)
            * (traffic["calls"] == 1)
            * (idle_ms - idle_ms.min(initial=np.inf))
            * (topology.pp == 1)
        )
        if self.clock == Clock.BLOCKING:
            rows["wait_ms"] = time_ms - compute
        if not self.hooks:
            rows["compute_ms"] = rows["layer_ms"] = np.nan
        return Step(
            self.step,
            time_ms,
            self.generation,
            plan=plan if self.hooks else Plan(),
            ranks=rows,
            traffic=traffic,
            communicators=self.communicators,
            devices=self.devices,
        )

    def run_test(self, test):
        self.tests.append(test)
        scatter = lambda: float(np.exp(self.random.normal(0, self.noise)))  # noqa: E731
        return HardwareResult(
            {r: 20 * self.slow.get(self.plan.slot_of(r), 1) * scatter() for r in test.ranks},
            {pair: 4 * scatter() + self.delay(*pair) for pair in test.pairs},
            2**22,
        )

    def run(self, steps):
        """Return the episodes that changed in these steps."""
        events = []
        for _ in range(steps):
            self.step += 1
            events += self.detector.observe(self.edit(self.measure()))
            if test := self.detector.take_test():
                events += self.detector.observe_test(self.run_test(test))
        self.events += events
        return events

    def named(self):
        return [(episode.cause, episode.ranks) for episode in self.detector.open_episodes]

    def slow_a_link(self, first, second, slowdown):
        """Delay a link's transfers by what makes steps about `slowdown` times as long."""
        topology = self.topology
        calls = 32
        if topology.stage_of(first) != topology.stage_of(second):
            calls = 16
        elif topology.replica_of(first) != topology.replica_of(second):
            calls = 1
        extra_ms = (slowdown - 1) * self.measure().time_ms
        self.slow_links[frozenset((first, second))] = extra_ms / calls


def links_of(topology):
    job = Job(topology)
    return sorted(
        {
            tuple(sorted(pair))
            for group in job.communicators.values()
            for pair in pairwise(group.ranks + group.ranks[: group.kind != "pp"])
        }
    )
