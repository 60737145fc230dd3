"""What a killed worker costs on two nodes, with the copies free and throttled to a tenth."""

import contextlib
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import PACED, Targets
from failslow.storage.snapshots import read_part
from tests.harness import Supervisor, cluster_arguments, free_port

INTERVAL, KILLS, STEPS_BETWEEN = 3, 6, 70
JOB = (*PACED, "--tp", 1, "--pp", 2, "--hsize", 128, "--mitigate", "off", "--pace-ms", 2)


def run(*flags: object) -> tuple[list[int], float, float]:
    """The steps that each kill cost, a node's mean risk, and the MB/s that would keep up."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        flags = (
            *JOB,
            *flags,
            "--snapshot-interval",
            INTERVAL,
            "--ckpt-dir",
            Path(scratch, "saved"),
        )
        port, risks = free_port(), []
        head, _ = (
            stack.enter_context(
                Supervisor(Path(scratch, str(n)), *flags, *cluster_arguments(2, n), port=port)
            )
            for n in range(2)
        )
        for generation in range(1, KILLS + 1):
            began = head.wait_running(generation)["step"]
            # Both runs are struck at the same places of the interval.
            due = began + STEPS_BETWEEN + generation % INTERVAL
            pid = head.worker_pid(generation % 2)
            while (status := head.status())["step"] < due:
                if status["step"] > began + STEPS_BETWEEN // 2:
                    risks.append(status["node_steps_at_risk"])
                time.sleep(0.02)
            size = max(p.size for p in map(read_part, head.memory.rglob("own-*.bin")) if p)
            os.kill(pid, signal.SIGKILL)
        head.wait_running(KILLS + 1)
        lost = [event["lost_steps"] for event in head.events("generation_started")[1:]]
    return lost, statistics.mean(risks), size / 1e3 / (INTERVAL * status["step_ms"])


def main() -> None:
    free, free_risk, needed = run()
    slow, slow_risk, _ = run("--snapshot-rate", needed / 10)
    print(f"Keeping up takes {needed:.1f} MB/s, with a snapshot every {INTERVAL} steps (emulated)")
    print(f"A lost node would cost {free_risk:.1f} steps, and {slow_risk:.1f} at a tenth of that")
    with Targets() as targets:
        targets.check(
            max(slow) <= max(free),
            f"kills cost {slow} steps with the copy throttled, and {free} without (no more)",
        )


if __name__ == "__main__":
    main()
