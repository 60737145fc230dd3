"""Work out this node's place in the cluster from flags and the orchestrator's variables."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from failslow.config.sources import flag
from failslow.errors import UserError

# WORLD_SIZE and RANK count nodes, as PAI sets them. Newer Kubeflow counts processes in WORLD_SIZE
# beside PET_NNODES, which `_drop_process_count` allows for.
_VARIABLES = {
    "nnodes": ("NNODES", "PET_NNODES", "WORLD_SIZE"),
    "node_rank": ("NODE_RANK", "PET_NODE_RANK", "RANK"),
    "master_addr": ("MASTER_ADDR", "PET_MASTER_ADDR"),
    "nproc_per_node": ("NPROC_PER_NODE", "PET_NPROC_PER_NODE"),
}
_ALL_DEVICES = ("auto", "gpu", "cpu")


@dataclass(frozen=True)
class Reading:
    value: Any
    source: str


def read_cluster(
    given: Mapping[str, Any], environ: Mapping[str, str], config: Mapping[str, Any]
) -> dict[str, Reading]:
    """The cluster settings that anything sets, each with where it came from."""
    if "TORCHELASTIC_RUN_ID" in environ:
        raise UserError(
            "failslow-run was started by torchrun, but it starts the ranks itself. "
            "Run it once on each node, in place of torchrun."
        )
    readings = {}
    for name, variables in _VARIABLES.items():
        if name in given:
            readings[name] = Reading(given[name], flag(name))
            continue
        found = {v: environ[v] for v in variables if environ.get(v, "auto") not in _ALL_DEVICES}
        found = {v: value for v, value in found.items() if value}
        if name == "nnodes":
            found = {v: _fixed_size(v, value) for v, value in found.items()}
            found = _drop_process_count(found, environ)
        if len(set(found.values())) > 1:
            listed = " and ".join(f"{variable}={value}" for variable, value in found.items())
            raise UserError(
                f"{listed} disagree. For failslow-run, WORLD_SIZE and RANK count nodes. "
                f"Unset the wrong one, or give {flag(name)}."
            )
        if found:
            variable = next(iter(found))
            readings[name] = Reading(found[variable], variable)
        elif slurm := _from_slurm(name, environ):
            readings[name] = slurm
        elif name in config:
            readings[name] = Reading(config[name], "the config file")
    return readings


def _fixed_size(variable: str, value: str) -> str:
    """torchrun's form MIN:MAX, which a PyTorchJob with an elasticPolicy sets."""
    least, colon, most = value.partition(":")
    if colon and least != most:
        raise UserError(
            f"{variable}={value} asks for an elastic job, but the number of nodes must be fixed. "
            "Remove the elasticPolicy, or give --nnodes."
        )
    return least


def _drop_process_count(found: dict[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    nodes, each = found.get("PET_NNODES", ""), environ.get("PET_NPROC_PER_NODE", "")
    if nodes.isdecimal() and each.isdecimal():
        processes = ("WORLD_SIZE", str(int(nodes) * int(each)))
        return {v: value for v, value in found.items() if (v, value) != processes}
    return found


def _from_slurm(name: str, environ: Mapping[str, str]) -> Reading | None:
    if name == "node_rank" and environ.get("SLURM_LOCALID", "0") != "0":
        raise UserError(
            "Slurm started several tasks on this node, but failslow-run starts the ranks itself. "
            "Use --ntasks-per-node=1."
        )
    # A step started by srun may use fewer nodes than its job has.
    variables = {
        "nnodes": ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
        "node_rank": ("SLURM_NODEID",),
        "master_addr": ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"),
    }
    for variable in variables.get(name, ()):
        if value := environ.get(variable):
            return Reading(first_host(value) if name == "master_addr" else value, variable)
    return None


def first_host(hostlist: str) -> str:
    """The first name in a Slurm host list such as `rack[1-2]-gpu[03,07-09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).split(",")[0]


def is_loopback(address: str) -> bool:
    """By spelling alone: a host's own name may resolve to loopback there, and not elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
