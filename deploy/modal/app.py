"""Train on a Modal cluster. From the repository's root:

modal secret create failslow FAILSLOW_REDIS_PASSWORD=$(openssl rand -hex 32)
NODES=4 modal run --detach deploy/modal/app.py --name run1 --arguments "--tp 8 --pp 2"
"""

import os
import shlex
from pathlib import Path

import modal
from cluster_node import Node

NODES = int(os.environ.get("NODES", "2"))
DATA = Path("/data")

image = (
    modal.Image.from_dockerfile("docker/Dockerfile", context_dir=".")
    .env({"NODES": str(NODES)})
    .add_local_python_source("cluster_node")
)
volume = modal.Volume.from_name("failslow", create_if_missing=True)
app = modal.App("failslow", image=image)


@app.function(
    gpu="H100:8",
    volumes={DATA: volume},
    secrets=[modal.Secret.from_name("failslow", required_keys=["FAILSLOW_REDIS_PASSWORD"])],
    timeout=24 * 60 * 60,
    retries=modal.Retries(max_retries=10, initial_delay=0.0),
    single_use_containers=True,
)
@modal.clustered(size=NODES, rdma=True)
def train(name: str, arguments: list[str]) -> int:
    cluster = modal.Cluster.from_context()
    rank, addresses = cluster.container_rank(), cluster.container_ips()
    return Node(rank, addresses, cluster.object_id, DATA / name, volume).train(arguments)


@app.local_entrypoint()
def main(name: str = "run", arguments: str = "") -> None:
    if code := train.remote(name, shlex.split(arguments)):
        raise SystemExit(code)
