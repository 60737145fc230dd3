import contextlib
import subprocess
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def greeter(folder):
    """A script that needs no torch. It leaves its rank, and stays until `finish` exists."""
    path = folder / "greeter.py"
    path.write_text(
        "import os, pathlib, time\n"
        "here = pathlib.Path(__file__).parent\n"
        "(here / 'rank{RANK}of{WORLD_SIZE}on{GROUP_RANK}'.format(**os.environ)).touch()\n"
        "while not (here / 'finish').exists(): time.sleep(0.05)\n"
    )
    return path


def greetings(folder):
    return sorted(path.name for path in folder.glob("rank*of*"))


@contextlib.contextmanager
def running(command, **options):
    """A process that is killed, with its descendants, when the block ends."""
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()
