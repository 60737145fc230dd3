"""The process that posts one alert. As a process it can be cut off even in a name lookup.

The body comes on standard input and the URL, which it never prints, in the environment.
"""

import os
import ssl
import sys
import time
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

_RETRY_SECONDS = 1


def _post(url: str, body: bytes) -> tuple[str, bool]:
    """What went wrong, and whether it may pass."""
    address = urlsplit(url)
    # httpx's own reading of the variables fails on a SOCKS proxy, and on IPv6 ranges in no_proxy.
    proxy = "" if proxy_bypass(address.netloc.split("@")[-1]) else getproxies().get(address.scheme)
    try:
        answer = httpx.post(
            url,
            content=body,
            headers={"Content-Type": "application/json", "User-Agent": "failslow"},
            proxy=(proxy if "://" in proxy else f"http://{proxy}") if proxy else None,
            trust_env=False,
            verify=ssl.create_default_context(),  # The system's certificates include a company's.
            timeout=None,
        )
    except Exception as error:
        return f"The webhook was not reached: {_cause(error)}", True
    problem = "" if answer.is_success else f"The webhook answered HTTP {answer.status_code}"
    return problem, answer.status_code == 429 or answer.is_server_error


def _cause(error: BaseException) -> str:
    """An error's own text may quote the URL, and one about a certificate quotes its host."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return getattr(error, "reason", "") or getattr(error, "strerror", "") or type(error).__name__


def main() -> None:
    url, body = os.environ["FAILSLOW_POST_TO"], sys.stdin.buffer.read()
    problem, may_pass = _post(url, body)
    if may_pass:
        time.sleep(_RETRY_SECONDS)
        problem, _ = _post(url, body)
    sys.exit(problem or None)


if __name__ == "__main__":
    main()
