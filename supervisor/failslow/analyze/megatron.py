"""Reads the `iteration N/M | ... elapsed time per iteration` lines of Megatron and its forks."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator

from failslow.analyze.source import Reading, Source
from failslow.errors import UserError
from failslow.measure.step import Step

_STEP = re.compile(r"iteration:?\s*(\d{1,15})\s*/\s*\d")
_TIME = re.compile(
    r"elapsed\s+time\s+per\s+iteration\s*\((ms|s)\)\s*:\s*(\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)([\s|])?"
)
_BATCH = re.compile(r"global batch size:\s*(\d{1,12})[\s|]")
_SAMPLES = re.compile(r"consumed samples:\s*(\d{1,18})[\s|]")
_LOSS = re.compile(r"(?:lm[ _]|\|\s*)loss:\s*(\d+(?:\.\d+)?(?:e[-+]?\d+)?)[\s|]")
_NEW_RUN = "before the start of training step"
_OTHER_WORK = ("validation loss at", "validation results at", "saving checkpoint at")
# Ranks that print the same step may be this many lines apart.
_ECHO_LINES = 3


class MegatronLog(Source):
    def __init__(self, name: str, lines: Callable[[Source], Iterator[str]]) -> None:
        super().__init__(name)
        self._lines = lines

    def readings(self) -> Iterator[Reading]:
        self._notes.clear()
        run = _Run()
        for number, line in enumerate(self._lines(self), 1):
            line = line.lower()
            if "iteration" not in line:
                run.restarting |= _NEW_RUN in line
                continue
            start = 0
            # Ranks that write at once can leave several reports on a line.
            for time in _TIME.finditer(line) if "elapsed" in line else ():
                step = _STEP.search(line, start, time.start())
                start = time.end()
                time_ms = float(time[2].replace(",", ".")) * (1000 if time[1] == "s" else 1)
                if not step or not time[3] or not 0 < time_ms < math.inf:
                    self.note("Skipped a step whose line is cut off or garbled", number)
                elif run.is_echo(int(step[1]), time_ms):
                    self.note("Skipped a step that was printed again", number)
                else:
                    yield run.read(int(step[1]), time_ms, line, step.end())
            if not start:
                run.interrupted |= any(sign in line for sign in _OTHER_WORK)
                if "consumed samples" in line or "elapsed time per" in line:
                    self.note("Skipped a step whose line is cut off or garbled", number)
        if not run.recent:
            raise UserError(
                f"{self.name} holds no step times. Give a Megatron log with 'elapsed time per "
                "iteration' lines (the last rank prints them), a CSV file with the header "
                "'step,time_ms', a Parquet trace, or a failslow log folder."
            )
        if run.generation:
            self.note(f"The log holds {run.generation + 1} runs, each judged on its own")


class _Run:
    """What the lines so far say about the next step."""

    def __init__(self) -> None:
        self.generation = 0
        self.restarting = False
        self.interrupted = False
        self.recent: deque[tuple[int, float]] = deque(maxlen=_ECHO_LINES)
        self._was_interrupted = False
        self._samples: int | None = None

    def is_echo(self, step: int, time_ms: float) -> bool:
        if self.restarting or not self.recent or step > self.recent[-1][0]:
            return False
        return step == self.recent[-1][0] or any(
            step == seen and math.isclose(time_ms, ms, rel_tol=0.02) for seen, ms in self.recent
        )

    def read(self, step: int, time_ms: float, line: str, start: int) -> Reading:
        if self.recent and (self.restarting or step < self.recent[-1][0]):
            self.generation += 1
            self.recent.clear()
        # Where every line includes an evaluation or a save, that is the routine.
        routine = bool(self.recent) and (self._was_interrupted or not self.interrupted)
        self._was_interrupted, self.interrupted, self.restarting = self.interrupted, False, False
        batch_size = self._batch_size(step, line, start)
        self.recent.append((step, time_ms))
        loss = _LOSS.search(line, start)
        return Reading(
            Step(step, time_ms, self.generation, routine, batch_size),
            float(loss[1]) if loss else None,
        )

    def _batch_size(self, step: int, line: str, start: int) -> int | None:
        if stated := _BATCH.search(line, start):
            self._samples = None
            return int(stated[1])
        consumed = _SAMPLES.search(line, start)
        before, self._samples = self._samples, int(consumed[1]) if consumed else None
        if before is None or self._samples is None or not self.recent:
            return None
        return max(0, self._samples - before) // (step - self.recent[-1][0]) or None
