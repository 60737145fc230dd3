import contextlib
import subprocess

import pytest
import redis

from failslow.bus.access import connect
from failslow.bus.server import RedisServer, find_redis
from tests.harness import free_port, wait_until


@pytest.fixture
def client():
    """Of a real Redis, set up as node 0 sets it up."""
    server = RedisServer(*find_redis(), ("127.0.0.1",), free_port(), None)
    with subprocess.Popen(
        [server.program, "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:
        process.stdin.write(server.configuration().encode())
        process.stdin.close()
        connection = connect("127.0.0.1", server.port, None)

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return connection.ping()

        try:
            wait_until(answers, "Redis")
            yield connection
        finally:
            process.kill()
