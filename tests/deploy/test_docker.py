import contextlib
import json
import re
import shutil
import string
import subprocess
import sys
import zipfile

import pytest
import yaml

from failslow.config.settings import Settings
from tests.deploy.support import ROOT
from tests.harness import Supervisor, clean_environment, free_port

COMPOSE = ROOT / "docker/compose.yaml"
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]


def test_compose_allows_more_time_than_the_grace():
    for service in SERVICES.values():
        assert int(service["stop_grace_period"].removesuffix("s")) > Settings().grace


@pytest.mark.parametrize(
    ("release", "image"), [(None, "25.11"), ("0.17.1", "26.02"), ("0.19.2", "26.06")]
)
def test_the_base_image_goes_with_the_megatron_release(release, image):
    text = (ROOT / "docker/Dockerfile").read_text()
    values = dict(re.findall(r"^ARG (\w+)=(\S+)", text, re.M))
    values["MEGATRON_CORE"] = release or values["MEGATRON_CORE"]
    last = re.findall(r"^FROM (\S+)", text, re.M)[-1]
    for _ in values:
        last = string.Template(last).substitute(values)
    stages = {name: base for base, name in re.findall(r"^FROM (\S+) AS (\S+)", text, re.M)}
    assert stages.get(last, last) == f"nvcr.io/nvidia/pytorch:{image}-py3"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose 2 on PATH")
def test_what_compose_would_start_trains_on_two_nodes(tmp_path):
    command = ["docker-compose", "-f", COMPOSE, "config", "--format", "json"]
    env = clean_environment(FAILSLOW_REDIS_PASSWORD="secret")
    services = json.loads(subprocess.check_output(command, env=env))["services"]
    port = free_port()
    with contextlib.ExitStack() as stack:
        nodes = []
        for name, service in sorted(services.items()):
            assert service["environment"]["MASTER_ADDR"] == "node0"
            words = [word.replace("/opt/failslow", str(ROOT)) for word in service["command"][1:]]
            words += ["--iter", 5, "--ckpt-dir", tmp_path / "volume"]
            env = service["environment"] | {"MASTER_ADDR": "127.0.0.1"}
            nodes.append(
                stack.enter_context(Supervisor(tmp_path / name, *words, port=port, env=env))
            )
        for node in nodes:
            node.finish()
        assert len(nodes[0].steps()) == 5


@pytest.mark.slow
def test_the_build_context_gives_a_wheel_with_the_probe_and_the_bootstrap(tmp_path):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    ignored = shutil.ignore_patterns(*(line[3:] for line in lines if line.startswith("**/")))
    context = tmp_path / "context"
    context.mkdir()
    for name in (line[1:] for line in lines if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, context)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, context], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("failslow-*.whl"))) as wheel:
        names = set(wheel.namelist())
    assert {
        "megatron_patches/bootstrap/sitecustomize.py",
        "failslow/probe/libncclprobe.so",
    } <= names
