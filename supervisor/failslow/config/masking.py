"""Take the values that failslow hides out of text that a worker wrote, as argparse's errors."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from failslow.config.job import Job
from failslow.config.redaction import HIDDEN, hidden_arguments, sounds_secret, without_secrets

Model = TypeVar("Model", bound=BaseModel)

CUT = "…"
"""Ends a line of which the rest is left out."""
# The fields of a report that may quote a worker.
_FREE_TEXT = {
    *("summary", "lines", "message", "fields", "reason", "own_reason", "problem"),
    *("cannot_warm", "skipped"),
}
# A shorter value keeps no secret, and would take the numbers and words out of every message.
_SHORTEST = 3
# From this length a value is not met by chance, so it is masked even inside a word or a path.
_DISTINCT = 8
_PIECE = re.compile(r"""[^\s"'=:@,;&?{}\[\]\\]+""")
_LOGIN = re.compile(r"//[^/:@\s]*:([^/@\s]+)@")
_FOLDER_VARIABLES = {"PWD", "OLDPWD"}


class Masker:
    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        """`environ` is the workers'."""
        patterns: dict[str, str] = {}
        for name, value in _hidden_values(job, environ):
            for text, is_secret in _forms(value, sounds_secret(name)):
                if len(text) >= _SHORTEST and (is_secret or text not in patterns):
                    patterns[text] = _pattern(text, is_secret)
        longest_first = sorted(patterns, key=len, reverse=True)
        self._long = [text for text in longest_first if len(text) >= _DISTINCT]
        choices = [re.escape(HIDDEN), *(patterns[text] for text in longest_first)]
        self._found = re.compile("|".join(choices))

    def text(self, text: str) -> str:
        return CUT.join(map(self._without_cut_value, self._found.sub(HIDDEN, text).split(CUT)))

    def report(self, report: Model) -> Model:
        changes = {}
        for name, value in report:
            if (masked := self._within(value, name in _FREE_TEXT)) != value:
                changes[name] = masked
        return report.model_copy(update=changes) if changes else report

    def _within(self, value: Any, is_free_text: bool) -> Any:
        if isinstance(value, BaseModel):
            return self.report(value)
        if type(value) is tuple:
            return tuple(self._within(each, is_free_text) for each in value)
        if is_free_text and isinstance(value, dict):
            return {name: self._within(each, True) for name, each in value.items()}
        return self.text(value) if is_free_text and value and isinstance(value, str) else value

    def _without_cut_value(self, text: str) -> str:
        """Long lines and errors are cut short, perhaps in the middle of a value."""
        whole, starts = text.rstrip("\ufffd"), []
        for value in self._long:
            beginning = value[: _DISTINCT // 2]
            start = whole.find(beginning, max(0, len(whole) - len(value)))
            while start >= 0 and not value.startswith(whole[start:]):
                start = whole.find(beginning, start + 1)
            if start >= 0:
                starts.append(start)
        return whole[: min(starts)] + HIDDEN if starts else text


def _hidden_values(job: Job, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield from hidden_arguments(job.script)
    for name, shown in without_secrets(environ).items():
        is_given = name in job.settings.env
        # Of the inherited variables only those that sound secret, or no path would be left.
        is_key = sounds_secret(name) and len(environ[name]) >= _DISTINCT
        if shown == HIDDEN and (is_given or (is_key and name not in _FOLDER_VARIABLES)):
            yield name, environ[name]


def _forms(value: str, is_secret: bool) -> Iterable[tuple[str, bool]]:
    """As it may be quoted, and the parts that a program may take out of it."""
    # A byte that is not UTF-8 reaches us as the mark for one.
    printed = value.encode(errors="surrogateescape").decode(errors="replace")
    for text in (value, printed, repr(value)[1:-1], json.dumps(value)[1:-1], *value.splitlines()):
        yield text, is_secret
    if re.match(r"-\w", value):
        yield value[2:], is_secret
    yield from ((password, True) for password in _LOGIN.findall(value))
    for before, piece in itertools.pairwise(["", *_PIECE.findall(value)]):
        if sounds_secret(before) or before.lower() in ("bearer", "basic") or is_secret:
            yield piece, True
        elif len(piece) >= _DISTINCT:
            yield piece, False


def _pattern(text: str, is_secret: bool) -> str:
    if len(text) >= _DISTINCT:
        return re.escape(text)
    if is_secret:
        return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
    # `--mode train` leaves train.py readable, and `--to output` an Input/output error.
    return rf"(?<![\w/]){re.escape(text)}(?![\w/]|\.\w)"
