"""What every reader of step times gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from failslow.measure.step import Episode, Step
from failslow.topology.layout import Topology


class Reading(NamedTuple):
    step: Step
    loss: float | None = None


class StepSource(ABC):
    """A run's steps. Each pass reads the input again, so a piped log allows only one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.topology: Topology | None = None
        self.run_names: dict[int, str] = {}
        """By generation, where the input holds several runs that have names."""
        self.lines_read = self.lines_skipped = 0
        self._notes: dict[str, tuple[int, int | None]] = {}

    @abstractmethod
    def readings(self) -> Iterator[Reading]:
        """Each step with its loss. Raises UserError where the input cannot be read."""

    def recorded_episodes(self) -> list[Episode]:
        """What the running job concluded, if the source holds that."""
        return []

    @property
    def warning(self) -> str | None:
        """Why the result should not be trusted. It is also the first of the notes."""
        if not 0 < self.lines_read < self.lines_skipped:
            return None
        total = self.lines_skipped + self.lines_read
        return (
            f"Most step lines were skipped ({self.lines_skipped:,} of {total:,}), so slowdowns "
            "may be missed."
        )

    @property
    def notes(self) -> list[str]:
        """What was skipped or cut off. Complete after a pass."""
        notes = [self.warning] if self.warning else []
        for text, (count, line) in self._notes.items():
            where = f" ({count} lines, from line {line})" if count > 1 else f" (line {line})"
            notes.append(f"{text}{'' if line is None else where}.")
        return notes

    def note(self, text: str, line: int | None = None) -> None:
        count, first = self._notes.get(text, (0, line))
        self._notes[text] = (count + 1, first)

    def skip(self, text: str, line: int | None = None) -> None:
        """Note a step that is lost, as one that was only printed twice is not."""
        self.lines_skipped += 1
        self.note(text, line)

    def forget_notes(self) -> None:
        self._notes.clear()
        self.lines_read = self.lines_skipped = 0
