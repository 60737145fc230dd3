"""What measured work offers to something that makes it take longer, as a drill does."""

from typing import Protocol


class Pacer(Protocol):
    stretching: bool
    """Whether work takes any longer than it really does."""

    def begin_work(self) -> None: ...

    def end_work(self, paces: float) -> None: ...
