"""The bundled trainer under torchrun, with no supervisor."""

import contextlib
import itertools
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.step_log import StepLog
from failslow.config.job import resolve
from failslow.protocol.orders import Launch, Resume
from failslow.protocol.worker_messages import ASSIGNMENT_VARIABLE, Assignment
from failslow.storage.checkpoints import CheckpointStore
from failslow.topology.split import Plan
from tests.harness import BIN, clean_environment


@contextlib.contextmanager
def torchrun(
    folder: Path, arguments: Sequence[object], layers: tuple[int, ...]
) -> Iterator[psutil.Process]:
    """`arguments` are failslow-run's, each with a value. The output goes to `folder`/log."""
    flags = {
        str(name).removeprefix("--").replace("-", "_"): value
        for name, value in zip(arguments[::2], arguments[1::2], strict=True)
    }
    job = resolve(flags | {"logdir": folder, "probe": 0}, {}, None, (), lambda _: 0)
    assert job.trainer
    CheckpointStore(job.ckpt_dir).hand_fence_to(1)
    launch = Launch(
        generation=1,
        nnodes=job.nnodes,
        topology=job.topology,
        plan=Plan(layers, (job.trainer.global_batch_size // job.trainer.micro_batch_size,)),
        resume=Resume(),
        rendezvous_addr="",
        rendezvous_port=0,
        shared_checkpoints=True,
    )
    assignment = Assignment(job=job, launch=launch, log_folder=folder, memory_folder=folder)
    (folder / "assignment.json").write_text(assignment.model_dump_json())
    env = clean_environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    env[ASSIGNMENT_VARIABLE] = str(folder / "assignment.json")
    # With a shared store, restarted ranks would read the keys of the attempt before.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=99"]
    command += [
        f"--nproc-per-node={job.nproc_per_node}",
        str(Path(__file__).with_name("bundled_alone.py")),
    ]
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield psutil.Process(process.pid)
        finally:
            # torchrun passes this on; the ranks save and exit.
            process.terminate()


def relaunches(
    arguments: Sequence[object], splits: Sequence[tuple[int, ...]], repeats: int, warm_steps: int
) -> Iterator[tuple[float, StepLog, psutil.Process]]:
    """Save, exit and launch at the next split. Yields each pause while the new job runs."""
    with tempfile.TemporaryDirectory() as scratch:
        log = StepLog(Path(scratch, "log").read_text)
        for run, layers in enumerate(itertools.islice(itertools.cycle(splits), repeats + 1)):
            launched = time.time()
            with torchrun(Path(scratch), arguments, layers) as process:
                first = log.first_begun_after(launched)
                log.wait_steps(1 if run else warm_steps)
                if run:
                    yield log.pause_before(first), log, process
