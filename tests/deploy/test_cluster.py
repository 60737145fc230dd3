"""The variables that orchestrators set, and the shipped configs."""

import pytest

from failslow.config.job import resolve
from failslow.errors import UserError
from failslow.node.workers.environment import base_environment
from tests.deploy.support import ROOT

SLURM = {
    "SLURM_JOB_NUM_NODES": "5",
    "SLURM_JOB_NODELIST": "a1,rack[1-2]-gpu[03,07]",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[03,07]",
    "SLURM_NODEID": "3",
    "SLURM_LOCALID": "0",
}
OLD_KUBEFLOW = {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "rack1-gpu03"}
KUBEFLOW = OLD_KUBEFLOW | {"PET_NNODES": "4", "PET_NODE_RANK": "3"}


def job_in(environ, config=None):
    return resolve({}, environ, config, (), lambda _: 8)


@pytest.mark.parametrize(
    "environ",
    [
        SLURM,
        OLD_KUBEFLOW,
        KUBEFLOW | {"PET_NPROC_PER_NODE": "auto"},
        KUBEFLOW | {"PET_NPROC_PER_NODE": "8", "WORLD_SIZE": "32"},
        KUBEFLOW | {"PET_NNODES": "4:4"},
    ],
)
def test_the_cluster_is_read(environ):
    job = job_in(environ)
    assert (job.nnodes, job.node_rank, job.master_addr) == (4, 3, "rack1-gpu03")
    assert job.topology.world_size == 32


@pytest.mark.parametrize(
    ("environ", "advice"),
    [
        (SLURM | {"SLURM_LOCALID": "1"}, "--ntasks-per-node=1"),
        (KUBEFLOW | {"PET_NNODES": "2:4"}, "elasticPolicy"),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": "8", "WORLD_SIZE": "16"}, "disagree"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(environ, advice):
    with pytest.raises(UserError, match=advice):
        job_in(environ)


@pytest.mark.parametrize("config", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_each_config_resolves_and_only_roce_sets_a_gid(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    corpus = ("corpus_text_document.bin", "corpus_text_document.idx")
    for name in (*corpus, "gpt2-vocab.json", "gpt2-merges.txt"):
        (tmp_path / "data" / name).touch()
    job = job_in(SLURM if config.stem == "roce" else {}, config)
    gid = base_environment(job, {}).get("NCCL_IB_GID_INDEX")
    assert gid == ("3" if config.stem == "roce" else None)
