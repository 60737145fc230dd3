import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from failslow.config.job import resolve
from tests.deploy.support import ROOT, greeter, greetings
from tests.harness import TINY, clean_environment, free_port, read_lines

Node = runpy.run_path(str(ROOT / "deploy/modal/cluster_node.py"))["Node"]


class Mount:
    """A container's own view of a volume, which meets the others' only in commit and reload."""

    lock = threading.Lock()

    def __init__(self, volume, view):
        self.volume, self.view, self.known = volume, view, set()
        volume.mkdir(exist_ok=True)
        view.mkdir()

    def files(self):
        return {path.relative_to(self.view) for path in self.view.rglob("*") if path.is_file()}

    def commit(self):
        with self.lock:
            for gone in self.known - self.files():
                (self.volume / gone).unlink(missing_ok=True)
            ignored = shutil.ignore_patterns("latest")
            shutil.copytree(self.view, self.volume, dirs_exist_ok=True, ignore=ignored)
            self.known = self.files()

    def reload(self):
        with self.lock:
            shutil.rmtree(self.view)
            shutil.copytree(self.volume, self.view)
            self.known = self.files()


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", clean_environment()["PATH"])
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        words = list(map(str, ("--redis-port", free_port(), "--join-timeout", 90, *arguments)))
        with ThreadPoolExecutor() as pool:
            results = []
            for rank in (0, 1):
                mount = Mount(tmp_path / "volume", tmp_path / f"{name}{rank}")
                node = Node(rank, ["127.0.0.1", "127.0.0.2"], name, mount.view, mount)
                results.append(pool.submit(node.train, words))
            return [result.result() for result in results]

    return run


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_the_global_batch_is_the_same_for_any_number_of_nodes(tmp_path, nodes):
    node = Node(nodes - 1, [f"fdaa::{n + 1}" for n in range(nodes)], "cu-1", tmp_path, None)
    pairs = (word.removeprefix("--").split("=") for word in node.command([])[1:])
    job = resolve(
        {name.replace("-", "_"): value for name, value in pairs}, {}, None, (), lambda _: 8
    )
    assert (job.nnodes, job.node_rank, job.master_addr) == (nodes, nodes - 1, "fdaa::1")
    assert (job.topology.dp, job.trainer.global_batch_size) == (2 * nodes, 512)


@pytest.mark.slow
def test_the_app_is_accepted_by_modals_client():
    code = "import app; print(sorted(app.app.registered_entrypoints))"
    env = clean_environment(PYTHONPATH=str(ROOT / "deploy/modal"))
    said = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert said == "['main']\n"


@pytest.mark.slow
def test_a_failure_raises_so_that_modal_tries_again(attempt, tmp_path):
    (tmp_path / "finish").touch()
    with pytest.raises(RuntimeError, match="exited with 1"):
        attempt("first", "--on-success", "false", "--", greeter(tmp_path))
    assert greetings(tmp_path) == ["rank0of2on0", "rank1of2on1"]


@pytest.mark.slow
def test_a_new_attempt_resumes_from_the_parts_on_the_volume(attempt, tmp_path):
    trainer = (*TINY, "--tp", 1, "--pp", 2)
    assert attempt("first", *trainer, "--iter", 4) == [0, 0]
    assert attempt("second", *trainer, "--iter", 7) == [0, 0]
    runs = sorted((tmp_path / "volume").glob("log_*_rank0/steps.jsonl"))
    steps = [[line["step"] for line in read_lines(path)] for path in runs]
    assert steps == [[1, 2, 3, 4], [5, 6, 7]]
