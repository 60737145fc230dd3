"""Talk to a running job from outside."""

import contextlib
import json
import math
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
import redis

from failslow.bus import keys
from failslow.bus.access import connect
from failslow.bus.password import PASSWORD_VARIABLE
from failslow.config.cluster import is_loopback
from failslow.config.settings import DEFAULT_REDIS_PORT
from failslow.errors import Refusal, UserError
from failslow.measure.step import RANK_ROW
from failslow.protocol.requests import Request, Result

_POLL_SECONDS = 0.02
_ASK_AGAIN_SECONDS = 3
_OUTAGE_SECONDS = 15


class NoJob(Refusal):
    """Nothing answers where the job was looked for."""


def _parse_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon:
        host, port = address, str(DEFAULT_REDIS_PORT)
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(f"--redis must be HOST:PORT, such as node0:6379, not {address!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _find_run(logdir: Path) -> Path:
    candidates = [logdir, logdir / "latest", *sorted(logdir.glob("log_*_rank*"), reverse=True)]
    for folder in candidates:
        if (folder / "run.json").is_file():
            return folder.resolve()
    raise UserError(f"{logdir} holds no run. Give the job's --logdir, or --redis HOST:PORT.")


class JobClient:
    def __init__(self, logdir: Path, address: str | None) -> None:
        self._run_name = None
        self._elsewhere = ""
        if address:
            host, port = _parse_address(address)
        else:
            folder = _find_run(logdir)
            try:
                run = json.loads((folder / "run.json").read_text())
                host, port = run["redis"]["host"], run["redis"]["port"]
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"Cannot read {folder}/run.json. Give --redis HOST:PORT."
                ) from error
            if run.get("node_rank") == 0 and run.get("host") == socket.gethostname():
                host = host if host.startswith(("127.", "::1")) else "127.0.0.1"
            elif is_loopback(host) and run.get("host") not in (None, socket.gethostname()):
                self._elsewhere = (
                    f"That job listens only on the loopback of {run['host']}. "
                    "If it still runs, give this command there"
                )
            self._run_name = folder.name.rpartition("_rank")[0]
        self._where = f"{host}:{port}"
        self._redis = connect(host, port, None)

    def status(self) -> dict[str, Any]:
        try:
            names = (keys.STATUS, keys.WORKERS, keys.RANKS, keys.ALIVE)
            status, workers, rows, alive = self._redis.mget(*names)
        except redis.AuthenticationError as error:
            raise UserError(
                self._elsewhere
                or f"Redis at {self._where} needs a password, or another one. Give this command "
                f"as the job's user, or set {PASSWORD_VARIABLE} as on its node 0."
            ) from error
        except (redis.RedisError, OSError) as error:
            raise NoJob(
                self._elsewhere
                or f"No job answers at {self._where}: it has ended, or not yet begun"
            ) from error
        if not status:
            raise NoJob(self._elsewhere or f"The Redis at {self._where} has no failslow job")
        # Strict readers refuse NaN and Infinity.
        result = json.loads(status, parse_constant=lambda _: None)
        result["workers"] = json.loads(workers or "[]")
        result["stale"] = alive is None and result["state"] != "finished"
        if result["stale"]:
            result |= {"state": "stale", "last_state": result["state"]}
        # A later job may have taken the port of the one in this log folder.
        if self._run_name not in (None, Path(result["log_folder"]).name.rpartition("_rank")[0]):
            raise NoJob(
                self._elsewhere or f"That run has ended, and another job now uses {self._where}"
            )
        measured = {int(row["rank"]): row for row in np.frombuffer(rows or b"", RANK_ROW)}
        for worker in result["workers"]:
            if (row := measured.get(worker["rank"])) is not None:
                values = zip(RANK_ROW.names or (), row.item(), strict=True)
                worker |= {name: round(v, 2) if math.isfinite(v) else None for name, v in values}
        return result

    def ask(self, request: Request) -> str:
        """Wait for the outcome. Raises Refusal with the job's reason."""
        self.status()
        name, asked_at, answered_at = keys.result(request.id), -math.inf, time.monotonic()
        while time.monotonic() - answered_at < _OUTAGE_SECONDS:
            with contextlib.suppress(redis.RedisError, OSError):
                text, answered_at = self._redis.get(name), time.monotonic()
                if not text and answered_at - asked_at > _ASK_AGAIN_SECONDS:
                    self._redis.rpush(keys.REQUESTS, request.model_dump_json())
                    asked_at = answered_at
                if text and (result := Result.model_validate_json(text)).state != "pending":
                    with contextlib.suppress(redis.RedisError, OSError):
                        self._redis.delete(name)
                    if result.state == "refused":
                        raise Refusal(result.message)
                    return result.message
            time.sleep(_POLL_SECONDS)
        raise NoJob("The job went away before it answered. See events.jsonl in its log folder")
