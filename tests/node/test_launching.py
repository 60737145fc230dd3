"""Processes, signals, ports and clusters, with plain scripts as workers."""

import json
import os
import signal
import socket
import subprocess
import textwrap

import psutil
import pytest
import redis

from tests.harness import cluster_arguments, free_port, is_alive, wait_until

WAIT = """
    import os, pathlib, time
    pathlib.Path(f"started{os.environ['RANK']}").write_text(str(os.getpid()))
    while not os.path.exists("../go"):
        time.sleep(0.02)
"""
ESCAPE = """
    import subprocess
    subprocess.run("env -i setsid sleep 999 & echo $! > escaped", shell=True)
"""


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        path = tmp_path / "script.py"
        path.write_text("".join(map(textwrap.dedent, parts)))
        return ("--", path)

    return write


def number_in(job, name):
    path = job.folder / name
    return int(job.wait_for(lambda: path.exists() and path.read_text(), name))


@pytest.mark.parametrize("victim", ["guardian", "agent"])
def test_nothing_survives_sigkill(supervisor, script, victim):
    job = supervisor(*script(ESCAPE, WAIT))
    number_in(job, "started0")
    family = {number_in(job, "escaped"), *(process.pid for process in job.descendants())}
    (job.process if victim == "guardian" else job.descendant("failslow-run")).kill()
    wait_until(lambda: not any(map(is_alive, family)) and not job.leftovers(), "all to be gone")


def test_a_killed_supervisors_memory_is_removed_and_nobody_elses(supervisor, script, tmp_path):
    first = supervisor(*script(WAIT), name="first")
    number_in(first, "started0")
    (own,) = first.memory.iterdir()
    abandoned, foreign = first.memory / "failslow-0", first.memory / "nccl-abc"
    abandoned.mkdir()
    foreign.touch()
    subprocess.run(
        ["touch", "-d", "1 hour ago", *(f / "supervisor.lock" for f in (own, abandoned))]
    )
    second = supervisor(*script(WAIT), name="second", memory=first.memory)
    number_in(second, "started0")
    assert own.exists() and foreign.exists() and not abandoned.exists()


def test_the_rank_is_asked_first_and_its_loaders_live_until_it_has_saved(supervisor, script):
    saves = """
        import os, pathlib, signal, subprocess, sys
        loader = subprocess.Popen(["sleep", "999"])
        def save(*_):
            pathlib.Path("saved").write_text(str(loader.poll()))
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
    """
    job = supervisor(*script(saves, WAIT))
    number_in(job, "started0")
    job.process.terminate()
    job.finish(128 + signal.SIGTERM)
    assert (job.folder / "saved").read_text() == "None"


def test_a_stop_that_a_script_ignores_ends_after_the_grace(supervisor, script):
    deaf = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    job = supervisor("--grace", 1, *script(deaf, WAIT))
    number_in(job, "started0")
    assert job.command("stop").returncode == 1
    job.finish(1)


def test_two_jobs_that_start_together_never_share_a_redis(supervisor, script, tmp_path):
    port = free_port()
    jobs = [supervisor(*script(WAIT), name=name, port=port) for name in "ab"]
    wait_until(lambda: any(job.process.poll() for job in jobs), "one to give way")
    (tmp_path / "go").touch()
    assert sorted(job.process.wait() for job in jobs) == [0, 2]


def test_the_file_that_openmp_keeps_for_a_worker_goes_with_it(supervisor, script):
    registers = """
        import os
        open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}", "w").close()
    """
    job = supervisor(*script(registers, WAIT))
    file = f"/dev/shm/__KMP_REGISTERED_LIB_{number_in(job, 'started0')}_{os.getuid()}"
    assert os.path.exists(file)
    job.process.terminate()
    job.finish(128 + signal.SIGTERM)
    assert not os.path.exists(file)


def test_it_works_as_pid_1(supervisor, script):
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no process namespaces here")
    job = supervisor(*script("import os; os.system('true & true &')\n", WAIT), prefix=prefix)
    number_in(job, "started0")
    init = job.descendants()[0]
    wait_until(lambda: all(is_alive(p.pid) for p in init.children(recursive=True)), "no zombies")
    init.terminate()
    job.finish(128 + signal.SIGTERM)


