"""What runs as a worker's Python starts, and the command lines that start it."""

import json
import os
import subprocess
import sys

import pytest

from failslow.config.job import resolve
from failslow.node.workers import environment
from failslow.protocol.orders import Launch
from megatron_patches.patching.import_hook import after_import
from tests.harness import clean_environment


def job_for(script, **flags):
    return resolve(flags, {}, None, (str(script),), lambda _: 0)


def run_as_worker(folder, text, assignment=None, **variables):
    script = folder / "script.py"
    script.write_text(text)
    job = job_for(script)
    path = folder / "assignment.json"
    path.write_text(assignment or json.dumps({"job": job.model_dump(mode="json")}))
    env = environment.base_environment(job, clean_environment(**variables))
    env["FAILSLOW_ASSIGNMENT"] = str(path)
    return subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)


def test_a_broken_assignment_does_not_stop_the_script(tmp_path):
    done = run_as_worker(tmp_path, "print('trained')", assignment="{")
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "runs without hooks" in done.stderr


def test_the_users_failing_sitecustomize_is_reported_as_python_would(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    text = "import os; print(os.environ['FAILSLOW_WORKER_PID'] == str(os.getpid()))"
    done = run_as_worker(tmp_path, text, PYTHONPATH=str(tmp_path))
    assert done.stdout == "True\n" and "no_such_module" in done.stderr


def test_a_script_sees_its_usual_path_and_its_copies_are_not_workers(tmp_path):
    text = (
        "import os, subprocess, sys\n"
        "print(any('bootstrap' in p for p in sys.path), 'megatron_patches' in sys.modules)\n"
        "if not sys.argv[1:]: subprocess.run([sys.executable, __file__, 'copy'])\n"
    )
    assert run_as_worker(tmp_path, text).stdout == "False True\nFalse False\n"


def test_an_action_follows_the_import_and_cannot_fail_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "watched_module.py").write_text("loader = type(__loader__).__name__")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_import("watched_module", lambda: seen.append(sys.modules["watched_module"].loader))
    after_import("watched_module", lambda: 1 / 0)
    assert not seen
    __import__("watched_module")
    del sys.modules["watched_module"]
    assert seen == ["SourceFileLoader"]
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "forced"), [("FSDP", False), ("NO", True)])
def test_accelerate_keeps_the_users_sharding(tmp_path, monkeypatch, kind, forced):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(f"distributed_type: '{kind}'")
    monkeypatch.setitem(os.environ, "HF_HOME", str(tmp_path))
    job = job_for(__file__, launcher="accelerate", nproc_per_node=2)
    launch = Launch.model_construct(
        nnodes=job.nnodes, topology=job.topology, rendezvous_addr="127.0.0.1", rendezvous_port=1
    )
    assert ("--multi_gpu" in environment.script_command(job, launch, 0)) == forced
