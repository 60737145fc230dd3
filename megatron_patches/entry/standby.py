"""A process that pays for the imports ahead of time, and then becomes or forks workers.

The agent starts it as `python -m megatron_patches.entry.standby SOCKET_FD DEVICE [SCRIPT...]`.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from failslow.config.redaction import script_without_secrets
from failslow.errors import UserError
from failslow.system import linux, signals
from megatron_patches.adapters import megatron_lm
from megatron_patches.entry import adapters
from megatron_patches.runtime.channel import StateError, get_channel

_CUDA_ERROR_NOT_INITIALIZED = 3


def cuda_driver_initialised() -> bool:
    """A fork of such a process cannot use the GPU. Asking does not initialise the driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    context = ctypes.c_void_p()
    return driver.cuCtxGetCurrent(ctypes.byref(context)) != _CUDA_ERROR_NOT_INITIALIZED


@contextlib.contextmanager
def _explaining_triton() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "triton":
            fix = "This Megatron imports Triton, even on a CPU. Run: pip install triton"
            raise UserError(fix) from None
        raise


def _preload(device: str, script: Sequence[str]) -> Callable[[], object]:
    """Import what the worker will need, and return what runs it."""
    # Makes torch.cuda.is_available() ask NVML, which leaves the process safe to fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if script:
        is_module = script[0] == "-m"
        sys.argv = list(script[is_module:])
        home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script[0]))
        sys.path.insert(0, home)
    if not script:
        return adapters.preload_bundled(device)
    adapters.preload_megatron_lm(device)

    def run_script() -> None:
        megatron_lm.enter_worker()
        if is_module:
            runpy.run_module(script[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script[0], run_name="__main__")

    return run_script


def _work(run: Callable[[], object], environment: dict[str, str], output: int) -> NoReturn:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(environment)
    linux.set_process_name(f"failslow-rank{environment['RANK']}")
    channel = get_channel()
    try:
        with _explaining_triton():
            run()
    except Exception as error:
        if isinstance(error, UserError | StateError):
            print(error, file=sys.stderr)
        else:
            traceback.print_exc()
        sys.stdout.flush()
        channel.report_crash(error)
        # A normal exit could wait for ever on a collective that will never finish.
        os._exit(1)
    sys.exit(0)


def _fork_for_agent(line: socket.socket, agent: int) -> bool:
    """True in a new process whose parent is the agent, which can then wait for it."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    if worker := os.fork():
        line.send(json.dumps({"pid": worker}).encode())
        os._exit(0)
    os.setsid()
    linux.await_adoption(agent)
    linux.die_with_parent(agent)
    return True


def main() -> None:
    line = socket.socket(fileno=int(sys.argv[1]))
    linux.show_arguments(script_without_secrets(sys.argv[3:]))
    agent = os.getppid()
    linux.die_with_parent(agent)
    # A trainer sets its own handlers later.
    signals.outlive(signals.WORKER_STOP_SIGNALS)
    try:
        with _explaining_triton():
            run = _preload(sys.argv[2], sys.argv[3:])
    except UserError as error:
        sys.exit(f"Error: {error}")
    # Spares every worker from collecting, and so copying, the imported objects.
    gc.freeze()
    line.send(json.dumps({"forkable": not cuda_driver_initialised()}).encode())
    while True:
        message, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 1)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if not request["fork"] or _fork_for_agent(line, agent):
            line.close()
            _work(run, request["environment"], descriptors[0])
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