def test_a_flood_of_output_is_tagged_and_bounded(supervisor, script):
    flood = """
        import sys
        print("first\\nsecond")
        for _ in range(600):
            sys.stdout.write("x" * 1_000_000)
    """
    # The console is a pipe that nobody reads.
    blocked = ["bash", "-c", 'mkfifo console; exec 3<>console; exec "$@" >&3', "-"]
    job = supervisor(*script(flood), prefix=blocked)
    job.finish()
    files = list(job.run_folder.glob("megatron_output_0.log*"))
    assert all(0 <= path.stat().st_size < 270 << 20 for path in files) and 1 <= len(files) <= 2
    for path in files:
        with path.open("rb") as file:
            assert all(line.startswith(b"[rank 0] ") and len(line) < 1 << 18 for line in file)
        path.unlink()


def test_each_generation_has_its_own_port_and_the_users_values_are_kept(supervisor, script):
    crash_once = """
        import json, os, sys
        json.dump(dict(os.environ), open(f"env{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w"))
        sys.exit(not os.path.exists("env1"))
    """
    env = {"OMP_NUM_THREADS": "7", "LD_PRELOAD": "libm.so.6", "FAILSLOW_REDIS_PASSWORD": "s3cret"}
    job = supervisor("--max-restarts", 1, *script(crash_once), env=env)
    job.finish()
    first, second = (json.loads((job.folder / f"env{n}").read_text()) for n in (0, 1))
    assert first["MASTER_PORT"] != second["MASTER_PORT"]
    assert (first["OMP_NUM_THREADS"], first["WORLD_SIZE"], first["LOCAL_RANK"]) == ("7", "1", "0")
    assert first["LD_PRELOAD"].endswith("libncclprobe.so:libm.so.6")
    assert first["NCCLPROBE_LOG_PATH"] == str(job.run_folder / "ncclprobe.log")
    assert "NCCL_IB_GID_INDEX" not in first and "s3cret" not in first.values()


def test_a_busy_port_that_was_asked_for_is_named(supervisor, script):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = supervisor(*script(WAIT), port=port)
        job.finish(2)
    assert f"Port {port} is in use" in job.console() and "--redis-port" in job.console()


def test_the_password_guards_redis_and_shows_nowhere(supervisor, script, tmp_path):
    port, env = free_port(), {"FAILSLOW_REDIS_PASSWORD": "an unguessable phrase"}
    nodes = [
        supervisor(
            *cluster_arguments(2, rank), *script(WAIT), name=f"node{rank}", port=port, env=env
        )
        for rank in (0, 1)
    ]
    number_in(nodes[1], "started1")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(port=port, protocol=2).ping()
    for command in ("CONFIG GET dir", "FLUSHALL", "SHUTDOWN", "EVAL 1 0", "REPLICAOF NO ONE"):
        with pytest.raises(redis.exceptions.NoPermissionError):
            nodes[0].redis.execute_command(*command.split())
    processes = [psutil.Process(nodes[0].process.pid), *nodes[0].descendants()]
    assert not any("unguessable" in " ".join(process.cmdline()) for process in processes)

    # Node 1 finishes last, and Redis must still be there for it.
    (tmp_path / "go").touch()
    for node in nodes:
        node.finish()
    assert not any(b"unguessable" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_a_node_with_other_script_arguments_is_named_and_still_joins(supervisor, script, tmp_path):
    port = free_port()
    nodes = [
        supervisor(
            *cluster_arguments(2, rank),
            *script(WAIT),
            *("--lr", rate, "--api-key", f"hush{rank}"),
            name=f"node{rank}",
            port=port,
        )
        for rank, rate in enumerate(["3e-4", "1e-4"])
    ]
    number_in(nodes[1], "started1")
    (tmp_path / "go").touch()
    for node in nodes:
        node.finish()
    (event,) = nodes[0].events("arguments_differ")
    assert "--api-key differs; --lr is 1e-4 there and 3e-4 on node 0" in event["message"]
    assert event["message"] in nodes[0].console()
    assert not any(b"hush" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_missing_duplicate_and_different_nodes_are_named(supervisor, script):
    def cluster(name, *nodes):
        port = free_port()
        return [
            supervisor(
                *cluster_arguments(3, rank), *flags, *script(WAIT), name=f"{name}{i}", port=port
            )
            for i, (rank, *flags) in enumerate(nodes)
        ]

    missing = cluster("missing", (0, "--join-timeout", 20))
    duplicate = cluster("duplicate", (0,), (1,), (1,))
    different = cluster("different", (0,), (1, "--nproc-per-node", 2))
    for nodes, code, words in (
        (missing, 1, "Node rank(s) [1, 2] did not join"),
        (duplicate, 2, "its own --node-rank"),
        (different, 2, "nproc_per_node is 2 there and 1 on node 0"),
    ):
        for node in nodes:
            node.finish(code)
            assert words in node.console()
            assert not list(node.folder.glob("started*"))
