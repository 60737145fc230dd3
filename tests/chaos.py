"""Inject seeded faults into real two-node Megatron jobs, and compare their losses.

Run it as `python -m tests.chaos`. It moves into a network namespace of its own, which is node 0's,
and gives node 1 another, so that the line between them can be cut.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import redis

from tests.harness import TINY, Reference, Supervisor, free_port, wait_until

ISOLATE = ("unshare", "--map-root-user", "--net")
ADDRESSES = ("10.0.0.1", "10.0.0.2")
LAYERS = 8
LAYOUTS = ((1, 2), (2, 2), (1, 4))
TOLERANCE = 1e-4
# No fault is begun this close to the end, so that each meets a job that still runs.
LAST_STEPS = 30
TIMING = (
    *("--hang-timeout", 4, "--phase-timeout", 40, "--node-timeout", 3),
    *("--max-restarts", 100, "--save-interval", 4),
)


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


@contextlib.contextmanager
def second_host():
    """Yields the words that run a command on it."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        ours = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours)
        there = ("nsenter", "--target", holder.pid, "--net")
        run("ip", "link", "add", "line0", "type", "veth", "peer", "line1", "netns", holder.pid)
        for node, prefix in enumerate(((), there)):
            run(*prefix, "ip", "address", "add", f"{ADDRESSES[node]}/24", "dev", f"line{node}")
            for device in ("lo", f"line{node}"):
                run(*prefix, "ip", "link", "set", device, "up")
        yield there


class Job:
    """Each fault returns whether it found something to strike."""

    def __init__(self, folder, arguments, stages, there, random_source):
        self._folder, self._stages, self._there = folder, stages, there
        self._random, self._port = random_source, free_port()
        self._arguments = (*arguments, *TIMING, "--ckpt-dir", folder / "shared")
        self._stack = contextlib.ExitStack()
        self.nodes = [self._start(0), self._start(1)]

    def _start(self, node):
        where = ("--nnodes", 2, "--node-rank", node, "--nproc-per-node", 2)
        supervisor = Supervisor(
            self._folder / f"node{node}",
            *(*self._arguments, *where, "--master-addr", ADDRESSES[0]),
            port=self._port,
            env={"FAILSLOW_REDIS_PASSWORD": "chaos"},
            prefix=self._there if node else (),
        )
        return self._stack.enter_context(supervisor)

    def close(self):
        self._stack.close()

    def furthest_step(self):
        return max((step["step"] for step in self.nodes[0].steps()), default=0)

    def _signal_worker(self, number):
        with contextlib.suppress(psutil.Error, IndexError):
            node = self._random.choice(self.nodes)
            agent = node.descendant("failslow-run")
            workers = [p for p in agent.children() if p.name().startswith("failslow-rank")]
            self._random.choice(workers).send_signal(number)
            return True
        return False

    def kill_worker(self):
        return self._signal_worker(signal.SIGKILL)

    def freeze_worker(self):
        return self._signal_worker(signal.SIGSTOP)

    def _kill_service(self, word):
        with contextlib.suppress(psutil.Error):
            if process := self.nodes[0].descendant(word):
                process.kill()
                return True
        return False

    def kill_redis(self):
        return self._kill_service("redis-server")

    def kill_controller(self):
        return self._kill_service("control.controller")

    def kill_supervisor(self):
        node = self._random.randrange(2)
        old = self.nodes[node]
        if not (agent := old.descendant("failslow-run")):
            return False
        self._random.choice([old.process, agent]).kill()
        old.process.wait()
        wait_until(lambda: not old.leftovers(), "the killed supervisor to leave nothing")
        self.nodes[node] = self._start(node)
        wait_until(lambda: self.nodes[node].descendant("failslow-run"), "the new supervisor")
        return True

    def cut_line(self):
        run(*self._there, "ip", "link", "set", "line1", "down")
        time.sleep(self._random.uniform(0.5, 7))
        run(*self._there, "ip", "link", "set", "line1", "up")
        return True

    def repartition(self):
        cuts = [0, *sorted(self._random.sample(range(1, LAYERS), self._stages - 1)), LAYERS]
        keys = {f"pp_num_layers_{i}": b - a for i, (a, b) in enumerate(itertools.pairwise(cuts))}
        with contextlib.suppress(redis.RedisError):
            return self.nodes[0].redis.mset(
                keys | {"terminate_ctl": self._random.choice([123, 321])}
            )
        return False


