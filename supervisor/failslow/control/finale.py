"""What node 0 does once training is over."""

import contextlib
import os
import signal
import subprocess

from failslow.config.job import Job
from failslow.control.access import PASSWORD_VARIABLE
from failslow.control.journal import Journal
from failslow.control.record import Record


class SuccessCommand:
    """--on-success, whose output goes to on_success.log."""

    def __init__(self, job: Job, journal: Journal) -> None:
        assert job.settings.on_success
        self._log = journal.folder / "on_success.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._problem = ""
        marker = journal.folder / ".on_success_started"
        env = {name: value for name, value in os.environ.items() if name != PASSWORD_VARIABLE}
        env |= {
            "FAILSLOW_RUN_LOGS": str(journal.folder),
            "FAILSLOW_RUN_CHECKPOINTS": str(job.ckpt_dir),
        }
        journal.event("on_success_started", f"Running --on-success; its output is in {self._log}")
        try:
            # Even a controller that takes over after a crash must not run it twice.
            marker.touch(exist_ok=False)
            with self._log.open("ab") as output:
                self._process = subprocess.Popen(
                    job.settings.on_success,
                    shell=True,
                    env=env,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            self._problem = f"--on-success could not be started: {error}"

    def outcome(self) -> tuple[int, str] | None:
        """The job's exit code and its reason; None while the command runs."""
        if not self._process:
            return 1, f"Training finished, but {self._problem}"
        code = self._process.poll()
        if code:
            return 1, f"Training finished, but --on-success exited with {code}. See {self._log}"
        return None if code is None else (0, "Training finished, and --on-success succeeded")

    def cancel(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)


def record_the_end(record: Record, journal: Journal) -> None:
    order = record.order
    if record.ending and record.ending.excluded_hosts and order.exit_code == record.ending.code:
        hosts = "".join(f"{host}\n" for host in dict.fromkeys(record.ending.excluded_hosts))
        with contextlib.suppress(OSError):
            (journal.folder / "exclude_nodes.txt").write_text(hosts)
    # Each node prints the reason itself, as its last line.
    journal.event(
        "run_finished", order.exit_reason, None, step=record.step, exit_code=order.exit_code
    )
