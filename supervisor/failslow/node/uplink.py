"""The agent's connection to the controller. Its threads do all the waiting on Redis."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable

import redis
from pydantic import ValidationError

from failslow.bus import keys
from failslow.bus.access import connect
from failslow.config.masking import Masker
from failslow.node.network import route_to
from failslow.protocol.orders import Order, RunIdentity
from failslow.protocol.reports import (
    HEARTBEAT_SECONDS,
    Memberships,
    NodeStatus,
    Report,
    StepSummary,
)

_BACKLOG = 1000
_RESENT = 32
_RETRY_SECONDS = 0.1


def _read_order(client: redis.Redis) -> Order:
    return Order.model_validate_json(client.get(keys.ORDER) or b"")


class Uplink:
    def __init__(
        self, host: str, port: int, password: str | None, wake: Callable[[], None], masker: Masker
    ) -> None:
        self._masker = masker
        self._host, self._port, self._password, self._wake = host, port, password, wake
        self.order: Order | None = None
        self.run: RunIdentity | None = None
        """That which this node has become a part of."""
        self.route = ("", "")
        """This node's address and node 0's, as they are on the way between the two."""
        self.problem = "no answer yet"
        self._heard_at = time.monotonic()
        self._status: bytes | None = None
        self._outbox: collections.deque[Report] = collections.deque(maxlen=_BACKLOG)
        # A Redis that dies takes its queue with it. The controller ignores repeats of these.
        self._recent: collections.deque[Report] = collections.deque(maxlen=_RESENT)
        self._changed = threading.Condition()
        self._idle = True
        for work in (self._listen, self._deliver):
            threading.Thread(target=work, name="uplink", daemon=True).start()

    def silence(self) -> float:
        """Seconds since the controller was last known to be alive."""
        return time.monotonic() - self._heard_at

    def is_foreign(self, order: Order) -> bool:
        """Another job may take the port of one whose node 0 has gone."""
        return bool(self.run and order.run.id != self.run.id)

    def send(self, report: Report) -> None:
        report = self._masker.report(report)
        with self._changed:
            if isinstance(report, NodeStatus):
                self._status = report.model_dump_json().encode()
            else:
                self._outbox.append(report)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._idle and not self._status, seconds)

    def _connect(self) -> redis.Redis:
        return connect(self._host, self._port, self._password)

    def _listen(self) -> None:
        while True:
            try:
                with self._connect() as client, client.pubsub() as news:
                    news.subscribe(keys.ORDER)
                    self.route = route_to(self._host)
                    while True:
                        self._refresh(client)
                        news.get_message(timeout=HEARTBEAT_SECONDS)
            except redis.AuthenticationError:
                self.problem = "it wants another password; set FAILSLOW_REDIS_PASSWORD as on node 0"
            except (redis.RedisError, OSError, ValidationError) as error:
                self.problem = str(error).strip()
            time.sleep(_RETRY_SECONDS if self.silence() < 30 else HEARTBEAT_SECONDS)

    def _refresh(self, client: redis.Redis) -> None:
        serial = client.get(keys.ALIVE)
        if serial is None:
            self.problem = "no failslow controller is using that Redis"
            return
        self._heard_at = time.monotonic()
        if self.order is None or serial != str(self.order.serial).encode():
            self.order = _read_order(client)
            self._wake()
            with self._changed:
                self._changed.notify_all()

    def _deliver(self) -> None:
        while True:
            errors = (redis.RedisError, OSError, ValidationError)
            with contextlib.suppress(*errors), self._connect() as client:
                with self._changed:
                    self._changed.wait_for(lambda: self.order)
                # Nothing is ever written to a Redis that is not a failslow job's.
                if client.exists(keys.ALIVE):
                    self._deliver_to(client)
            time.sleep(_RETRY_SECONDS)

    def _deliver_to(self, client: redis.Redis) -> None:
        reports = list(self._recent)
        foreign = True
        while True:
            # Another job gets only the status, until it takes this node's run over or refuses it.
            foreign = foreign and self.is_foreign(_read_order(client))
            with self._changed:
                self._idle = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._outbox or self._status)
                new, status, self._idle = list(self._outbox), self._status, False
                self._outbox.clear()
            batch = [each.model_dump_json().encode() for each in reports + new if not foreign]
            try:
                if batch or status:
                    client.rpush(keys.INBOX, *batch, *filter(None, [status]))
            except (redis.RedisError, OSError):
                with self._changed:
                    self._outbox = collections.deque([*new, *self._outbox], maxlen=_BACKLOG)
                raise
            reports = []
            self._recent.extend(r for r in new if isinstance(r, StepSummary | Memberships))
            with self._changed:
                if self._status is status:
                    self._status = None