FAULTS = {
    Job.kill_worker: 5,
    Job.freeze_worker: 2,
    Job.kill_redis: 3,
    Job.kill_controller: 1,
    Job.kill_supervisor: 2,
    Job.cut_line: 2,
    Job.repartition: 5,
}


def torment(job, steps, most, random_source, struck, moments):
    """Faults come in bursts, so that later ones land in the recovery from earlier ones."""
    deck = []
    while struck.total() < most:
        reached = job.furthest_step()
        job.nodes[0].wait_for(
            lambda reached=reached: job.furthest_step() > reached, "progress", 400
        )
        for _ in range(random_source.randint(1, 3)):
            time.sleep(random_source.uniform(0, 1.5))
            if job.furthest_step() > steps - LAST_STEPS or struck.total() >= most:
                return
            if not deck:
                # Each kind comes once before any comes again, so that a short run has them all.
                repeats = [fault for fault, count in FAULTS.items() for _ in range(count - 1)]
                deck = [
                    *random_source.sample(repeats, len(repeats)),
                    *random_source.sample(list(FAULTS), len(FAULTS)),
                ]
            fault, moment = deck.pop(), moment_of(job)
            if fault(job):
                struck[fault.__name__] += 1
                moments[moment] += 1
                print(f"{time.strftime('%X')} {fault.__name__} while {moment}", flush=True)


def moment_of(job):
    if any(job.nodes[0].folder.parent.glob("shared/.failslow/staging-*/iter_*")):
        return "saving"
    return "training" if job.nodes[0].status().get("state") == "running" else "restarting"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--steps", type=int, default=150, help="of each job")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keep the logs here")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        os.execvp("unshare", [*ISOLATE, sys.executable, *sys.orig_argv[1:], "--isolated"])

    os.environ["FAILSLOW_REDIS_PASSWORD"] = "chaos"
    random_source = random.Random(options.seed)
    struck, moments, worst = collections.Counter(), collections.Counter(), 0.0
    with tempfile.TemporaryDirectory() as scratch, second_host() as there:
        folder = options.folder or Path(scratch)
        reference = Reference(scratch)
        for jobs, (tp, pp) in enumerate(itertools.cycle(LAYOUTS), 1):
            arguments = (*TINY, "--layers", LAYERS, "--tp", tp, "--pp", pp, "--iter", options.steps)
            arguments += ("--global-batch-size", 4)
            with contextlib.closing(
                Job(folder / f"job{jobs}", arguments, pp, there, random_source)
            ) as job:
                torment(job, options.steps, options.faults, random_source, struck, moments)
                for node in job.nodes:
                    node.finish(seconds=900)
                losses = [(step["step"], step["loss"]) for step in job.nodes[0].steps()]
            assert dict(losses)[options.steps] is not None
            # Steps that were made twice must have been right both times.
            for order in (losses, losses[::-1]):
                known = {step: loss for step, loss in order if loss is not None}
                worst = max(
                    worst, reference.check((*arguments, "--nproc-per-node", 4), known, TOLERANCE)
                )
            if struck.total() >= options.faults:
                break
    print(f"{struck.total()} faults in {jobs} jobs: {dict(struck)}")
    print(f"They struck while: {dict(moments)}")
    print(f"Every job finished and left nothing behind. Largest loss difference: {worst:.1e}")


if __name__ == "__main__":
    main()
