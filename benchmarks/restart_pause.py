"""The pause of a `123` restart, and the recovery from a killed worker, beside torchrun's.

Every variant runs the main job, `--tp 2 --pp 2`, and its times come from the trainer's own log.
"""

import contextlib
import datetime
import itertools
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import ENDLESS, Targets, running
from failslow.config.job import resolve
from failslow.protocol.orders import Launch, Resume
from failslow.protocol.worker_messages import ASSIGNMENT_VARIABLE, Assignment
from failslow.storage.checkpoints import CheckpointStore
from failslow.topology.split import Plan
from tests.harness import BIN, clean_environment, wait_until

REPEATS, SAVE_INTERVAL = 3, 4
SPLITS = ((3, 5), (4, 4))
LINE = re.compile(r"\[(\d{4}-[^\]]+)\] iteration +(\d+)/.*?\(ms\): ([\d.]+)")


def steps_in(log):
    """Each step's end, and its length in seconds."""
    found = LINE.findall(log)
    return [
        (datetime.datetime.fromisoformat(end).timestamp(), float(ms) / 1000) for end, _, ms in found
    ]


def first_step_begun_after(read_log, moment):
    def found():
        steps = steps_in(read_log())
        return next(
            ((i, steps) for i, (end, took) in enumerate(steps) if end - took > moment), None
        )

    return wait_until(found, "a new step")


def pause_before(index, steps):
    """Less the quickest step: others are slowed by standby processes at their imports."""
    return steps[index][0] - steps[index - 1][0] - min(took for _, took in steps)


def wait_steps(read_log, count):
    wanted = len(steps_in(read_log())) + count
    wait_until(lambda: len(steps_in(read_log())) >= wanted, "steps")


def time_recovery(read_log, pid):
    killed = time.time()
    os.kill(pid, signal.SIGKILL)
    # The last stage may still log the step that was all but finished.
    index, steps = first_step_begun_after(read_log, killed + 0.2)
    return steps[index][0] - killed


def under_failslow(start_method):
    pauses, recoveries = [], []
    arguments = (*ENDLESS, "--save-interval", SAVE_INTERVAL, "--start-method", start_method)
    with running(*arguments, "--mitigate", "off", "--max-restarts", 9) as job:
        for layers in itertools.islice(itertools.cycle(SPLITS), REPEATS):
            job.advance(SAVE_INTERVAL)
            job.must("repartition", ",".join(map(str, layers)))
            job.advance(1)
            first = next(i for i, s in enumerate(job.steps()) if s["generation"] == len(pauses) + 2)
            pauses.append(pause_before(first, steps_in(job.output())))
        for _ in range(REPEATS):
            job.advance(SAVE_INTERVAL)
            job.wait_for(lambda: standbys_idle(job), "the standby processes")
            recoveries.append(time_recovery(job.output, job.worker_pid(1)))
    return pauses, recoveries


def standbys_idle(job):
    """They have finished their imports, as they have for all but seconds of a real job."""
    waiting = [
        p for p in job.descendant("failslow-run").children() if "standby" in " ".join(p.cmdline())
    ]
    waiting = [process for process in waiting if not process.name().startswith("failslow-rank")]
    before = [process.cpu_times() for process in waiting]
    time.sleep(0.5)
    return waiting and before == [process.cpu_times() for process in waiting]


@contextlib.contextmanager
def torchrun(folder, layers):
    flags = {
        name.removeprefix("--").replace("-", "_"): v
        for name, v in zip(ENDLESS[::2], ENDLESS[1::2], strict=True)
    }
    flags |= {"save_interval": SAVE_INTERVAL, "logdir": folder, "probe": 0}
    job = resolve(flags, {}, None, (), lambda _: 0)
    CheckpointStore(job.ckpt_dir).hand_fence_to(1)
    launch = Launch(
        generation=1,
        topology=job.topology,
        plan=Plan(layers, (8,)),
        resume=Resume(),
        rendezvous_addr="",
        rendezvous_port=0,
        shared_checkpoints=True,
    )
    assignment = Assignment(job=job, launch=launch, log_folder=folder, memory_folder=folder)
    (folder / "assignment.json").write_text(assignment.model_dump_json())
    env = clean_environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    env[ASSIGNMENT_VARIABLE] = str(folder / "assignment.json")
    # With a shared store, restarted ranks would read the keys of the attempt before.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    command += ["--max-restarts=9", "-m", "megatron_patches.adapters.bundled"]
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield psutil.Process(process.pid)
        finally:
            # torchrun passes this on; the ranks save and exit.
            process.terminate()


def under_torchrun():
    pauses, recoveries = [], []
    with tempfile.TemporaryDirectory() as scratch:
        read_log = Path(scratch, "log").read_text
        for run, layers in enumerate(itertools.islice(itertools.cycle(SPLITS[::-1]), REPEATS + 1)):
            launched = time.time()
            with torchrun(Path(scratch), layers) as process:
                first, _ = first_step_begun_after(read_log, launched)
                wait_steps(read_log, SAVE_INTERVAL if not run else 1)
                if run:
                    pauses.append(pause_before(first, steps_in(read_log())))
                    recoveries.append(time_recovery(read_log, process.children()[1].pid))
    return pauses, recoveries


def time_to_notice():
    """From setting terminate_ctl until `terminate` shows that the stop is under way."""
    delays = []
    with running(*ENDLESS, "--mitigate", "off") as job:
        for _ in range(REPEATS):
            job.advance(1)
            client = job.redis
            client.set("terminate_ctl", 123)
            asked = time.monotonic()
            while client.get("terminate") != "1":
                time.sleep(0.001)
            delays.append((time.monotonic() - asked) * 1000)
            job.wait_for(lambda: job.redis.get("terminate_ctl") == "None", "the restart")
    return max(delays)


def main():
    baseline = [statistics.median(times) for times in under_torchrun()]
    print(f"torchrun: save, exit and launch {baseline[0]:.2f} s; after a kill {baseline[1]:.2f} s")
    with Targets() as targets:
        delay = time_to_notice()
        targets.check(delay <= 100, f"a request is noticed within {delay:.0f} ms (at most 100)")
        for name, method in (("forked", "auto"), ("standby", "standby")):
            kinds = (("123 pause", 6), ("first step after a kill", 4))
            for (what, share), times, theirs in zip(
                kinds, under_failslow(method), baseline, strict=True
            ):
                ours = statistics.median(times)
                words = f"{name} workers, {what}: {ours:.2f} s, 1/{theirs / ours:.1f} of torchrun's"
                targets.check(ours <= theirs / share, f"{words} (at most 1/{share})")


if __name__ == "__main__":
    main()
