"""Whose state a checkpoint or a snapshot really is. The controller never sees this."""

from typing import NamedTuple


class State(NamedTuple):
    step: int
    run: int
    model: int
    choices: int
    """How often the operator had gone back when its last step was made."""
    overflows_at: int = 0
    """Its weights are corrupt, though finite until this step."""


class Intent:
    """What the operator means the job to train."""

    def __init__(self):
        self.run = self.model = 0
        self.went_back_to = []

    def fresh(self):
        return State(0, self.run, self.model, len(self.went_back_to))

    def passes_over(self, state):
        later = self.went_back_to[state.choices :]
        return state.run == self.run and any(state.step > step for step in later)

    def objection(self, state):
        if state.run != self.run:
            return "another run"
        if state.model != self.model:
            return "another model"
        return "a branch that the operator has left" if self.passes_over(state) else ""

    def wants(self, state):
        """A start with the wrong model does not make the right one's state worthless."""
        return state.run == self.run and not (state.overflows_at or self.passes_over(state))
