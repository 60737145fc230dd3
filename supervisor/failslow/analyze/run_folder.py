"""Reads the log folder that `failslow-run` writes, while the job runs or afterwards."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from failslow.analyze.source import Reading, StepSource
from failslow.analyze.text import numbered_lines
from failslow.errors import UserError
from failslow.measure.step import Cause, Episode, Step
from failslow.runlog.rank_history import read_rank_history
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

FORMAT = 1
STEPS_FILE = "steps.jsonl"
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


def find_run(path: Path) -> Path:
    """Node 0's folder, given that folder, another node's, or the folder that holds the runs."""
    real = path.resolve()
    node_zero = real.parent / f"{real.name.rpartition('_rank')[0]}_rank0"
    runs = sorted(path.glob("log_*_rank0"), reverse=True)
    for folder in [path, node_zero, path / "latest", *runs]:
        started = (folder / "run.json").is_file() and (
            folder.resolve() == node_zero or folder != path or not node_zero.is_dir()
        )
        if (folder / STEPS_FILE).is_file() or started:
            return folder
    raise UserError(
        f"{path} is not a failslow log folder: it has no {STEPS_FILE} and no run below it. "
        "Give the folder that --logdir named on node 0, one with TensorBoard's event files, or a "
        "log file."
    )


def _whole_numbers(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values or ())


class RunFolder(StepSource):
    def __init__(self, folder: Path, steps_file: str = STEPS_FILE) -> None:
        super().__init__(str(folder))
        self.folder = folder
        self._steps_file = steps_file
        self._last_step = 0
        self.topology = self._read_layout()

    def _read_layout(self) -> Topology | None:
        try:
            run = json.loads((self.folder / "run.json").read_bytes())
            if run["format"] > FORMAT:
                raise UserError(
                    f"{self.folder} has format {run['format']}. Upgrade failslow to read it."
                )
            sizes = [int(run["layout"][name]) for name in ("tp", "pp", "dp")]
        except (FileNotFoundError, *MALFORMED):
            return None
        return Topology(*sizes) if min(sizes) > 0 else None

    def _plan(self, fields: Any) -> Plan:
        layers, batches, placement = (
            _whole_numbers(fields.get(name)) for name in ("layers", "micro_batches", "placement")
        )
        fits = self.topology and len(placement) == self.topology.world_size and min(placement) >= 0
        return Plan(layers, batches, placement if fits else ())

    def readings(self) -> Iterator[Reading]:
        self.forget_notes()
        samples = read_rank_history(self.folder)
        sample = next(samples, None)
        plan = Plan()
        for number, line in numbered_lines(self.folder / self._steps_file, self.note):
            try:
                fields = json.loads(line)
                plan = self._plan(fields["plan"]) if fields.get("plan") else plan
                step = Step(
                    int(fields["step"]),
                    float(fields["time_ms"]),
                    int(fields.get("generation", 0)),
                    bool(fields.get("routine", True)),
                    int(fields.get("batch_size") or 0) or None,
                    plan,
                )
                loss = math.nan if fields.get("loss") is None else float(fields["loss"])
            except MALFORMED:
                self.skip(f"Skipped a cut-off or garbled line of {self._steps_file}", number)
                continue
            while sample and sample[:2] < (step.generation, step.step):
                sample = next(samples, None)
            if sample and sample[:2] == (step.generation, step.step):
                size = self.topology.world_size if self.topology else math.inf
                step = replace(step, ranks=sample.ranks[sample.ranks["rank"] < size])
            self._last_step = step.step
            self.lines_read += 1
            yield Reading(step, loss if math.isfinite(loss) else None)
        if not self._last_step:
            self.note("The run has not finished a step")

    def recorded_episodes(self) -> list[Episode]:
        """After a pass, those still open reach to the run's last step."""
        episodes: dict[int, Episode] = {}
        superseded = []
        for number, line in numbered_lines(self.folder / "events.jsonl", self.note):
            if "slowdown_" not in line:
                continue
            try:
                fields = json.loads(line)
                if fields["event"] in ("slowdown_detected", "slowdown_ended"):
                    episode = _episode(fields, episodes)
                    # Steps repeat after a crash, so two episodes may be detected at the same one.
                    if (earlier := episodes.get(episode.detected_step)) and earlier.ended:
                        superseded.append(earlier)
                    episodes[episode.detected_step] = episode
            except MALFORMED:
                self.note("Skipped a cut-off or garbled line of events.jsonl", number)
        return [
            e if e.ended else replace(e, last_step=max(e.last_step, self._last_step))
            for e in (*superseded, *episodes.values())
        ]


def _episode(fields: dict[str, Any], earlier: dict[int, Episode]) -> Episode:
    ended = fields["event"] == "slowdown_ended"
    step = int(fields["last_step"] if "last_step" in fields else fields["step"])
    still_open = [key for key, episode in earlier.items() if not episode.ended]
    detected = int(fields.get("detected_step", still_open[-1] if still_open else step))
    slowdown, lost_ms = float(fields["slowdown"]), float(fields.get("lost_ms", 0))
    if not math.isfinite(slowdown + lost_ms):
        raise ValueError(slowdown)
    return Episode(
        int(fields.get("first_step", detected)),
        step,
        detected,
        slowdown,
        fields["cause"] if fields["cause"] in get_args(Cause) else "unknown",
        _whole_numbers(fields["ranks"]),
        tuple(str(sentence) for sentence in fields.get("evidence", ())),
        lost_ms,
        ended,
    )
