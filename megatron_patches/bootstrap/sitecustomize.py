"""Python runs this as it starts. It steps aside for the user's own, then prepares a worker.

A script's subprocess may be another Python with no failslow, so nothing is imported for it.
"""

import importlib
import os
import sys

_WORKER_VARIABLE = "FAILSLOW_WORKER_PID"


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        # The import that is running this file expects to find a module of its name.
        sys.modules.setdefault(__name__, ours)


def _prepare_if_worker() -> None:
    me = str(os.getpid())
    # The id, and not a flag, so that a script that executes itself again is still the worker.
    if "FAILSLOW_ASSIGNMENT" not in os.environ or os.environ.get(_WORKER_VARIABLE, me) != me:
        return
    try:
        from megatron_patches.entry import attach

        job = attach.read_job()
        if _WORKER_VARIABLE in os.environ or attach.runs_script(job["script"], sys.orig_argv):
            os.environ[_WORKER_VARIABLE] = me
            attach.prepare(job)
    except Exception as error:
        sys.stderr.write("failslow: this process runs without hooks: " + repr(error) + "\n")


if __name__ == "sitecustomize":
    try:
        _run_the_users_own()
    finally:
        _prepare_if_worker()
