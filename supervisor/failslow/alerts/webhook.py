"""The process that posts one alert. As a process it can be cut off even in a name lookup.

The body comes on standard input and the URL, which it never prints, in the environment.
"""

import base64
import os
import sys
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

URL_VARIABLE = "FAILSLOW_POST_TO"
_RETRY_SECONDS = 1


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the alert would be lost without a word."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _request(address: str, body: bytes) -> urllib.request.Request:
    url, headers = urlsplit(address), {"Content-Type": "application/json", "User-Agent": "failslow"}
    user, _, host = url.netloc.rpartition("@")
    if user:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
    return urllib.request.Request(url._replace(netloc=host).geturl(), body, headers)


def _post(request: urllib.request.Request) -> tuple[str, bool]:
    """What went wrong, and whether it may pass."""
    try:
        urllib.request.build_opener(_NoRedirects).open(request).close()
    except urllib.error.HTTPError as error:
        return f"The webhook answered HTTP {error.code}", error.code == 429 or error.code >= 500
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        # An error's own text may quote the URL, and one about a certificate quotes its host.
        words = getattr(cause, "reason", None) or getattr(cause, "strerror", None)
        return f"The webhook was not reached: {words or type(cause).__name__}", True
    return "", False


def main() -> None:
    request = _request(os.environ[URL_VARIABLE], sys.stdin.buffer.read())
    problem, may_pass = _post(request)
    if may_pass:
        time.sleep(_RETRY_SECONDS)
        problem, _ = _post(request)
    sys.exit(problem or None)


if __name__ == "__main__":
    main()
