"""The operator's keys: take requests from them, and write back what is in force.

Every key that the controller has written or taken carries an expiry time far in the future, and a
plain SET removes it. So a key with none is new, even when it was set to the value that it had.
"""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import redis

from failslow.bus import keys
from failslow.bus.key_values import parse_distribution, parse_restart
from failslow.errors import Refusal
from failslow.protocol.actions import RESTARTS
from failslow.protocol.requests import Request
from failslow.topology.split import Plan

_SEEN_SECONDS = 10 * 365 * 86400
_NO_EXPIRY = -1
_EMPTY = ("", "0", "none", "false")
CHECK_SECONDS = 0.5
"""How often the controller looks for keys of its own that have been deleted."""
WATCHED = (keys.TERMINATE_CTL, keys.DP_VERSION, keys.FINISHED)


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="replace")


def _is_set(value: str | None) -> bool:
    return value is not None and value.strip().lower() not in _EMPTY


class _Seen(NamedTuple):
    values: dict[str, str | None]
    new: list[str]
    written: bool


class OperatorKeys:
    def __init__(self, client: redis.Redis, refuse: Callable[[Request, str], None]) -> None:
        self._client, self._refuse = client, refuse
        self._version: str | None = None
        self._shown: Plan | None = None
        # The distribution in force, and those that the operator has asked for since.
        self._counts: list[tuple[int, ...]] = []
        self._stop_taken = self._stop_refused = False
        self._checked_at = 0.0

    def forget(self) -> None:
        """Redis has been started again, empty."""
        self._shown = self._version = None

    def take(self, stages: int) -> list[Request]:
        if self._stop_refused:
            self._client.delete(keys.FINISHED)
            self._stop_taken = self._stop_refused = False
        values = self._client.mget(*WATCHED, keys.BATCH_DISTRIBUTION)
        control, version, finished, distribution = map(_text, values)
        taken: list[Request | None] = []
        if control != keys.NO_REQUEST and self._client.ttl(keys.TERMINATE_CTL) == _NO_EXPIRY:
            taken.append(self._take_restart(stages))
        if version != self._version and version is not None:
            first_sight = self._version is None and self._client.ttl(keys.DP_VERSION) != _NO_EXPIRY
            self._version = version
            if not first_sight:
                taken.append(self._take_rebalance(distribution))
        if _is_set(finished) and not self._stop_taken:
            self._stop_taken = True
            taken.append(Request(action="stop", source="keys"))
        return [request for request in taken if request]

    def request_over(self, request: Request) -> None:
        """A stop that is over while the job goes on was refused."""
        self._shown = None
        self._stop_refused |= request.action == "stop"

    def write_back(self, plan: Plan, waiting: Sequence[Request]) -> None:
        """`waiting` are the requests from keys that have no outcome yet."""
        if plan == self._shown and not self._refill(plan, waiting):
            return
        actions = {request.action for request in waiting}
        if actions.isdisjoint(RESTARTS):
            self._write_split(plan.layers)
        if "rebalance" not in actions and plan.micro_batches:
            self._write_distribution(plan.micro_batches)
        self._shown = plan

    def restore(self, waiting: Sequence[Request], plan: Plan) -> None:
        """Show again the request that was under way when Redis was lost."""
        for request in waiting:
            if request.action in RESTARTS:
                self._write_split(request.change.layers or plan.layers, _code(request))

    def _refill(self, plan: Plan, waiting: Sequence[Request]) -> bool:
        """Put back deleted keys, and say whether there were any. No other key is touched."""
        now = time.monotonic()
        if now - self._checked_at < CHECK_SECONDS:
            return False
        self._checked_at, control = now, keys.NO_REQUEST
        for request in waiting:
            plan = request.applied_to(plan)
            control = _code(request) if request.action in RESTARTS else control
        values: dict[str, int | str] = {keys.TERMINATE_CTL: control, **_split_keys(plan.layers)}
        if plan.micro_batches:
            values[keys.BATCH_DISTRIBUTION] = json.dumps(plan.micro_batches)
            values[keys.DP_VERSION] = self._version or "0"
        if self._client.exists(*values) == len(values):
            return False
        pipe = self._client.pipeline()
        for name, value in values.items():
            pipe.set(name, value, ex=_SEEN_SECONDS, nx=True)
        pipe.execute()
        return True

    def _read(self, key: str) -> str | None:
        """Unlike GET, MGET takes a key of another type for a missing one."""
        return _text(self._client.mget(key)[0])

    def _layer_keys(self) -> list[str]:
        prefixes = (keys.LAYERS_PREFIX, keys.OFFSET_PREFIX)
        found = (self._client.keys(f"{prefix}*") for prefix in prefixes)
        return [key.decode(errors="replace") for key in itertools.chain(*found)]

    def _atomically(self, names: list[str], change: Callable[[Any, list[str]], None]) -> _Seen:
        """Read keys and, if none has changed meanwhile, do what `change` queues for them."""
        while True:
            with self._client.pipeline() as pipe:
                try:
                    pipe.watch(*names)
                    values = dict(zip(names, map(_text, pipe.mget(names)), strict=True))
                    expiries = self._client.pipeline(transaction=False)
                    for name in names:
                        expiries.ttl(name)
                    pairs = zip(names, expiries.execute(), strict=True)
                    new = [name for name, expiry in pairs if expiry == _NO_EXPIRY]
                    pipe.multi()
                    change(pipe, new)
                    return _Seen(values, new, written=bool(pipe.execute()))
                except redis.WatchError:
                    continue

    def _take_restart(self, stages: int) -> Request | None:
        def mark_seen(pipe: Any, new: list[str]) -> None:
            for name in new:
                pipe.expire(name, _SEEN_SECONDS)

        names = {*self._layer_keys(), *_split_keys([0] * stages)}
        seen = self._atomically([keys.TERMINATE_CTL, *sorted(names)], mark_seen)
        control = seen.values.pop(keys.TERMINATE_CTL) or ""
        changed = [name for name in seen.new if name != keys.TERMINATE_CTL]
        try:
            return parse_restart(control, seen.values, changed, stages)
        except Refusal as refusal:
            self._refuse(Request(action="restart", source="keys"), str(refusal))
            return None

    def _take_rebalance(self, distribution: str | None) -> Request | None:
        self._client.expire(keys.BATCH_DISTRIBUTION, _SEEN_SECONDS)
        request = Request(action="rebalance", source="keys")
        try:
            change = Plan(micro_batches=parse_distribution(distribution))
        except Refusal as refusal:
            self._refuse(request, str(refusal))
            return None
        self._counts.append(change.micro_batches)
        return request.model_copy(update={"change": change})

    def _write_split(self, layers: tuple[int, ...], control: str = keys.NO_REQUEST) -> None:
        split = _split_keys(layers)

        def write(pipe: Any, new: list[str]) -> None:
            if keys.TERMINATE_CTL in new and self._read(keys.TERMINATE_CTL) != keys.NO_REQUEST:
                return
            pipe.set(keys.TERMINATE_CTL, control, ex=_SEEN_SECONDS)
            half_typed = any(name != keys.TERMINATE_CTL for name in new)
            for name, value in split.items():
                pipe.set(name, value, ex=_SEEN_SECONDS, nx=half_typed)

        self._atomically([keys.TERMINATE_CTL, *split], write)

    def _write_distribution(self, counts: tuple[int, ...]) -> None:
        # The version moves for a change that did not come through these keys.
        version = self._version or "0"
        if self._counts and counts not in self._counts:
            version = str(int(version) + 1) if version.isdecimal() else "1"

        def write(pipe: Any, new: list[str]) -> None:
            current = self._read(keys.DP_VERSION)
            if keys.BATCH_DISTRIBUTION not in new and current in (None, self._version):
                pipe.set(keys.BATCH_DISTRIBUTION, json.dumps(counts), ex=_SEEN_SECONDS)
                pipe.set(keys.DP_VERSION, version, ex=_SEEN_SECONDS)

        if self._atomically([keys.BATCH_DISTRIBUTION, keys.DP_VERSION], write).written:
            self._version = version
        self._counts = [counts]


def _code(restart: Request) -> str:
    return keys.RESTART_ON_DISK if restart.disk else keys.RESTART_IN_MEMORY


def _split_keys(layers: Sequence[int]) -> dict[str, int]:
    offsets = itertools.accumulate(layers, initial=0)
    split: dict[str, int] = {}
    for stage, (count, offset) in enumerate(zip(layers, offsets, strict=False)):
        split |= {f"{keys.LAYERS_PREFIX}{stage}": count, f"{keys.OFFSET_PREFIX}{stage}": offset}
    return split
