"""Where the password of a job's Redis comes from.

It is the variable's, or else that of the user's file. The job also tells it to its own
user over a local socket, so the processes of one machine need no common home, or none at all.
"""

import contextlib
import os
import secrets
import shlex
import socket
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from failslow.config.cluster import is_loopback
from failslow.errors import UserError
from failslow.system.linux import is_own_user

PASSWORD_VARIABLE = "FAILSLOW_REDIS_PASSWORD"
_ANSWER_SECONDS = 1
_LONGEST_BYTES = 1 << 17


@dataclass(frozen=True)
class Password:
    text: str = field(repr=False)
    file: Path | None = None
    """None if it is the variable's."""

    def in_shell(self) -> str:
        """What a shell expands to it."""
        return f"$(cat {shlex.quote(str(self.file))})" if self.file else f"${PASSWORD_VARIABLE}"


def find_password(host: str, port: int) -> str | None:
    """That of the job at this address, as far as this user can know it."""
    if password := os.environ.get(PASSWORD_VARIABLE):
        return password
    if is_loopback(host) and (password := _ask_job(port)):
        return password
    with contextlib.suppress(OSError, UnicodeError):
        return _users_file().read_text().strip() or None
    return None


def choose_password(private_folder: Path | None) -> Password:
    """For a new job. If the user's file is of no use, it gets one of its own in that folder."""
    if text := os.environ.get(PASSWORD_VARIABLE):
        return Password(text)
    try:
        return _read_or_make(_users_file())
    except (OSError, UnicodeError) as error:
        if private_folder:
            return _read_or_make(private_folder / "redis-password")
        raise UserError(
            f"Cannot keep Redis's password in your home folder: {error}. "
            f"Set {PASSWORD_VARIABLE} on every node."
        ) from error


def tell_own_user(port: int, password: Password) -> None:
    """From now on, and for as long as this process lives."""

    def answer() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as asker:
                if is_own_user(asker):
                    asker.sendall(password.text.encode())

    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_socket_name(port))
    except OSError:
        # The variable and the file still serve.
        listener.close()
        return
    listener.listen()
    threading.Thread(target=answer, name="password", daemon=True).start()


def _socket_name(port: int) -> str:
    """An abstract socket reaches just as far as loopback does."""
    return f"\0failslow-password-{port}"


def _ask_job(port: int) -> str | None:
    with contextlib.suppress(OSError, UnicodeError), socket.socket(socket.AF_UNIX) as job:
        job.settimeout(_ANSWER_SECONDS)
        job.connect(_socket_name(port))
        if is_own_user(job):
            return job.makefile("rb").read(_LONGEST_BYTES).decode()
    return None


def _users_file() -> Path:
    if not (config := os.environ.get("XDG_CONFIG_HOME")):
        home = Path(os.path.expanduser("~"))
        # A container's user often has none, and it is not ours to make.
        if not (home.is_absolute() and home.is_dir()):
            raise FileNotFoundError(f"{home} does not exist")
        config = str(home / ".config")
    return Path(config, "failslow", "redis-password").absolute()


def _read_or_make(path: Path) -> Password:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Linked into place whole, so that two jobs that start together end up with one.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_urlsafe(32) + "\n")
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if not (text := path.read_text().strip()):
        raise OSError(f"{path} is empty")
    return Password(text, path)
