"""A paced job that is healthy, slowed, named, rebalanced and recovered. Its times are emulated."""

import shutil
from pathlib import Path

from benchmarks.common import median_ms, next_steps
from tests.harness import Supervisor

FOLDER = Path("trainlog", "demo").absolute()
JOB = (
    *(
        "--preset",
        "paced",
        "--tp",
        1,
        "--pp",
        2,
        "--nproc-per-node",
        4,
        "--layers",
        8,
        "--hsize",
        32,
    ),
    *("--global-batch-size", 12, "--iter", 1000, "--mitigate", "auto", "--allow-inject"),
)
SLOW_RANK, FACTOR = 3, 3


def tell(job, heading, steps):
    took = median_ms(next_steps(job, steps))
    print(f"\n== {heading}: {took:.0f} ms a step\n{job.must('status')}", flush=True)


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    print(__doc__, flush=True)
    with Supervisor(FOLDER, *JOB) as job:
        healthy = job.wait_running()
        tell(job, "Healthy", 35)
        print(f"== Slowed: failslow inject --rank {SLOW_RANK} --factor {FACTOR}", flush=True)
        job.must("inject", "--rank", SLOW_RANK, "--factor", FACTOR, "--seconds", 0)
        print(f"\n== Named: {job.wait_for_event('slowdown_detected')['message']}", flush=True)
        job.wait_for_event("plan_applied")
        next_steps(job, 35)
        for plan in job.events("plan_applied"):
            print(f"\n== Acted: {plan['reason']}", flush=True)
        tell(job, "Rebalanced", 10)
        job.must("inject", "--clear")

        def recovered():
            status = job.status()
            plan = ("layers", "micro_batches", "episodes")
            return status and all(status[name] == healthy[name] for name in plan)

        job.wait_for(recovered, "the healthy plan")
        tell(job, "Recovered", 30)
        job.stop()
        print(f"The report: {job.run_folder / 'report.html'}")


if __name__ == "__main__":
    main()
