"""From flags, environment and config to a job."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from failslow.cli.run import main
from failslow.config.job import resolve
from failslow.config.schedulers import first_host
from failslow.errors import UserError
from failslow.node.workers.environment import base_environment
from failslow.runlog.folder import describe
from failslow.topology.layout import Topology
from tests.harness import BIN, clean_environment


def job(flags=None, environ=None, config=None, script=(), gpus=0):
    return resolve(flags or {}, environ or {}, config, script, lambda _: gpus)


def test_a_flag_beats_the_environment_which_beats_the_config(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("\ufeffgrace: 1\nredis-port: 7001\nseed: 3\nmitigate: off\nenv: {A: 1}\n")
    environ = {"FAILSLOW_GRACE": "2", "REDIS_PORT": "7002"}
    resolved = job({"grace": "3"}, environ, config)
    settings = resolved.settings
    assert (settings.grace, settings.redis_port, resolved.trainer.seed) == (3, 7002, 3)
    assert (settings.mitigate, settings.env) == ("off", {"A": "1"})


def test_the_hardware_chooses_the_preset_and_the_ranks():
    small, large = job(), job(gpus=8)
    assert (small.device, small.topology, small.trainer.precision) == (
        "cpu",
        Topology(2, 2, 1),
        "fp32",
    )
    assert (large.device, large.topology, large.trainer.layers) == ("cuda", Topology(2, 2, 2), 64)
    assert job({"device": "cpu"}, gpus=8).trainer == small.trainer


@pytest.mark.parametrize(
    "environ",
    [
        {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "gpu03"},
        {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "gpu03"},
        {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "gpu03"},
        {"SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "1", "SLURM_JOB_NODELIST": "gpu[03-04]"},
    ],
)
def test_the_cluster_is_read_from_the_environment_and_says_how(environ):
    resolved = job(environ=environ)
    assert (resolved.nnodes, resolved.node_rank, resolved.master_addr) == (2, 1, "gpu03")
    assert resolved.nproc_per_node == 2
    assert all(variable in resolved.notes[0] for variable in environ)


@pytest.mark.parametrize(
    ("flags", "gpus", "ranks", "shared"),
    [
        ({}, 0, 4, 0),
        ({}, 3, 4, 3),
        ({}, 8, 8, 0),
        ({"nproc_per_node": 8}, 4, 8, 4),
        ({"nnodes": 2, "node_rank": 1, "master_addr": "gpu01"}, 2, 2, 0),
        ({"nnodes": 2, "node_rank": 1, "master_addr": "127.0.0.1"}, 2, 2, 2),
    ],
)
def test_gpus_are_shared_only_where_there_are_too_few(flags, gpus, ranks, shared):
    resolved = job({"share_gpu": True} | flags, gpus=gpus)
    assert (resolved.nproc_per_node, resolved.shared_gpus) == (ranks, shared)
    assert any("say nothing" in note for note in resolved.notes) == bool(shared)
    assert (resolved.trainer.preset == "small") == bool(shared)


def test_nodes_that_share_their_gpus_still_reach_each_other():
    flags = {"share_gpu": True, "nnodes": 2, "node_rank": 1, "master_addr": "gpu01"}
    env = base_environment(job(flags, gpus=1), {"NCCL_IB_DISABLE": "0"})
    assert "NCCL_SOCKET_IFNAME" not in env
    assert (env["NCCL_IB_DISABLE"], env["NCCL_NVLS_ENABLE"]) == ("0", "0")


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_another_launcher_cannot_share_a_gpu(launcher):
    flags = {"share_gpu": True, "nproc_per_node": 2, "launcher": launcher}
    assert job(flags, script=[__file__], gpus=2).settings.launcher == launcher
    with pytest.raises(UserError, match="Drop --launcher"):
        job(flags, script=[__file__], gpus=1)


def test_slurm_host_lists():
    assert first_host("rack[1-2]-gpu[03,07-09],login") == "rack1-gpu03"


@pytest.mark.parametrize(
    ("flags", "environ", "gpus", "words"),
    [
        ({"hsize": "65"}, {}, 0, "--hsize 65 does not divide"),
        ({"tp": "3"}, {}, 0, "--heads 4 does not divide by --tp 3"),
        ({"layers": "1"}, {}, 0, "leaves a stage"),
        ({"nproc_per_node": "6"}, {}, 0, "do not divide by tp x pp = 4"),
        ({"global_batch_size": "30"}, {}, 0, "Use a multiple of 4"),
        ({"tp": "two"}, {}, 0, "--tp cannot be 'two'"),
        ({"grace": "nan"}, {}, 0, "--grace cannot be"),
        ({"master_port": "9-1"}, {}, 0, "range such as"),
        ({"data_path": "/nowhere/corpus"}, {}, 0, "corpus.bin does not exist"),
        ({"device": "cuda"}, {}, 0, "--device cpu"),
        ({}, {}, 1, "add --share-gpu, or use --device cpu"),
        ({"redis_auth": True}, {"FAILSLOW_NO_REDIS_AUTH": "1"}, 0, "are both set"),
        ({"nnodes": "2", "node_rank": "0"}, {}, 0, "--master-addr"),
        ({"nnodes": "2", "master_addr": "a"}, {}, 0, "--node-rank"),
        ({}, {"NNODES": "2", "WORLD_SIZE": "16"}, 0, "NNODES=2 and WORLD_SIZE=16 disagree"),
    ],
)
def test_bad_settings_name_the_cause(flags, environ, gpus, words):
    with pytest.raises(UserError) as error:
        job(flags, environ, gpus=gpus)
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "config", "words"),
    [
        (["--config", "job.yaml"], "hsise: 64", "Did you mean hsize?"),
        (["--config", "job.yaml"], "- tp", "name: value"),
        (["--config", "job.yaml"], "tp: [", "not valid YAML"),
        (["--config", "absent.yaml"], "", "Cannot read"),
        (["--logdir", "job.yaml/logs"], "", "--logdir"),
        (["--", "absent.py"], "", "does not exist"),
        ([], "", "apt-get install redis-server"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(tmp_path, arguments, config, words):
    (tmp_path / "job.yaml").write_text(config)
    # A Python with no redis-server beside it, and nothing on PATH.
    start = f"import sys; sys.prefix = '{tmp_path}'; import failslow.cli.run as r; r.main()"
    env = clean_environment(PATH="")
    done = subprocess.run(
        [sys.executable, "-c", start, *arguments],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert words in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.glob("trainlog/log_*"))


def test_a_dry_run_shows_the_ranks_and_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", clean_environment())
    shown = yaml.safe_load(
        CliRunner().invoke(main, ["--layers", "30", "--pp", "4", "--dry-run"]).output
    )
    assert shown["layers"] == [8, 8, 7, 7]
    assert [rank["RANK"] for rank in shown["ranks"]] == list("01234567")
    assert shown["environment"]["OMP_NUM_THREADS"] == "1"
    assert not list(tmp_path.iterdir())


def test_secrets_stay_out_of_the_description(tmp_path):
    (tmp_path / "job.yaml").write_text("env: {HF_TOKEN: hush1, NCCL_DEBUG: INFO}")
    script = (__file__, "--api-key", "hush2", "--password=hush3", "--tokenizer-type", "Null")
    text = json.dumps(describe(job(config=tmp_path / "job.yaml", script=script)))
    assert "hush" not in text and "INFO" in text and "Null" in text


def test_doctor_finds_the_probe_and_the_wrong_apex(tmp_path):
    def doctor(**env):
        command = [BIN / "failslow", "doctor", "--json"]
        done = subprocess.run(command, env=clean_environment(**env), capture_output=True)
        return done.returncode, json.loads(done.stdout)

    code, found = doctor()
    assert code == 0 and os.path.exists(found["probe_path"])
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").touch()
    code, found = doctor(PYTHONPATH=str(tmp_path))
    assert code == 1
    assert [check["name"] for check in found["checks"] if check["state"] == "failed"] == ["apex"]
