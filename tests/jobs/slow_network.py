"""Two nodes with no timed transfers, and a real limit on the line between them.

Run it in a network namespace of its own, with a folder for the job.
"""

import os
import sys
from pathlib import Path

from tests.chaos_job import ADDRESSES, run, second_host
from tests.harness import TINY, Supervisor, free_port

JOB = (*TINY, "--tp", 1, "--pp", 1, "--nproc-per-node", 1, "--pace-ms", 10, "--probe", 0)
PASSWORD = {"FAILSLOW_REDIS_PASSWORD": "slow"}
LIMIT = ("root", "tbf", "rate", "5mbit", "burst", "16k", "latency", "2s")


def links(job, event):
    return [entry for entry in job.events(event) if entry["cause"] == "link"]


def main(folder):
    os.environ.update(PASSWORD)
    port = free_port()

    def start(node, prefix):
        where = ("--nnodes", 2, "--node-rank", node, "--master-addr", ADDRESSES[0])
        shared = ("--ckpt-dir", folder / "shared")
        options = {"port": port, "prefix": prefix, "env": PASSWORD}
        return Supervisor(folder / str(node), *JOB, *where, *shared, **options)

    with second_host() as there, start(0, ()) as job, start(1, there):
        job.wait_for_event("hardware_tested")
        step = job.advance(25)["step"]
        run("tc", "qdisc", "add", "dev", "line0", *LIMIT)
        named = job.wait_for(lambda: links(job, "slowdown_detected"), "the link's name")[0]
        assert named["ranks"] == [0, 1] and named["step"] > step
        assert job.events("hardware_tested")[-1]["links"] == [[0, 1]]
        print(f"Named {named['step'] - step} steps after the fault: {named['evidence']}")
        run("tc", "qdisc", "delete", "dev", "line0", "root")
        job.wait_for(lambda: links(job, "slowdown_ended"), "the link's recovery")
        job.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
