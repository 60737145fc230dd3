import contextlib
import os
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.deploy.support import ROOT, greeter, greetings, running
from tests.harness import PATIENCE_SECONDS, clean_environment, free_port, wait_until

JOB = yaml.safe_load((ROOT / "deploy/pytorchjob.yaml").read_text())
REPLICAS = JOB["spec"]["pytorchReplicaSpecs"]
POD = REPLICAS["Master"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
FIRST_RETRIED_CODE = 128


def test_the_pod_fits_the_schema_and_outlasts_the_grace():
    assert REPLICAS["Worker"]["template"]["spec"] == POD
    assert {replica["restartPolicy"] for replica in REPLICAS.values()} == {"ExitCode"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "failslow"}, "spec": POD}
    kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    subprocess.run(
        ["shellcheck", "-s", "bash", "-"], input=CONTAINER["command"][2].encode(), check=True
    )
    grace = int(CONTAINER["args"][CONTAINER["args"].index("--grace") + 1])
    assert POD["terminationGracePeriodSeconds"] > grace


@pytest.mark.slow
def test_the_job_has_only_fields_that_the_operator_knows():
    from kubeflow.training import models

    for value, model in [
        (JOB, models.KubeflowOrgV1PyTorchJob),
        (JOB["spec"], models.KubeflowOrgV1PyTorchJobSpec),
        *((replica, models.KubeflowOrgV1ReplicaSpec) for replica in REPLICAS.values()),
    ]:
        assert set(value) <= set(model.attribute_map.values())


def test_a_preempted_pod_makes_all_pods_exit_with_a_code_that_is_retried(tmp_path):
    # What the operator adds to each pod for two replicas and an nprocPerNode of 2.
    operator = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "WORLD_SIZE": "4"}
    operator |= {"MASTER_ADDR": "127.0.0.1", "PET_MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "23456"}
    own = {"FAILSLOW_LOGDIR": str(tmp_path / "logs"), "FAILSLOW_REDIS_PASSWORD": "secret"}
    assert set(own) <= {variable["name"] for variable in CONTAINER["env"]}
    command = [*CONTAINER["command"], "--redis-port", free_port(), "--", greeter(tmp_path)]
    with contextlib.ExitStack() as stack:
        pods = []
        for rank in "01":
            env = clean_environment(**operator, **own, RANK=rank, PET_NODE_RANK=rank)
            pods.append(stack.enter_context(running(command, env=env, cwd=tmp_path)))
        wait_until(lambda: len(greetings(tmp_path)) == 4, "all ranks")
        pods[1].terminate()
        assert [pod.wait(PATIENCE_SECONDS) for pod in pods] == [143, 143]
    assert greetings(tmp_path) == ["rank0of4on0", "rank1of4on0", "rank2of4on1", "rank3of4on1"]


@pytest.mark.parametrize(("code", "retried"), [(0, False), (1, False), (2, False), (75, True)])
def test_exit_75_is_retried_and_lasting_failures_are_not(tmp_path, code, retried):
    (tmp_path / "failslow-run").write_text(f"#!/bin/sh\nexit {code}\n")
    (tmp_path / "failslow-run").chmod(0o755)
    (tmp_path / "latest").mkdir()
    (tmp_path / "latest/exclude_nodes.txt").write_text("failslow-worker-0\n")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FAILSLOW_LOGDIR": str(tmp_path)}
    env |= {"HOSTNAME": "failslow-worker-0", "NODE_NAME": "gpu7"}
    done = subprocess.run(CONTAINER["command"], env=env, capture_output=True, text=True)
    assert done.returncode >= FIRST_RETRIED_CODE if retried else done.returncode == code
    assert ("kubectl cordon gpu7" in done.stdout) == retried
