"""Ports and interfaces."""

import contextlib
import socket
from collections.abc import Sequence

import psutil


def has_ipv6() -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::", 0))
        return True
    return False


def is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True


def claim(port: int) -> bool:
    """Keep a free port from other supervisors for as long as this process lives.

    Redis binds it only later, and lets go of it when it is killed.
    """
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0failslow-port-{port}")
    except OSError:
        mark.close()
        return False
    mark.detach()
    return is_free(port)


class PortReserve:
    """Holds a port for a generation's rendezvous, so that no other connection is given it.

    The holder never listens, so PyTorch's store, which sets SO_REUSEADDR too, can bind it as well.
    """

    def __init__(self, choices: Sequence[int] | None) -> None:
        self._choices = list(choices or [0])
        self._holder: socket.socket | None = None
        self._used = 0
        self._spent = False

    def port(self) -> int:
        """For the next generation. 0 while all the choices are busy."""
        if self._holder and self._spent:
            self._used = self._holder.getsockname()[1]
            self._holder.close()
            self._holder = None
        self._spent = False
        if not self._holder:
            # The port used last comes last, so that generations differ where they can.
            for port in sorted(self._choices, key=lambda port: (port <= self._used, port)):
                holder = socket.socket()
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    holder.bind(("", port))
                except OSError:
                    holder.close()
                    continue
                self._holder = holder
                break
        return self._holder.getsockname()[1] if self._holder else 0

    def spend(self) -> None:
        """A generation has it now. It stays held until the next one asks."""
        self._spent = True


def route_to(host: str) -> tuple[str, str]:
    """This node's address on the way to `host`, and that of `host`. Sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        for family, kind, _, _, address in sorted(found, key=lambda entry: entry[0]):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], str(address[0])
    return "", ""


def interface_towards(host: str) -> str | None:
    own, _ = route_to(host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == own for address in addresses):
            return name
    return "lo" if own.startswith("127.") else None
