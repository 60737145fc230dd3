"""Choose what the console shows of the workers' output. The log gets all of it."""

import re
from collections.abc import Callable

from failslow.config.job import Job

_RANK = re.compile(rb"\[rank (\d+)\] ")
# Megatron's list of its arguments, as `  name ....... value` between two rules.
_RULE = re.compile(rb"-{20} (end of )?arguments -{20}")
_ARGUMENT = re.compile(rb"\[[^\]]*\]   (\w+) (\.* .*)")


class ConsoleFilter:
    def __init__(self, job: Job, mask: Callable[[str], str] = str) -> None:
        """`mask` takes hidden values out of Megatron's list of its arguments."""
        self._mask = mask
        shown = job.settings.local_ranks_filter
        self._local_ranks = set(map(int, shown.split(","))) if shown else None
        self._nproc = job.nproc_per_node
        self._arguments: dict[bytes, bytes] = {}
        self._in_list = False
        self._left_out = 0

    def select(self, lines: bytes) -> bytes:
        """`lines` are one worker's, each with its tag."""
        if self._local_ranks and (rank := _RANK.match(lines)):
            if int(rank[1]) % self._nproc not in self._local_ranks:
                return b""
        if not self._in_list and b"- arguments -" not in lines:
            return lines
        return b"".join(self._unless_repeated(line + b"\n") for line in lines.split(b"\n")[:-1])

    def _unless_repeated(self, line: bytes) -> bytes:
        if rule := _RULE.search(line):
            self._in_list = not rule[1]
            left_out, self._left_out = self._left_out, 0
            if rule[1] and left_out:
                note = b"  (%d more are as before; the log has all)\n" % left_out
                return line[: rule.start()] + note + line
        elif self._in_list and (argument := _ARGUMENT.match(line)):
            name, value = argument.groups()
            if self._arguments.get(name) == value:
                self._left_out += 1
                return b""
            self._arguments[name] = value
            shown = self._mask(value.decode(errors="replace")).encode()
            return line[: argument.start(2)] + shown + line[argument.end(2) :]
        return line
