"""Reach a job's Redis."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from failslow.bus.password import find_password


class Login(redis.CredentialProvider):
    """Given no password, it looks for one at each connection, as node 0 may start later."""

    def __init__(self, host: str, port: int, password: str | None) -> None:
        self._host, self._port, self._password = host, port, password

    def get_credentials(self) -> tuple[str, str]:
        # Redis takes any password when it requires none.
        return "default", self._password or find_password(self._host, self._port) or "none"


def connect(host: str, port: int, password: str | None, timeout: float = 5) -> redis.Redis:
    """A client that never retries by itself."""
    return redis.Redis(
        host,
        port,
        credential_provider=Login(host, port, password),
        protocol=2,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),
    )
