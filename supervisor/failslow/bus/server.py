"""How node 0's redis-server is set up."""

import hashlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from failslow.bus.password import choose_password, tell_own_user
from failslow.config.cluster import is_loopback
from failslow.config.job import Job
from failslow.errors import UserError
from failslow.protocol.layout import choose_layout

log = structlog.get_logger()

_INSTALL = "Install it with `apt-get install redis-server` or from conda-forge."
# Clients can read and write keys, but not reconfigure, flush, script or stop the server.
_COMMANDS = "+@all -@admin -@dangerous -@scripting +keys +info"


def find_redis() -> tuple[str, tuple[int, ...]]:
    """The program and its version. It may also sit beside Python, in an inactive environment."""
    path = os.pathsep.join([os.environ.get("PATH", ""), os.path.join(sys.prefix, "bin")])
    program = shutil.which("redis-server", path=path)
    if not program:
        raise UserError(f"redis-server is not on PATH. {_INSTALL}")
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        said = ""
    found = re.search(r"v=(\d+)\.(\d+)", said)
    if not found or int(found[1]) < 6:
        raise UserError(f"{program} is not a working Redis of version 6 or later. {_INSTALL}")
    return program, (int(found[1]), int(found[2]))


@dataclass(frozen=True)
class RedisServer:
    program: str
    version: tuple[int, ...]
    addresses: tuple[str, ...]
    port: int
    password: str | None = field(repr=False)
    cli: str = "redis-cli"
    """The shell line that lets redis-cli in. It does not hold the password itself."""

    @property
    def local_address(self) -> str:
        return "127.0.0.1" if self.addresses[0] == "0.0.0.0" else self.addresses[0]

    def configuration(self) -> str:
        secret = f"#{hashlib.sha256(self.password.encode()).hexdigest()}" if self.password else ""
        channels = "&*" if self.version >= (6, 2) else ""
        return "\n".join(
            [
                f"bind {' '.join(self.addresses)}",
                f"port {self.port}",
                "protected-mode no",
                f"user default on {secret or 'nopass'} ~* {channels} {_COMMANDS}",
                # The controller and the agents can say again all that it holds.
                'save ""',
                "appendonly no",
                # Tells the controller at once when an operator sets a key.
                "notify-keyspace-events K$",
                "maxclients 20000",
                "loglevel warning",
                "",
            ]
        )


def plan_server(
    job: Job, claim: Callable[[int], bool], ipv6: bool, private_folder: Path
) -> RedisServer:
    program, version = find_redis()
    settings, port = job.settings, job.settings.redis_port
    alone = choose_layout(job).nnodes == 1
    if not claim(port):
        if not alone or "redis_port" in settings.model_fields_set:
            raise UserError(f"Port {port} is in use. Choose another with --redis-port.")
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        log.warning(f"Port {settings.redis_port} is in use, so Redis takes {port}")
    is_local = is_loopback(job.master_addr)
    host = "127.0.0.1" if job.master_addr == "localhost" else job.master_addr
    addresses = (host,) if is_local else ("0.0.0.0", "::") if ipv6 else ("0.0.0.0",)
    cli = shlex.join(["redis-cli", *(["-h", host] * (host != "127.0.0.1")), "-p", str(port)])
    if settings.no_redis_auth:
        who = "any user of this machine" if is_local else "anyone who can reach this node"
        log.warning(f"Redis has no password: {who} can steer the job")
        return RedisServer(program, version, addresses, port, None, cli)
    # Other hosts could not learn a password that only this job knows.
    password = choose_password(private_folder if is_local or alone else None)
    tell_own_user(port, password)
    cli = f"REDISCLI_AUTH={password.in_shell()} {cli}"
    return RedisServer(program, version, addresses, port, password.text, cli)
