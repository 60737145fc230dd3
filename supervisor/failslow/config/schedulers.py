"""What Slurm and the MPI launchers say about the nodes that they started failslow-run on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class SourcedValue:
    value: Any
    source: str


class _Mpi(NamedTuple):
    """One launcher's names for its variables."""

    size: str
    rank: str
    local_size: str
    local_rank: str


_MPI_LAUNCHERS = (
    _Mpi(*(f"OMPI_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _Mpi(*(f"MV2_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _Mpi(*(f"JSM_NAMESPACE_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    # Cray's PALS. It sets PMI_SIZE only with some of its PMI libraries.
    _Mpi("PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"),
    # Hydra, of MPICH and Intel MPI, and srun --mpi=pmi2.
    _Mpi("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    # Hydra with -pmi-port, and any other launcher with PMIx, give no size.
    _Mpi("", "PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    _Mpi("", "PMIX_RANK", "", ""),
)
MPI_VARIABLES = frozenset(name for launcher in _MPI_LAUNCHERS for name in launcher if name)
_ALLOCATED = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
_ONE_A_NODE = "but failslow-run starts the ranks itself"


@dataclass(frozen=True)
class Scheduler:
    readings: dict[str, SourcedValue]
    crowded: str = ""
    """What to do about it, if failslow-run was started several times on this node."""

    def numbers(self, nodes: SourcedValue | None) -> bool:
        """Whether it started one failslow-run on each of that many nodes, and gave each a rank."""
        own = self.readings.get("nnodes")
        # A batch script has Slurm's variables too, and may start its nodes in some other way.
        if self.crowded or not (nodes and own) or own.source in _ALLOCATED:
            return False
        return str(nodes.value) == own.value and "node_rank" in self.readings


def read_scheduler(environ: Mapping[str, str]) -> Scheduler:
    def first(*variables: str) -> SourcedValue | None:
        return next((SourcedValue(environ[v], v) for v in variables if environ.get(v)), None)

    # A step started by srun may use fewer nodes than its job has.
    step_nodes = first("SLURM_STEP_NUM_NODES")
    nodes = step_nodes or first(*_ALLOCATED)
    rank = first("SLURM_NODEID")
    job_hosts = first("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    hosts = first("SLURM_STEP_NODELIST") or job_hosts
    crowded = ""
    if environ.get("SLURM_LOCALID", "0") != "0":
        crowded = (
            f"Slurm started several tasks on this node, {_ONE_A_NODE}. Use --ntasks-per-node=1."
        )

    mpi = next((each for each in _MPI_LAUNCHERS if environ.get(each.rank)), None)
    if mpi and not _is_sruns_own(mpi, environ):
        # Slurm's step is then that of mpirun's daemons, which may leave out the first node.
        nodes, rank, hosts = first(mpi.size), first(mpi.rank), job_hosts
        crowded = ""
        if environ.get(mpi.local_size, "1") != "1" or environ.get(mpi.local_rank, "0") != "0":
            crowded = (
                f"The MPI launcher started several processes on this node, {_ONE_A_NODE}. Start "
                "one on each node: `--map-by ppr:1:node --bind-to none` for Open MPI, or `-ppn 1`."
            )
    address = hosts and SourcedValue(first_host(hosts.value), hosts.source)
    found = {"nnodes": nodes, "node_rank": rank, "master_addr": address}
    return Scheduler({name: reading for name, reading in found.items() if reading}, crowded)


def _is_sruns_own(mpi: _Mpi, environ: Mapping[str, str]) -> bool:
    """srun sets PMI's variables too, but not those that count a node's processes."""
    return mpi.local_rank not in environ and environ.get("SLURM_PROCID") == environ[mpi.rank]


def first_host(hostlist: str) -> str:
    """The first name in a Slurm host list such as `rack[1-2]-gpu[03,07-09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).split(",")[0]
