"""1,000 healthy steps of the main job must blame no rank."""

from benchmarks.common import Targets, running

STEPS = 1000


def main():
    with running("--tp", 2, "--pp", 2, "--iter", STEPS) as job, Targets() as targets:
        job.finish(seconds=7200)
        events = job.events("slowdown_detected")
        blamed = [
            (event["step"], event["cause"], event["ranks"]) for event in events if event["ranks"]
        ]
        others = len({event["detected_step"] for event in events if not event["ranks"]})
        words = (
            f"{len(job.steps())} steps blamed {blamed or 'no rank'}; {others} episode(s) named none"
        )
        targets.check(not blamed, words)


if __name__ == "__main__":
    main()
