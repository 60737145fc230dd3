"""Reach a job's Redis."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from failslow.errors import UserError

PASSWORD_VARIABLE = "FAILSLOW_REDIS_PASSWORD"


def password_file() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config, "failslow", "redis-password")


def find_password() -> str | None:
    if password := os.environ.get(PASSWORD_VARIABLE):
        return password
    with contextlib.suppress(OSError):
        return password_file().read_text().strip() or None
    return None


def ensure_password() -> str:
    """The user's password, made now if there is none."""
    path = password_file()
    try:
        if not find_password():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Linked into place whole, so that two jobs that start together end up with one.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(secrets.token_urlsafe(32) + "\n")
                draft.flush()
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Set {PASSWORD_VARIABLE} on every node."
        ) from error
    if password := find_password():
        return password
    raise UserError(f"{path} is empty or unreadable. Delete it, or set {PASSWORD_VARIABLE}.")


def connect(host: str, port: int, password: str | None, timeout: float = 5) -> redis.Redis:
    """A client that never retries by itself. Redis takes any password when it requires none."""
    return redis.Redis(
        host,
        port,
        username="default" if password else None,
        password=password,
        protocol=2,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),
    )
