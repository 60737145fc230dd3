"""Redis needs its password on loopback too, and the job's own user has no trouble with that."""

import json
import os
import re
import socket
import subprocess

import pytest
import redis

from tests.harness import cluster_arguments, free_port

WAIT = "import os, time\nprint('waiting')\nwhile not os.path.exists('../go'): time.sleep(0.02)\n"


@pytest.fixture
def start(supervisor, tmp_path):
    (tmp_path / "wait.py").write_text(WAIT)
    return lambda *flags, **options: supervisor(*flags, tmp_path / "wait.py", **options)


def check_access(job):
    job.wait_for(lambda: "waiting" in job.output())
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(port=job.port, protocol=2).set("finished", 1)
    assert job.redis_cli("get", "terminate_ctl") == "None"
    for where in (("--logdir", job.logdir), ("--redis", f"localhost:{job.port}")):
        status = subprocess.check_output(["failslow", "status", "--json", *where], env=job.env)
        assert json.loads(status)["generation"] == 1


def finish(*jobs):
    (jobs[0].folder.parent / "go").touch()
    for job in jobs:
        job.finish()


@pytest.mark.parametrize("flags", [(), ("--redis-auth",)], ids=["default", "flag"])
def test_the_users_file_has_it_and_nothing_else(start, flags):
    job = start(*flags, name="a folder's name")
    check_access(job)
    file = job.folder / "config/failslow/redis-password"
    assert file.stat().st_mode & 0o077 == 0
    password = file.read_text().strip()
    assert redis.Redis(port=job.port, password=password, protocol=2).ping()
    assert not [each for each in job.descendants() if password in " ".join(each.cmdline())]
    finish(job)
    files = [path for path in job.folder.rglob("*") if path.is_file()]
    assert [path for path in files if password.encode() in path.read_bytes()] == [file]


def test_the_line_names_the_variable_if_that_has_it(start):
    job = start(env={"FAILSLOW_REDIS_PASSWORD": "an unguessable phrase"})
    check_access(job)
    assert "unguessable" not in job.console()


@pytest.mark.parametrize("home", ["missing", "unwritable"])
def test_a_job_with_no_home_to_write_to_gets_its_own(start, tmp_path, home):
    # Unlike a mode, this stops root too.
    (tmp_path / "unwritable").mkdir()
    (tmp_path / "unwritable/.config").touch()
    job = start(env={"XDG_CONFIG_HOME": "", "HOME": str(tmp_path / home)})
    check_access(job)
    finish(job)
    assert not (tmp_path / "missing").exists()


def test_nodes_on_other_hosts_then_need_the_variable(start, tmp_path):
    cluster = ("--nnodes", 2, "--node-rank", 0, "--master-addr", socket.gethostname() + ".invalid")
    job = start(*cluster, env={"XDG_CONFIG_HOME": str(tmp_path / "wait.py")})
    job.finish(2)
    assert "Set FAILSLOW_REDIS_PASSWORD on every node" in job.console()


def test_nodes_on_loopback_need_no_common_home(start, tmp_path):
    (tmp_path / "second/config/failslow").mkdir(parents=True)
    (tmp_path / "second/config/failslow/redis-password").write_text("another\n")
    port = free_port()
    second = start(*cluster_arguments(2, 1), name="second", port=port)
    first = start(*cluster_arguments(2, 0), name="first", port=port)
    check_access(first)
    finish(first, second)


def test_it_can_be_turned_off(start):
    job = start("--no-redis-auth")
    job.wait_for(lambda: "waiting" in job.output())
    assert redis.Redis(port=job.port, protocol=2).ping() and job.redis_cli("ping") == "PONG"
    assert re.search(r"WARNING: .*any user of this machine can steer", job.console())


@pytest.mark.skipif(os.geteuid() != 0, reason="being another user needs root")
def test_another_user_is_not_told(start):
    job = start()
    check_access(job)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX) as asker:
                asker.connect(f"\0failslow-password-{job.port}")
                os.write(writer, b"told: " + asker.recv(1024))
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as answer:
        assert answer.read() == b"told: "
