"""Everything that the controller reads from and writes to Redis, bar the operator's keys."""

import contextlib
import threading
import time
from collections.abc import Mapping

import redis
from pydantic import ValidationError

from failslow.bus import keys, operator_keys
from failslow.protocol.orders import Order
from failslow.protocol.reports import REPORTS, Report
from failslow.protocol.requests import Request, Result

_WAIT_SECONDS = 0.25
_BATCH = 4000
_ALIVE_SECONDS = 10
_RESULT_SECONDS = 3600
_REMEMBERED_RESULTS = 256
_NUDGE = b"{}"


class Bus:
    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._written: dict[str, str | bytes] = {}
        self._order_serial = -1
        self._checked_at = 0.0
        self._results: dict[str, Result] = {}
        self._unwritten: set[str] = set()
        threading.Thread(target=self._relay_key_changes, name="keys", daemon=True).start()

    def forget(self) -> None:
        """Redis may have been started again, empty."""
        self._written, self._order_serial = {}, -1
        self._unwritten = set(self._results)

    def receive(self) -> tuple[list[Report], list[Request]]:
        """Waits a short while for anything to arrive."""
        first = self._client.blpop([keys.REQUESTS, keys.INBOX], _WAIT_SECONDS)
        if not first:
            return [], []
        if first[0] == keys.REQUESTS.encode():
            return [], self._new_request(first[1])
        pipe = self._client.pipeline().lrange(keys.INBOX, 0, _BATCH - 1)
        reports = []
        for message in (first[1], *pipe.ltrim(keys.INBOX, _BATCH, -1).execute()[0]):
            with contextlib.suppress(ValidationError):
                reports.append(REPORTS.validate_json(message))
        return reports, []

    def answer(self, request_id: str, result: Result) -> None:
        self._results[request_id] = result
        self._unwritten.add(request_id)
        if len(self._results) > _REMEMBERED_RESULTS:
            del self._results[next(iter(self._results))]

    def unread_results(self) -> bool:
        """The `failslow` command deletes a result once it has read it."""
        names = [keys.result(name) for name in self._results]
        return bool(names and self._client.exists(*names))

    def publish(self, order: Order, values: Mapping[str, str | bytes]) -> None:
        """Write what has changed, or has been deleted."""
        now, pipe = time.monotonic(), self._client.pipeline()
        if check := now - self._checked_at > operator_keys.CHECK_SECONDS:
            self._checked_at = now
            if self._client.exists(keys.ORDER, *self._written) <= len(self._written):
                self._written, self._order_serial = {}, -1
        changed = {key: value for key, value in values.items() if self._written.get(key) != value}
        if changed:
            pipe.mset(changed)
        for name in self._unwritten & self._results.keys():
            pipe.set(keys.result(name), self._results[name].model_dump_json(), ex=_RESULT_SECONDS)
        is_new = order.serial != self._order_serial
        if is_new or check:
            pipe.set(keys.ALIVE, order.serial, ex=_ALIVE_SECONDS)
        if is_new:
            pipe.set(keys.ORDER, order.model_dump_json()).publish(keys.ORDER, order.serial)
        pipe.execute()
        self._written |= changed
        self._order_serial, self._unwritten = order.serial, set()

    def _new_request(self, message: bytes) -> list[Request]:
        try:
            request = Request.model_validate_json(message)
        except ValidationError:
            return []
        # A command asks again when Redis has lost its request, or only its result.
        if request.id in self._results:
            self._unwritten.add(request.id)
            return []
        self.answer(request.id, Result(state="pending"))
        return [request.model_copy(update={"source": "command"})]

    def _relay_key_changes(self) -> None:
        """Wake `receive` at once when an operator sets a key."""
        while True:
            with contextlib.suppress(redis.RedisError, OSError), self._client.pubsub() as changes:
                changes.subscribe(*(f"__keyspace@0__:{key}" for key in operator_keys.WATCHED))
                while True:
                    if changes.get_message(ignore_subscribe_messages=True, timeout=3600):
                        self._client.rpush(keys.INBOX, _NUDGE)
            time.sleep(0.1)
